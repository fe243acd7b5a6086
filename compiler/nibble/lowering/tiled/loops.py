"""The map, row and serial forms, for every target."""

from collections.abc import Callable
from functools import partial
from math import inf

from nibble.graph.index import Index
from nibble.lowering.emit.frame import Frame, lane, lanes_of, window
from nibble.lowering.emit.inlining import Inliner, apply
from nibble.lowering.emit.ssa import Val, bits_of, constant, from_lanes
from nibble.lowering.integers import ceil_div
from nibble.lowering.kernel import forms
from nibble_runtime.errors import Error

Functions = Callable[[forms.ScalarFunction], Inliner]


def write_map(frame: Frame, form: forms.Map, functions: Functions) -> None:
    vectors = ceil_div(form.inner, form.lanes)
    for item in frame.items(form.outer * vectors, form.lanes):
        for inner in frame.vectors(item % vectors, form.lanes, form.inner):
            functions(form.body).store(item // vectors, inner)


def write_serial(frame: Frame, form: forms.Serial, functions: Functions) -> None:
    for item in frame.items(form.items, sum(phase.steps for phase in form.phases)):
        for phase in form.phases:
            for step in frame.loop(phase.steps):
                functions(phase.body).store(item, step)


def write_row(frame: Frame, form: forms.Row, functions: Functions) -> None:
    rows_together, lanes = (form.lanes, 1) if form.across else (1, form.lanes)
    groups = ceil_div(form.inner, rows_together)
    cost = rows_together * (form.columns + sum(reduction.length for reduction in form.reductions))
    for item in frame.items(form.outer * groups * form.threads, cost):
        group, thread = item // form.threads, item % form.threads
        for inner in frame.vectors(group % groups, rows_together, form.inner):
            row = group // groups, inner
            results: list[Val] = []
            for reduction in form.reductions:
                element = functions(reduction.element)
                results.append(_reduce(frame, reduction, element, row, results, thread, form.threads, lanes))
            for step in frame.loop(ceil_div(form.columns, lanes * form.threads)):
                for column in frame.vectors(step * form.threads + thread, lanes, form.columns):
                    functions(form.body).store(*row, column, *results)
            for name in form.per_row:
                for _ in frame.when_below((thread, 1)):
                    functions(name).store(*row, *results)


def _identity(combine: str, element: str) -> float:
    half = 1 << bits_of(element) - 1
    floats = {"addf": 0, "mulf": 1, "maximumf": -inf, "minimumf": inf}
    integers = {"addi": 0, "muli": 1, "maxsi": -half, "minsi": half - 1, "maxui": 0, "minui": -1}
    identities = integers if element.startswith("i") else floats
    if combine not in identities:
        raise Error(f"{element} is combined with one of {', '.join(identities)}, not {combine!r}")
    return identities[combine]


def _reduce(
    frame: Frame,
    reduction: forms.Reduction,
    element: Inliner,
    row: tuple[Index, Index],
    earlier: list[Val],
    thread: Index,
    threads: int,
    lanes: int,
) -> Val:
    """Every lane of every thread combines its own columns; then the lanes are combined, and then the threads."""
    combine = partial(apply, f"arith.{reduction.combine}")
    identity = _identity(reduction.combine, element.element)
    full, rest = divmod(reduction.length, lanes)

    def step(count: Index, carried: list[Val]) -> list[Val]:
        number = count * threads + thread
        value = element(*row, window(number * lanes, lanes, full * lanes), *earlier)
        return [combine(carried[0], frame.unless_past(number, full, value, identity))]

    width = lanes * lanes_of(row[1])
    nothing = constant(identity, element.element)
    [total] = frame.fold(ceil_div(full, threads), [nothing.splat(width if width > 1 else None)], step)
    if rest:
        last = frame.unless_past(thread, 1, element(*row, lane(rest) + full * lanes, *earlier), identity)
        total = combine(total, from_lanes([last[i] if i < rest else nothing for i in range(lanes)]))
    while lanes > 1:
        lanes //= 2
        total = combine(total.shuffle(range(lanes)), total.shuffle(range(lanes, 2 * lanes)))
        total = total if lanes > 1 else total[0]
    return frame.combine_across(total, threads, combine) if threads > 1 else total
