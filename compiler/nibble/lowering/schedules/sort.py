"""What the schedules of the sort form share."""

from dataclasses import dataclass

from nibble.graph.index import Index
from nibble.lowering.emit.entries import Entry, Slots
from nibble.lowering.emit.frame import Frame
from nibble.lowering.emit.ssa import Val, minimum
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.schedule import Candidate, Inliners
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import maximum


@dataclass(frozen=True)
class SortProblem:
    """The problem of a sort form, whose entries have so many `words`."""

    rows: int
    length: int
    run: int
    keep: int
    presorted: int
    words: int

    @property
    def runs(self) -> int:
        """The runs of all rows."""
        return self.rows * runs_in_row(self)


@dataclass(frozen=True)
class SortCandidate(Candidate):
    threads: int
    lanes: int


def runs_in_row(sort: SortProblem | forms.Sort) -> int:
    return 1 if sort.run == sort.length else ceil_div(sort.length, sort.run)


class Run(Slots):
    """One run of a sort form: the columns from `start` up to `stop`, and the slots for the least of them."""

    def __init__(self, frame: Frame, form: forms.Sort, functions: Inliners, row: Index, number: Index) -> None:
        self.frame, self.form, self.functions, self.row, self.number = frame, form, functions, row, number
        self.words = [functions(name).element for name in form.words]
        self.start = number * form.run
        is_whole = runs_in_row(form) == 1 or form.length % form.run == 0
        self.stop = self.start + form.run if is_whole else (self.start + form.run).clamp(0, form.length)

    @property
    def length(self) -> Val:
        return self.frame.emit(self.stop - self.start)

    @property
    def kept(self) -> Val:
        """How many of its entries are stored."""
        return minimum(self.length, self.frame.emit(Index.of(self.form.keep)))

    def entry(self, column: Index) -> Entry:
        return [self.functions(name)(self.row, column) for name in self.form.words]

    def _slot(self, rank: Val) -> Index:
        return self.number * self.form.keep + self.frame.variable(rank, maximum(self.form.keep, 1))

    def store(self, rank: Val, entry: Entry) -> None:
        self.functions(self.form.body).store(self.row, self._slot(rank), *entry)

    def load(self, rank: Val) -> Entry:
        """Reads back what was stored."""
        return [self.functions(name)(self.row, self._slot(rank)) for name in self.form.stored]
