"""How the map and row forms use a CPU's vectors."""

from nibble.graph import ElementType
from nibble.lowering.backends.cpu.frame import CpuFrame
from nibble.lowering.integers import power_of_two_within
from nibble.lowering.schedules.threads import RowProblem, ThreadMapping
from nibble.targets import Cpu


class CpuMapping(ThreadMapping):
    mx_lanes = CpuFrame.mx_lanes
    most_row_threads = 1
    resident_threads = 1

    def __init__(self, target: Cpu) -> None:
        self.target = target

    def lanes(self, length: int, type: ElementType) -> int:
        """Gives a core two vectors of f32 to work on, to hide their latency."""
        return power_of_two_within(min(length, 2 * self.target.vector_bytes // 4))

    def share_rows(self, rows: RowProblem) -> tuple[int, int, bool]:
        length = max(rows.walked)
        if rows.stores_mxfp4:
            return 1, self.mx_lanes, False
        is_short = length < 16
        across = (is_short and rows.inner > length) if rows.contiguous else (is_short or rows.inner >= 8)
        return 1, self.lanes(rows.inner if across else length, rows.type), across
