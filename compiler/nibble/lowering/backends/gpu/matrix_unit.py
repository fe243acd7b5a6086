"""A wave's matrix instruction as attention uses it, where the results of one product are operands of the next."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from mlir import ir

from nibble.graph.index import Index
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.staging import CHUNK_BYTES, CHUNKS, StagedTile
from nibble.lowering.emit.ssa import Val, element_name
from nibble.targets.description import MatrixInstruction


@dataclass
class MatrixUnit(ABC):
    """An instruction of `size` by `size`. The lanes that share a `row` fall in `groups`, `spacing` lanes apart."""

    frame: GpuFrame
    instruction: MatrixInstruction
    lane: Index
    size: int
    groups: int
    spacing: int
    row: Index

    def __post_init__(self) -> None:
        self.element, self.chunk = element_name(self.instruction.operand), CHUNK_BYTES // self.instruction.operand.size
        self.group, self.run = self.lane // self.spacing % self.groups, self.size // self.groups
        self.steps = CHUNKS // self.groups
        self.receiver, self.position = self.row // self.run, self.row % self.run

    @abstractmethod
    def chunk_of(self, group: Index, step: int) -> Index:
        """Picks the chunk of a row that a group takes in a step. Any order is right; it should avoid bank conflicts."""

    @abstractmethod
    def multiply(self, rows: list[Val], b: Val, sums: list[Val]) -> list[Val]:
        """Adds the product of each of `rows` with `b` to its accumulator."""

    def rows_for(self, chunk: Index) -> list[Index]:
        """Lists the rows of B that this lane supplies, so that the results of the group `receiver` are `chunk`."""
        return [chunk * self.chunk + first + self.position for first in range(0, self.chunk, self.run)]

    def read(self, tile: StagedTile, memory: ir.Value, stage: Index, row: Index, step: int) -> Val:
        return tile.read(memory, stage, row, self.chunk_of(self.group, step))

    def operand(self, chunk: Val) -> Val:
        """Builds what `read` would give from each group's own chunk in registers."""
        return chunk.bitcast("i32")

    def pinned(self, sums: list[Val]) -> list[Val]:
        """Finishes the accumulators ahead of a branch, where the machine needs that."""
        return sums
