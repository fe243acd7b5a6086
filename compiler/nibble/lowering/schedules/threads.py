"""What the map, row and serial schedules need to know about a kind of machine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from nibble.graph import ElementType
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
    contiguous: bool
    """Whether the first reduction reads neighbours in memory."""
    type: ElementType
    stores_mxfp4: bool

    @property
    def walked(self) -> tuple[int, ...]:
        """The length of each loop along a row."""
        return (*self.lengths, self.columns) if self.columns != 1 else self.lengths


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

    @abstractmethod
    def share_rows(self, rows: RowProblem) -> tuple[int, int, bool]:
        """Chooses a row form's `threads`, `lanes` and `across`."""

    def cycles(self, threads: int, steps: int) -> float:
        """Estimates the time of so many threads, each of which takes one cycle for each of its steps."""
        return max(hint(threads) / self.resident_threads, 1) * hint(steps)
