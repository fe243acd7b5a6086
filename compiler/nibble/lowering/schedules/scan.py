"""The schedule `scan`: one work item walks a piece of a row, with the running sum in a register."""

from collections.abc import Callable
from dataclasses import dataclass

from nibble.graph import ElementType
from nibble.graph.index import Index
from nibble.lowering.emit.frame import Frame, lanes_of
from nibble.lowering.emit.padding import load_padded
from nibble.lowering.emit.ssa import Val, concatenate, constant, lane_bits
from nibble.lowering.integers import ceil_div, power_of_two_within
from nibble.lowering.schedules.schedule import Candidate, Functions, Inliners, Schedule, require
from nibble.lowering.schedules.threads import MOST_LANES, ThreadMapping
from nibble.passes.serial import LEAST_COLUMNS
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import hint

AcrossThreads = Callable[[Val], tuple[Val, Val]]
"""Takes a number from each thread of a row. Gives the sum of those before this thread, and the sum of all."""


@dataclass(frozen=True)
class ScanProblem:
    """The problem of a scan form: `outer` by `inner` rows, each in `pieces` of `piece` elements."""

    outer: int
    inner: int
    pieces: int
    piece: int
    type: ElementType

    @property
    def is_across(self) -> bool:
        """Whether vectors had better hold neighbouring rows than neighbouring columns."""
        return hint(self.inner) >= min(max(hint(self.piece), 2), LEAST_COLUMNS)


@dataclass(frozen=True)
class ScanCandidate(Candidate):
    threads: int
    lanes: int
    across: bool


@dataclass
class ScanSchedule(Schedule):
    mapping: ThreadMapping

    name = "scan"
    form = forms.Scan
    is_fallback = True

    def candidates(self, problem: ScanProblem) -> list[ScanCandidate]:
        across, items = problem.is_across, problem.outer * problem.inner * problem.pieces
        lanes = self.mapping.lanes(problem.inner if across else problem.piece, problem.type)
        if across and self.mapping.resident_threads == 1:  # A core reads faster the longer it stays in one row.
            lanes = power_of_two_within(min(hint(problem.inner), 8 * lanes, MOST_LANES))
        while across and lanes > 1 and hint(items) < 4 * lanes * self.mapping.resident_threads:
            lanes //= 2
        return [ScanCandidate(self.name, self.mapping.cycles(items, problem.piece) / lanes, 1, lanes, across)]

    def verify(self, form: forms.Scan, functions: Functions) -> None:
        require(form.threads == 1, "1 thread for a row", form.threads)
        verify_lanes(form)

    def write(self, frame: Frame, form: forms.Scan, functions: Inliners) -> None:
        together = form.lanes if form.across else 1
        groups, pieces = ceil_div(form.inner, together), count_pieces(form)
        for item in frame.items(form.outer * pieces * groups, together * form.piece):
            for inner in frame.vectors(item % groups, together, form.inner):
                row = item // groups // pieces, inner
                scan_piece(frame, form, functions, row, item // groups % pieces, Index(), lambda x: (x.like(-0.0), x))


def count_pieces(form: forms.Scan) -> int:
    return 1 if form.piece == form.length else ceil_div(form.length, form.piece)


def verify_lanes(form: forms.Scan) -> None:
    require(form.lanes <= (most := 32 if form.only else MOST_LANES), f"at most {most} lanes", form.lanes)
    require(not (form.across and form.only), "a scan with `only` to have its lanes along the row", "across rows")
    tile = form.threads * (1 if form.across else form.lanes)
    require(count_pieces(form) == 1 or form.piece % tile == 0, f"pieces that are multiples of {tile}", form.piece)


def scan_piece(
    frame: Frame,
    form: forms.Scan,
    functions: Inliners,
    row: tuple[Index, Index],
    piece: Index,
    thread: Index,
    across_threads: AcrossThreads,
) -> None:
    """Emits one thread's share of a piece. Sums start from -0, which unlike 0 changes no number."""
    element, threads, lanes = functions(form.element), form.threads, 1 if form.across else form.lanes
    zero = constant(-0.0, element.element, lanes_of(row[1]) if lanes_of(row[1]) > 1 else None)
    start, last, end = zero, count_pieces(form) - 1, Index.of(form.length)

    def add_total(step: Index, carried: list[Val]) -> list[Val]:
        other = step * threads + thread
        total = functions(form.totals[0])(*row, other.clamp(0, last))
        return [carried[0] + frame.unless_past(other - piece, 0, total, -0.0)]

    def scan_tile(step: Index, carried: list[Val]) -> list[Val]:
        number = piece * (form.piece // lanes) + step * threads + thread
        if form.across:
            x = element(*row, number.clamp(0, form.length - 1)).splat(zero.lanes)
        else:
            [x] = load_padded(frame, lambda at: [element(*row, at)], number * lanes, lanes, end, [zero])
        sums = _across_lanes(x) if lanes > 1 else x
        before, total = across_threads(sums[lanes - 1] if lanes > 1 else sums)
        _store(frame, form, functions, row, number, lanes, sums + (carried[0] + before))
        return [carried[0] + total]

    if form.totals:
        _, start = across_threads(frame.fold(ceil_div(last, threads), [zero], add_total)[0])
    frame.fold(ceil_div(form.piece, threads * lanes), [start], scan_tile)


def _across_lanes(x: Val) -> Val:
    """Scans the lanes of a vector, each step over twice the distance of the last."""
    assert x.lanes
    lanes = x.lanes
    for distance in (1 << bit for bit in range((lanes - 1).bit_length())):
        x += concatenate([x.like(-0.0), x]).shuffle(range(lanes - distance, 2 * lanes - distance))
    return x


def _store(
    frame: Frame, form: forms.Scan, functions: Inliners, row: tuple[Index, Index], number: Index, lanes: int, sums: Val
) -> None:
    body = functions(form.body)
    if not form.only:
        for columns in frame.vectors(number, lanes, form.length):
            body.store(*row, columns, sums.first(lanes_of(columns)) if lanes > 1 else sums)
        return
    only, start = functions(form.only[0]), number * lanes
    [wanted] = load_padded(
        frame, lambda at: [only(*row, at, sums)], start, lanes, Index.of(form.length), [constant(0, "i8")]
    )
    for _ in frame.when(lane_bits(wanted.compare("ne", 0)).compare("ne", 0)):
        for offset in range(lanes):
            for _ in frame.when(wanted[offset].compare("ne", 0)):
                body.store(*row, frame.variable(frame.emit(start + offset), form.length), sums[offset])
