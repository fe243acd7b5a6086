"""The schedule `row`: one thread, or a few of one wave, reduce a row and then store its results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf

from nibble.graph.index import Index
from nibble.graph.ops import MX_BLOCK
from nibble.lowering.emit.frame import Frame, lane, lanes_of, window
from nibble.lowering.emit.inlining import apply
from nibble.lowering.emit.ssa import Val, bits_of, constant, from_lanes, intrinsic, select
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.schedule import Candidate, Functions, Inliners, Schedule, require
from nibble.lowering.schedules.threads import MOST_LANES, RowProblem, ThreadMapping
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import is_fixed

MOST_UNROLL = 64


@dataclass(frozen=True)
class RowCandidate(Candidate):
    threads: int
    lanes: int
    across: bool
    teams: int = 1
    unroll: int = 1
    slices: int = 1
    stack: int = 1
    period: int = 1


@dataclass
class RowSchedule(Schedule):
    mapping: ThreadMapping

    name = "row"
    form = forms.Row
    is_fallback = True

    def candidates(self, problem: RowProblem) -> list[RowCandidate]:
        lanes, across = self.mapping.row_lanes(problem)
        groups, along = (ceil_div(problem.inner, lanes), 1) if across else (problem.inner, lanes)
        cycles = self.mapping.cycles(problem.outer * groups, sum(ceil_div(length, along) for length in problem.walked))
        return [RowCandidate(self.name, cycles, MX_BLOCK // lanes if problem.stores_mxfp4 else 1, lanes, across)]

    def verify(self, form: forms.Row, functions: Functions) -> None:
        most = 1 if form.across and form.lanes > 1 else self.mapping.most_row_threads
        fits = form.threads <= most and form.threads.bit_count() == 1
        require(fits, f"threads to be a power of two up to {most}", form.threads)
        require(form.lanes <= MOST_LANES, f"at most {MOST_LANES} lanes", form.lanes)
        require(form.across or form.lanes.bit_count() == 1, "the lanes along a row to be a power of two", form.lanes)

    def write(self, frame: Frame, form: forms.Row, functions: Inliners) -> None:
        rows_together, lanes = (form.lanes, 1) if form.across else (1, form.lanes)
        groups = ceil_div(form.inner, rows_together)
        cost = rows_together * (form.columns + sum(reduction.length for reduction in form.reductions))
        for item in frame.items(form.outer * groups * form.threads, cost):
            group, thread = item // form.threads, item % form.threads
            for inner in frame.vectors(group % groups, rows_together, form.inner):
                row = group // groups, inner
                results: list[Val] = []
                for _reduction in form.reductions:
                    results.append(_reduce(frame, form, functions, row, thread, results))
                for step in frame.loop(ceil_div(form.columns, lanes * form.threads)):
                    for column in frame.vectors(step * form.threads + thread, lanes, form.columns):
                        functions(form.body).store(*row, column, *results)
                for name in form.per_row:
                    for _ in frame.when_below((thread, 1)):
                        functions(name).store(*row, *results)


def combined(frame: Frame, combine: forms.Combiner, a: Val, b: Val) -> Val:
    if frame.has_nan_maximum and a.element == "f32" and combine in ("maximumf", "minimumf"):
        return intrinsic(f"llvm.{combine[:-1]}", a, b)
    return apply(f"arith.{combine}", a, b)


def identity_of(combine: forms.Combiner, element: str) -> float:
    half = 1 << bits_of(element) - 1
    floats = {"addf": 0, "mulf": 1, "maximumf": -inf, "minimumf": inf}
    return (floats | {"addi": 0, "muli": 1, "maxsi": -half, "minsi": half - 1, "maxui": 0, "minui": -1})[combine]


def _reduce(
    frame: Frame, form: forms.Row, functions: Inliners, row: tuple[Index, Index], thread: Index, earlier: list[Val]
) -> Val:
    """Emits the reduction after `earlier`. Each lane combines its own columns; then come lanes, and then threads."""
    reduction, threads, lanes = form.reductions[len(earlier)], form.threads, 1 if form.across else form.lanes
    element, combine = functions(reduction.element), partial(combined, frame, reduction.combine)
    identity = identity_of(reduction.combine, element.element)
    full, rest = divmod(reduction.length, lanes)

    def step(count: Index, carried: list[Val]) -> list[Val]:
        number = count * threads + thread
        value = element(*row, window(number * lanes, lanes, full * lanes), *earlier)
        return [combine(carried[0], frame.unless_past(number, full, value, identity))]

    width = lanes * lanes_of(row[1])
    nothing = constant(identity, element.element)
    [total] = frame.fold(ceil_div(full, threads), [nothing.splat(width if width > 1 else None)], step)
    if not is_fixed(rest):
        total = combine(
            total, _short_vector(frame, partial(element, *row), earlier, thread, full, rest, total.like(identity))
        )
    elif rest:
        last = frame.unless_past(thread, 1, element(*row, lane(rest) + full * lanes, *earlier), identity)
        total = combine(total, from_lanes([last[i] if i < rest else nothing for i in range(lanes)]))
    return frame.combine_across(total if form.across else combine_lanes(total, combine), threads, combine)


def combine_lanes(total: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """Combines the lanes of a vector by halves."""
    while half := (total.lanes or 1) // 2:
        total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
    return total[0]


def _short_vector(
    frame: Frame, element: Callable[..., Val], earlier: list[Val], thread: Index, full: int, rest: int, nothing: Val
) -> Val:
    """Loads, on a row's first thread, the symbolic number of columns that are left after `full` vectors."""
    lanes = nothing.lanes or 1

    def branch(is_left: bool) -> list[Val]:
        if not is_left:
            return [nothing]
        with frame.first_lanes(Index.of(rest), lanes) as mask:
            return [select(mask, element(lane(lanes) + full * lanes, *earlier), nothing)]

    return frame.choose(frame.emit(thread * lanes) < frame.emit(Index.of(rest)), [nothing], branch)[0]
