"""A wave's matrix instruction as attention uses it, where the results of one product are operands of the next."""

from dataclasses import dataclass

from mlir import ir

from nibble.graph.index import Index
from nibble.lowering.backends.gpu import matrix
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.staging import CHUNK_BYTES, CHUNKS, StagedTile
from nibble.lowering.backends.nvidia import instructions
from nibble.lowering.emit.ssa import Val, concatenate, from_lanes, select
from nibble.lowering.kernel.arithmetic import element_name
from nibble.targets.description import Family, MatrixInstruction


@dataclass
class Cores:
    """A wave's matrix instruction. The lanes that share a row fall in `groups`, whose numbers are `spacing` apart."""

    frame: GpuFrame
    instruction: MatrixInstruction
    lane: Index

    def __post_init__(self) -> None:
        if self.instruction.family is Family.WGMMA:  # `mma.sync` serves, as two instructions of 8 by 8 in one.
            self.size, self.groups, self.spacing, self.row = 8, 4, 1, self.lane // 4
        else:
            self.size, self.groups, self.spacing, self.row = 16, self.frame.target.wave // 16, 16, self.lane % 16
        self.group, self.run = self.lane // self.spacing % self.groups, self.size // self.groups
        self.chunk = CHUNK_BYTES // self.instruction.operand.size
        self.steps = CHUNKS // self.groups
        # On RDNA3 the two groups take turns in a result, and each must hold the other's part of an operand too.
        self.is_doubled = self.instruction.family is Family.WMMA_RDNA3
        turns = self.row % self.groups, self.row // self.groups
        self.receiver, self.place = turns if self.is_doubled else (self.row // self.run, self.row % self.run)

    def chunk_of(self, group: Index, step: int) -> Index:
        """Which of a row's chunks a group takes in a step: any order is right, and these avoid bank conflicts."""
        return group * self.steps + step if self.spacing == 1 else group + step * self.groups

    def rows_for(self, chunk: Index) -> list[Index]:
        """The rows of B that this lane supplies, so that the results of the group `receiver` are `chunk`."""
        return [chunk * self.chunk + first + self.place for first in range(0, self.chunk, self.run)]

    def read(self, tile: StagedTile, memory: ir.Value, stage: Index, row: Index, step: int) -> Val:
        groups = map(Index.of, range(self.groups)) if self.is_doubled else [self.group]
        return concatenate([tile.read(memory, stage, row, self.chunk_of(group, step)) for group in groups])

    def operand(self, chunk: Val) -> Val:
        """What `read` would give, from each group's own chunk in registers."""
        own = chunk.bitcast("i32")
        if not self.is_doubled:
            return own
        other = from_lanes([self.frame.exchange(own[i], self.spacing) for i in range(CHUNK_BYTES // 4)])
        is_first = self.frame.emit(self.group).equals(0)
        return concatenate([select(is_first, own, other), select(is_first, other, own)])

    def multiply(self, rows: list[Val], b: Val, sums: list[Val]) -> list[Val]:
        element = element_name(self.instruction.operand)
        if self.instruction.family is not Family.WGMMA:
            issue, right = matrix.ISSUE[self.instruction.family], matrix.Fragment(b, None)
            pairs = zip(rows, sums, strict=True)
            return [issue(element, self.instruction.k, matrix.Fragment(a, None), right, total) for a, total in pairs]
        results, words = [], b.bitcast("i32")
        for i in range(0, len(rows), 2):
            upper, lower = rows[i].bitcast("i32"), rows[i + 1].bitcast("i32")
            totals = [sums[i + half][column] for half in (0, 1) for column in (0, 1)]
            for j in (0, 2):
                left = upper[j], lower[j], upper[j + 1], lower[j + 1]
                totals = instructions.mma(element, left, (words[j], words[j + 1]), totals)
            results += [from_lanes(totals[:2]), from_lanes(totals[2:])]
        return results
