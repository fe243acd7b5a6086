"""How the map and row forms use a GPU's threads."""

from math import gcd

from nibble.graph import ElementType
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.integers import power_of_two_within
from nibble.lowering.schedules.threads import RowProblem, ThreadMapping
from nibble.targets import Gpu

_LEAST_WAVE = 32


class GpuMapping(ThreadMapping):
    mx_lanes = GpuFrame.mx_lanes

    def __init__(self, target: Gpu) -> None:
        self.most_row_threads = target.wave
        self.resident_threads = target.compute_units * target.simd.count * target.simd.lanes

    def lanes(self, length: int, type: ElementType) -> int:
        """Lets a thread move up to 16 bytes of a 16-bit or 32-bit type at once."""
        return gcd(length, 8 if type.size == 2 else 4)

    def share_rows(self, rows: RowProblem) -> tuple[int, int, bool]:
        length, wave = max(rows.walked), self.most_row_threads
        if rows.stores_mxfp4:
            return power_of_two_within(min(rows.columns // self.mx_lanes, _LEAST_WAVE)), self.mx_lanes, False
        if not rows.contiguous and rows.inner >= wave:
            return 1, self.lanes(rows.inner, rows.type) if length <= 32 else 1, True
        lanes = self.lanes(gcd(*rows.walked), rows.type) if rows.contiguous else 1
        return power_of_two_within(min(length // lanes, wave)), lanes, False
