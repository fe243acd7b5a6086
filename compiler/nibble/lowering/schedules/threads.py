"""What the map, row and serial schedules need to know about a kind of machine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from nibble.graph import ElementType
from nibble.lowering.schedules.footprints import COLUMN, Footprint
from nibble_runtime.sizes import hint

MOST_LANES = 256
"""The widest vector that a form may ask for. The code, and the time to compile it, grow with the lanes."""


@dataclass(frozen=True)
class RowProblem:
    """The problem of a row form: `outer` by `inner` rows, each reduced over `lengths` and stored as `columns`."""

    outer: int
    inner: int
    columns: int
    lengths: tuple[int, ...]
    period: int
    """The length of the last axis in `outer`."""
    loads: tuple[Footprint, ...]
    """What the first reduction reads, or the body if its loop is the longer."""
    store: Footprint
    type: ElementType
    stores_mxfp4: bool

    @property
    def walked(self) -> tuple[int, ...]:
        """The length of each loop along a row."""
        return (*self.lengths, self.columns) if self.columns != 1 else self.lengths

    @property
    def contiguous(self) -> bool:
        """Whether the columns are neighbours in the largest argument."""
        return all(x.stride(COLUMN) <= 1 for x in self.loads[:1])


class ThreadMapping(ABC):
    """Chooses how elements are dealt out to the threads of a target, and to the lanes of their vectors."""

    mx_lanes: int
    """The lanes of a form whose body holds `kernel.store_mxfp4`."""

    most_row_threads: int
    """The most threads that can share a row."""

    resident_threads: int
    """The threads that the machine is taken to run at once."""

    @abstractmethod
    def lanes(self, length: int, type: ElementType) -> int:
        """Chooses the width of the vectors that walk an axis of this length."""

    def row_lanes(self, rows: RowProblem) -> tuple[int, bool]:
        """Chooses the `lanes` and `across` of a row that one thread reduces."""
        length, inner = max(map(hint, rows.walked)), hint(rows.inner)
        if rows.stores_mxfp4:
            return self.mx_lanes, False
        is_short = length < 16
        across = (is_short and inner > length) if rows.contiguous else (is_short or inner >= 8)
        return self.lanes(inner if across else length, rows.type), across

    def cycles(self, threads: int, steps: int) -> float:
        """Estimates the time of so many threads, each of which takes one cycle for each of its steps."""
        return max(hint(threads) / self.resident_threads, 1) * hint(steps)
