"""`mma.sync` as attention uses it."""

from nibble.graph.index import Index
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.multipliers import MatrixUnit
from nibble.lowering.backends.nvidia import instructions
from nibble.lowering.emit.ssa import Val, from_lanes
from nibble.targets.description import MatrixInstruction


class MmaUnit(MatrixUnit):
    """Takes one `mma.sync` of 16 by 8 as two instructions of 8 by 8."""

    def __init__(self, frame: GpuFrame, instruction: MatrixInstruction, lane: Index) -> None:
        super().__init__(frame, instruction, lane, size=8, groups=4, spacing=1, row=lane // 4)

    def chunk_of(self, group: Index, step: int) -> Index:
        return group * self.steps + step

    def uniform(self, value: Val) -> Val:
        return instructions.uniform(value)

    def multiply(self, rows: list[Val], b: Val, sums: list[Val]) -> list[Val]:
        results, words = [], b.bitcast("i32")
        for i in range(0, len(rows), 2):
            upper, lower = rows[i].bitcast("i32"), rows[i + 1].bitcast("i32")
            totals = [sums[i + half][column] for half in (0, 1) for column in (0, 1)]
            for j in (0, 2):
                left = upper[j], lower[j], upper[j + 1], lower[j + 1]
                totals = instructions.mma(self.element, left, (words[j], words[j + 1]), totals)
            results += [from_lanes(totals[:2]), from_lanes(totals[2:])]
        return results
