"""Writes the serial form."""

from collections.abc import Callable

from nibble.graph import Value, ops
from nibble.graph.access import spread
from nibble.graph.index import Index, Point, unravel
from nibble.lowering.kernel import arithmetic
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.schedules.serial import SerialProblem
from nibble_dialects.kernel import forms
from nibble_runtime.errors import Error

_UPDATES = {"add": ops.Add(), "mul": ops.Mul(), "min": ops.Min(), "max": ops.Max()}


def serial_form(writer: KernelWriter) -> forms.Serial:
    match writer.results:
        case [Value(ops.Scatter(reduction), [data, indices, updates])]:
            items, phases = data.lens[1], _scatter(reduction, data, indices, updates)
        case [Value(ops.PrefixScanSum(axis, exclusive=False, reverse=False), [x])]:
            items, phases = x.shape.elements // x.lens[axis], _scan(x, axis)
        case _:
            raise Error("a scatter or a scan must be the last operator of its kernel, and its only result")
    written = [forms.Phase(n, writer.function(body.__name__, (items, n), body)) for n, body in phases if n]
    chosen = writer.backend.candidates(forms.Serial, SerialProblem(items, sum(x.steps for x in written)))[0]
    return forms.Serial(chosen.schedule, items, tuple(written))


Phases = list[tuple[int, Callable[[Scalars, Index, Index], None]]]


def _scatter(reduction: ops.ScatterReduction, data: Value, indices: Value, updates: Value) -> Phases:
    def copy(scalars: Scalars, column: Index, row: Index) -> None:
        scalars.store(0, scalars.element(data, (row, column)), (row, column))

    def update(scalars: Scalars, column: Index, step: Index) -> None:
        point = scalars.chosen(indices, (step,), data.lens[0]), column
        new = scalars.element(updates, (step, column))
        if op := _UPDATES.get(reduction.name):
            new = arithmetic.compute(op, data.type, scalars.load(0, point), new)
        scalars.store(0, new, point)

    return [(data.lens[0], copy), (indices.lens[0], update)]


def _scan(x: Value, axis: int) -> Phases:
    def place(item: Index, step: Index) -> Point:
        return spread(unravel(item, x.shape.with_length(axis, 1).lens), step, [axis], x.lens)

    def first(scalars: Scalars, item: Index, step: Index) -> None:
        scalars.store(0, scalars.element(x, place(item, step)), place(item, step))

    def accumulate(scalars: Scalars, item: Index, step: Index) -> None:
        before, here = place(item, step), place(item, step + 1)
        scalars.store(0, scalars.load(0, before) + scalars.element(x, here), here)

    return [(1, first), (x.lens[axis] - 1, accumulate)]
