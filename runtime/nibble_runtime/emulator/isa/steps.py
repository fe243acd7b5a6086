"""Translates each distinct instruction, once, into a function over waves."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

from nibble_runtime.emulator.access import Array
from nibble_runtime.emulator.chips import Chip
from nibble_runtime.emulator.counters import InstructionClass
from nibble_runtime.emulator.faults import Unimplemented, Violation
from nibble_runtime.emulator.isa.decoder import LONGEST_INSTRUCTION, MachineInst, decode
from nibble_runtime.emulator.isa.operands import Operands
from nibble_runtime.emulator.registers import register_name
from nibble_runtime.emulator.waits import QUEUES, Queue
from nibble_runtime.emulator.waves import Waves


class Stop(Enum):
    BARRIER = auto()
    END = auto()


# Returns None to go on, a reason to stop, or, when the waves part, the pc of each.
Run = Callable[[Waves], Stop | Array | None]
# Called with the instruction, its `Operands`, and the groups of the pattern that its name matched.
Builder = Callable[..., Run]

_LOADS = {"vmem": "a vector memory load", "lds": "an LDS read", "smem": "a scalar load"}


@dataclass(frozen=True)
class WaveStep:
    """An instruction, ready to run. `touched` and `loaded` have a bit for each operand code, as in `Operands`."""

    inst: MachineInst
    kind: InstructionClass
    queue: Queue | None
    touched: int
    loaded: int
    run: Run

    def check_waits(self, waves: Waves) -> None:
        """Refuses the use of a register that a load has yet to fill."""
        if clash := waves.outstanding.clash(self.touched, self.loaded, self.queue):
            code, queue = clash
            raise Violation(f"uses {register_name(code)} before the s_waitcnt for {_LOADS[queue]} into it")


_builders: list[tuple[str, InstructionClass, Builder]] = []
_translated: defaultdict[Chip, dict[bytes, WaveStep]] = defaultdict(dict)
_MOST_TRANSLATED = 100_000


def instruction(pattern: str, kind: InstructionClass, *, last_resort: bool = False) -> Callable[[Builder], Builder]:
    """Registers a builder for the instructions whose whole name matches `pattern`."""

    def register(builder: Builder) -> Builder:
        _builders.insert(len(_builders) if last_resort else 0, (pattern, kind, builder))
        return builder

    return register


def translate(chip: Chip, code: bytes) -> WaveStep:
    """Translates the instruction at the start of `code`. A step knows no address, so all kernels share it."""
    known = _translated[chip]
    for size in range(4, LONGEST_INSTRUCTION + 1, 4):
        if step := known.get(code[:size]):
            return step
    if len(known) >= _MOST_TRANSLATED:
        known.clear()
    step = build(decode(chip, code))
    known[code[: step.inst.size]] = step
    return step


def build(inst: MachineInst) -> WaveStep:
    """Builds a decoded instruction's step. A modifier that its builder did not consult is refused, not ignored."""
    kind, builder, groups = _find(inst.name)
    operands = Operands(inst)
    run = builder(inst, operands, *groups)
    if ignored := inst.ignored_modifiers():
        raise Unimplemented(f"{' and '.join(ignored)} on {inst.name}")
    queue = next((queue for queue in QUEUES if queue == kind), None)
    return WaveStep(inst, kind, queue, operands.touched, operands.loaded, run)


@cache
def _find(name: str) -> tuple[InstructionClass, Builder, tuple[str | None, ...]]:
    for pattern, kind, builder in _builders:
        if match := re.fullmatch(pattern, name):
            return kind, builder, match.groups()
    raise Unimplemented(name)
