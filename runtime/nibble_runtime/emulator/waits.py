"""The memory operations that waves have issued and not yet waited for.

The emulator performs each at once, but its registers stay off limits until an `s_waitcnt` covers it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

import numpy as np

from nibble_runtime.emulator.access import Array
from nibble_runtime.emulator.lds import LdsWrite

Queue = Literal["vmem", "lds", "smem"]
QUEUES: tuple[Queue, ...] = ("vmem", "lds", "smem")
_DEEPEST = 64  # No counter goes higher: a wave stalls instead.


@dataclass(frozen=True)
class Pending:
    """A memory operation in flight. `registers` has a bit for the operand code of each register that it loads."""

    registers: int = 0
    writes: tuple[LdsWrite, ...] = ()

    def only(self, threads: Array) -> "Pending":
        parts = (LdsWrite(w.access.only(np.isin(w.access.threads, threads)), w.direct) for w in self.writes)
        return Pending(self.registers, tuple(part for part in parts if part.access.threads.size))


class Outstanding:
    """The queues of memory operations in flight, each with its newest operation first."""

    def __init__(self, queues: dict[Queue, list[Pending]] | None = None) -> None:
        self._queues = queues or {queue: [] for queue in QUEUES}
        self._loading = {queue: self._registers_of(queue) for queue in QUEUES}
        self.registers = self._all_registers()

    def issue(self, queue: Queue, operation: Pending) -> list[LdsWrite]:
        """Adds an operation, and returns, as `wait` does, the LDS writes that are now complete."""
        self._queues[queue].insert(0, operation)
        self._loading[queue] |= operation.registers
        self.registers |= operation.registers
        return self.wait(queue, _DEEPEST)

    def wait(self, queue: Queue, count: int) -> list[LdsWrite]:
        """Retires all but `count` operations. Scalar loads finish in any order, so only zero says which did."""
        operations = self._queues[queue]
        if len(operations) <= count or (queue == "smem" and count):
            return []
        self._queues[queue] = operations[:count]
        self._loading[queue] = self._registers_of(queue)
        self.registers = self._all_registers()
        return [write for operation in operations[count:] for write in operation.writes]

    def clash(self, touched: int, loaded: int, queue: Queue | None) -> tuple[int, Queue] | None:
        """Finds a register that an instruction uses too early. A load may follow a load in the same ordered queue."""
        for other, loading in self._loading.items():
            ordered = other == queue and queue != "smem"
            if early := loading & (touched if ordered else touched | loaded):
                return early.bit_length() - 1, other
        return None

    def lds_writes(self) -> Iterator[LdsWrite]:
        return (write for queue in self._queues.values() for operation in queue for write in operation.writes)

    def only(self, threads: Array) -> "Outstanding":
        """The queues of just the waves that own `threads`."""
        return Outstanding({name: [op.only(threads) for op in queue] for name, queue in self._queues.items()})

    def merge(self, other: "Outstanding") -> "Outstanding":
        """Merges the queues of waves that reconverge, aligned at the newest, from which a count reaches back."""
        return Outstanding(
            {
                name: [
                    Pending(a.registers | b.registers, a.writes + b.writes)
                    for a, b in zip_longest(queue, other._queues[name], fillvalue=Pending())
                ]
                for name, queue in self._queues.items()
            }
        )

    def _registers_of(self, queue: Queue) -> int:
        registers = 0
        for operation in self._queues[queue]:
            registers |= operation.registers
        return registers

    def _all_registers(self) -> int:
        return self._loading["vmem"] | self._loading["lds"] | self._loading["smem"]
