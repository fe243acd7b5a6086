"""The main loop of a contraction whose tiles go straight into LDS.

A step along K takes one or two rounds of matrix instructions, and the fragments of each round are read during the one
before. So ahead of a step's last round its stage is already in registers. The step's one barrier stands there; after
it the stage is refilled, and the next stage is read. LLVM would bunch the matrix instructions together, so the loads
are dealt out among them here, and the order is pinned.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product

from mlir import ir
from mlir.dialects import rocdl

from nibble.graph.index import Index
from nibble.lowering.backends.amd.direct import Copy, DirectScales, DirectTile
from nibble.lowering.backends.gpu.matrix import VECTOR_REGISTERS, Fragment, fill_the_registers, pinned
from nibble.lowering.backends.gpu.multipliers import FromRegisters, Part
from nibble.lowering.emit.ssa import Val

ROUNDS = 2
"""In an iteration of the loop. Two sets of fragments then take turns; with more, LLVM starts to move the sums about."""

_MOST_LOADS = 63


@dataclass(frozen=True)
class Registers:
    """The sums, and what the next round multiplies: fragments and words of scales, those of A first."""

    sums: list[Val]
    data: list[Val]
    scales: list[Val]

    def flat(self) -> list[Val]:
        return self.sums + self.data + self.scales

    def holding(self, values: list[Val]) -> "Registers":
        """The inverse of `flat`."""
        rest = iter(values)
        return Registers(*(list(islice(rest, len(part))) for part in (self.sums, self.data, self.scales)))


class Pipeline:
    def __init__(self, multiplier: FromRegisters, tiles: Sequence[DirectTile], stages: int, steps: int) -> None:
        self.multiplier, self.tiles, self.stages, self.steps = multiplier, tiles, stages, steps
        self.loads = len(self._copies(Index()))

    def run(self) -> list[Val]:
        """The sums. Steps past the end of K load zeros, which takes no memory traffic and needs no branch."""
        for step in range(self.stages):
            for copy in self._copies(Index.of(step)):
                copy()
        self._await(later_steps=self.stages - 1)
        data, scales = ([read() for read in reads] for reads in self._reads(Index(), 0))
        start = Registers(self._zeros(), data, scales)
        _wait()
        unroll = ROUNDS // self.multiplier.rounds

        def iteration(count: Index, carried: list[Val]) -> list[Val]:
            registers = start.holding(carried)
            for i in range(unroll):
                registers = self._step(count * unroll + i, registers)
            return registers.flat()

        last = self.multiplier.frame.rolled(-(-self.steps // unroll), start.flat(), iteration)
        _wait(loads_left=0)
        return start.holding(last).sums

    def _zeros(self) -> list[Val]:
        """Unless the sums start in the accumulator registers, LLVM moves them in and out of the others."""
        if not fill_the_registers(zeros := self.multiplier.zeros()):
            return zeros
        kernel = ir.InsertionPoint.current.block.owner
        kernel.attributes["passthrough"] = ir.Attribute.parse(f'[["amdgpu-agpr-alloc", "{VECTOR_REGISTERS}"]]')
        return pinned(self.multiplier.instruction.family, zeros)

    def _step(self, step: Index, registers: Registers) -> Registers:
        for number in range(self.multiplier.rounds):
            copies: list[Copy] = []
            if number + 1 < self.multiplier.rounds:
                data, scales = self._reads(step, number + 1)
            else:
                self._await(later_steps=self.stages - 2)
                copies, (data, scales) = self._copies(step + self.stages), self._reads(step + 1, 0)
            sums, loaded = self._round(number, registers, [*data, *scales, *copies])
            registers = Registers(sums, loaded[: len(data)], loaded[len(data) :] or registers.scales)
        _wait()  # One wait, where LLVM would put one before each first use.
        return registers

    def _round(
        self, number: int, registers: Registers, loads: Sequence[Callable[[], Val | None]]
    ) -> tuple[list[Val], list[Val]]:
        """The new sums, and what `loads` give. They follow the first instructions, so that they end in time."""
        multiplier, data, scales = self.multiplier, iter(registers.data), iter(registers.scales)
        a, b = (
            self._fragments(part, len(rows), number, data.__next__, scales.__next__) for part, rows in multiplier.sides
        )
        waiting, share = iter(loads), -(-len(loads) // len(registers.sums))
        sums, loaded = [], []
        for (x, y), total in zip(product(a, b), registers.sums, strict=True):
            sums.append(multiplier.issue(x, y, total))
            loaded += [value for load in islice(waiting, share) if (value := load()) is not None]
            rocdl.sched_barrier(0)
        return sums, loaded

    def _fragments(
        self, part: Part, count: int, number: int, data: Callable[[], Val], scales: Callable[[], Val]
    ) -> list[Fragment]:
        if not isinstance(part.scales, DirectScales):
            return [Fragment(data(), None, part.tile.element) for _ in range(count)]
        rows = part.scales.rows_in_word
        words = [scales() for _ in range(count // rows)]
        return [Fragment(data(), words[i // rows], part.tile.element, i % rows * 2 + number) for i in range(count)]

    def _reads(self, step: Index, number: int) -> tuple[list[Callable[[], Val]], list[Callable[[], Val]]]:
        """Of a round's fragments, and with a step's first round of the scales for the whole step."""
        multiplier, stage = self.multiplier, step % self.stages
        data: list[Callable[[], Val]] = []
        scales: list[Callable[[], Val]] = []
        for part, rows in multiplier.sides:
            data += [partial(multiplier.read, part, stage, row, Index.of(number)) for row in rows]
            if isinstance(part.scales, DirectScales) and number == 0:
                read, [group] = partial(part.scales.read, multiplier.memory, stage), multiplier.layout.chunks
                scales += [partial(read, row, group) for row in rows[:: part.scales.rows_in_word]]
        return data, scales

    def _copies(self, step: Index) -> list[Copy]:
        memory, stage = self.multiplier.memory, step % self.stages
        return [copy for tile in self.tiles for copy in tile.copies(memory, step, stage)]

    def _await(self, later_steps: int) -> None:
        """After this every wave has read this step's tiles, and the next step's have landed. Later ones fly on."""
        _wait(loads_left=later_steps * self.loads)
        rocdl.s_barrier()
        rocdl.sched_barrier(0)


def _wait(loads_left: int = _MOST_LOADS) -> None:
    """For every LDS read, and for all but the last loads. The count of loads is split over bits 3:0 and 15:14."""
    count, any_exports = min(loads_left, _MOST_LOADS), 7 << 4
    rocdl.s_waitcnt(count & 15 | any_exports | count >> 4 << 14)
    rocdl.sched_barrier(0)
