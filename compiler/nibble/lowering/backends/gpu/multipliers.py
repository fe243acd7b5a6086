"""How a wave, or a group of waves, multiplies its part of the tiles in shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

from mlir import ir

from nibble.graph.index import Index
from nibble.lowering.backends.gpu import matrix
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.plan import ROW_BYTES
from nibble.lowering.backends.gpu.staging import CHUNK_BYTES, CHUNKS, StagedTile
from nibble.lowering.backends.nvidia import instructions
from nibble.lowering.emit.ssa import Val, concatenate, constant, from_lanes
from nibble.lowering.kernel.arithmetic import element_name
from nibble.lowering.kernel.forms import Tile
from nibble.targets.description import Family, MatrixInstruction
from nibble_runtime.errors import Error

WARPGROUP = 128


@dataclass(frozen=True)
class Part:
    """One side of a part: the rows of `tile`, and of `scales` if any, from `first` on."""

    tile: StagedTile
    scales: StagedTile | None
    first: Index


@dataclass
class Multiplier:
    frame: GpuFrame
    memory: ir.Value
    instruction: MatrixInstruction
    tile: Tile
    a: Part
    b: Part
    lane: Index

    def __post_init__(self) -> None:
        """Checks that the instruction can make up a part."""

    @property
    def element(self) -> str:
        return element_name(self.instruction.operand)

    @property
    def accumulator(self) -> str:
        return element_name(self.instruction.operand.accumulator)

    def zeros(self) -> list[Val]:
        raise NotImplementedError

    def multiply(self, stage: Index, sums: list[Val]) -> list[Val]:
        raise NotImplementedError

    def synchronize(self) -> None:
        """After this, the stage just multiplied may be overwritten, and the one just written may be multiplied."""
        self.frame.barrier()

    def results(self, sums: list[Val]) -> Iterator[tuple[Index, Index, Val]]:
        """Runs of neighbouring columns: the row and first column in the tile, and the sums."""
        raise NotImplementedError


class FromRegisters(Multiplier):
    """Each lane reads fragments of both operands, and every fragment of A meets every fragment of B."""

    def __post_init__(self) -> None:
        self.layout = layout = matrix.layout(self.instruction.family, self.lane, self.frame.target.wave)
        if self.tile.part_m % layout.m or self.tile.part_n % layout.n:
            raise Error(f"a part must be made of whole instructions of {layout.m} by {layout.n}")
        self.rows = [self.a.first + layout.a_row + i for i in range(0, self.tile.part_m, layout.m)]
        self.columns = [self.b.first + j for j in range(0, self.tile.part_n, layout.n)]
        self.sides = [(self.a, self.rows), (self.b, [column + layout.b_row for column in self.columns])]
        self.rounds = self.a.tile.slabs * CHUNKS // (layout.step * self._runs(self.a))

    def _runs(self, part: Part) -> int:
        """Of fp8, the scaled instruction takes two runs that lie half of its depth apart."""
        return 2 if self.instruction.family is Family.SCALED_MFMA and part.tile.element != "i8" else 1

    def read(self, part: Part, stage: Index, row: Index, number: Index) -> Val:
        """The lane's share of `row` for round `number` of the stage."""
        runs, layout = self._runs(part), self.layout
        chunks = [(number * runs + run) * layout.step + chunk for run in range(runs) for chunk in layout.chunks]
        return concatenate([part.tile.read(self.memory, stage, row, chunk) for chunk in chunks])

    def issue(self, a: matrix.Fragment, b: matrix.Fragment, total: Val) -> Val:
        return matrix.ISSUE[self.instruction.family](self.element, self.instruction.k, a, b, total)

    def zeros(self) -> list[Val]:
        lanes = self.layout.run * len(self.layout.columns)
        return [constant(0, self.accumulator, lanes)] * (len(self.rows) * len(self.columns))

    def multiply(self, stage: Index, sums: list[Val]) -> list[Val]:
        def fragment(part: Part, row: Index, number: Index) -> matrix.Fragment:
            block = number * self.layout.step + self.layout.chunks[0]
            scale = part.scales.read(self.memory, stage, row, block) if part.scales else None
            return matrix.Fragment(self.read(part, stage, row, number), scale, part.tile.element)

        def round(number: Index, sums: list[Val]) -> list[Val]:
            a, b = ([fragment(part, row, number) for row in rows] for part, rows in self.sides)
            return [self.issue(x, y, total) for (x, y), total in zip(product(a, b), sums, strict=True)]

        if self.rounds > 4:
            return self.frame.rolled(self.rounds, sums, round)
        for number in range(self.rounds):
            sums = round(Index.of(number), sums)
        return sums

    def results(self, sums: list[Val]) -> Iterator[tuple[Index, Index, Val]]:
        """If B's rows are paired, two instructions have the even and the odd columns of a run twice as long."""
        run, width = self.layout.run, 2 if self.b.tile.source.paired else 1
        pinned = partial(matrix.pinned, self.instruction.family)
        if matrix.fill_the_registers(sums):  # Run by run they then leave the accumulator registers.
            sums = pinned(sums)
        for place, (row, column) in enumerate(product(self.rows, self.columns[::width])):
            total = concatenate(pinned(sums[place * width : (place + 1) * width]))
            for i, start in enumerate(self.layout.columns):
                lanes = [i * run + j + side * run for j in range(run) for side in range(width)]
                yield row, column + start * width, total.shuffle(lanes)


class Wgmma(Multiplier):
    """Hopper's tensor cores read both operands from shared memory, and run on while the threads stage the next tile."""

    def __post_init__(self) -> None:
        if self.tile.part_m != 64 or self.tile.part_n % 8 or self.tile.part_n > 256:
            raise Error("a part for wgmma must be 64 by a multiple of 8 up to 256")

    def zeros(self) -> list[Val]:
        return [constant(0, self.accumulator)] * (self.tile.part_n // 2)

    def _descriptor(self, part: Part, stage: Index) -> Val:
        offset = self.frame.emit(stage * part.tile.stage_bytes + part.first * ROW_BYTES + part.tile.start)
        return instructions.descriptor(instructions.shared_address(self.memory) + offset)

    def multiply(self, stage: Index, sums: list[Val]) -> list[Val]:
        a, b = self._descriptor(self.a, stage), self._descriptor(self.b, stage)
        steps = [(a + chunk, b + chunk) for chunk in range(0, CHUNKS, instructions.STEP_BYTES // CHUNK_BYTES)]
        return instructions.wgmma(self.element, steps, (True, True), sums)

    def synchronize(self) -> None:
        instructions.publish_shared()
        instructions.finish_wgmma()
        super().synchronize()

    def results(self, sums: list[Val]) -> Iterator[tuple[Index, Index, Val]]:
        """A warp has 16 rows. Of each 8 columns, a lane has two neighbours in one row and in the eighth row after."""
        row = self.a.first + self.lane // 32 * 16 + self.lane % 32 // 4
        for pair in range(len(sums) // 2):
            column = self.b.first + self.lane % 4 * 2 + pair // 2 * 8
            yield row + pair % 2 * 8, column, from_lanes(sums[2 * pair : 2 * pair + 2])
