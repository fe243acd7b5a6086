"""Writes the map and row forms."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from nibble.graph import Value, ops
from nibble.graph.access import spread
from nibble.graph.index import Index, Point, offset, ravel, unravel
from nibble.graph.results import computed, find_rows, mxfp4_half, own_point
from nibble.lowering.emit.ssa import Val, element_name
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.schedules import strides
from nibble.lowering.schedules.map import MapCandidate, MapProblem
from nibble.lowering.schedules.row import RowCandidate
from nibble.lowering.schedules.threads import RowProblem
from nibble_dialects.kernel import forms
from nibble_dialects.records import SymbolRef
from nibble_runtime.errors import Error

# For floats, signed integers and unsigned integers.
_COMBINERS = {
    ops.ReduceSum: ("addf", "addi", "addi"),
    ops.ReduceProd: ("mulf", "muli", "muli"),
    ops.ReduceMax: ("maximumf", "maxsi", "maxui"),
    ops.ReduceMin: ("minimumf", "minsi", "minui"),
}

_FIRST = Index()


def _accesses(result: Value, point: Point) -> list[Index]:
    return [*strides.offsets(result, point), offset(point, result.shape.strides)]


def _store(scalars: Scalars, results: Mapping[int, Value], point_of: Callable[[Value], Point]) -> None:
    """Stores one element of each of `results`. The two halves of an MXFP4 quantisation are stored together."""
    halves = {(half.op, half.inputs): place for place, result in results.items() if (half := mxfp4_half(result))}
    for place, result in results.items():
        point = point_of(value := computed(result))
        if not (half := mxfp4_half(result)):
            scalars.store(place, scalars.element(value, point), point)
        elif halves[half.op, half.inputs] != place or (half.op.twin(), half.inputs) not in halves:
            raise Error("mxfp4_elements and mxfp4_scales of the same value must each be one result of the kernel")
        elif isinstance(half.op, ops.Mxfp4Elements):
            scales = halves[half.op.twin(), half.inputs]
            scalars.store_mxfp4(place, scales, scalars.element(value, point), ravel(point, value.lens))


def _stores_mxfp4(writer: KernelWriter) -> bool:
    return any(map(mxfp4_half, writer.results))


def map_form(writer: KernelWriter) -> forms.Map:
    values = list(map(computed, writer.results))
    main = computed(max(writer.results, key=lambda result: bool(mxfp4_half(result))))  # Its last axis holds blocks.
    if any(value.shape.elements != main.shape.elements for value in values):
        raise Error("the results of a kernel without a reduction or a product must have equally many elements")
    outer, inner = strides.split_domain(
        main.lens, lambda position: [x for value in values for x in _accesses(value, unravel(position, value.lens))]
    )

    def body(scalars: Scalars, i: Index, j: Index) -> None:
        _store(scalars, dict(enumerate(writer.results)), lambda value: unravel(i * inner + j, value.lens))

    problem = MapProblem(outer, inner, main.type, _stores_mxfp4(writer))
    chosen: MapCandidate = writer.backend.candidates(forms.Map, problem)[0]
    return forms.Map(chosen.schedule, outer, inner, chosen.lanes, writer.function("body", (outer, inner), body))


def _column_point(reduction: Value, row: Index, column: Index) -> Point:
    assert isinstance(reduction.op, ops.Reduce)
    return spread(unravel(row, reduction.lens), column, reduction.op.axes, reduction.inputs[0].lens)


def _is_contiguous(reduction: Value, rows: int, length: int) -> bool:
    """Whether the first and last rows are contiguous. Both count, as in padding all columns read one element."""
    column = Index.below("column", length)
    ends = (_column_point(reduction, Index.of(row), column) for row in (0, rows - 1))
    largest = [position for point in ends for position in strides.offsets(reduction.inputs[0], point)[:1]]
    return all(strides.stride_along(position, column) <= 1 for position in largest)


def _combiner(reduction: Value) -> forms.Combiner:
    on_floats, on_signed, on_unsigned = _COMBINERS[type(reduction.op)]  # type: ignore[index]
    on_integers = on_unsigned if reduction.type.is_unsigned else on_signed
    return forms.Combiner(on_floats if reduction.type.is_float else on_integers)


def row_form(writer: KernelWriter, reductions: list[Value]) -> forms.Row:
    if not (rows := find_rows(writer.results)):
        reason = "the result has no rows that each need one element of them"
        raise Error(f"one kernel cannot hold these reductions: {reason}")
    results = dict(enumerate(writer.results))
    per_row = {i: x for i, x in results.items() if computed(x).shape.elements != rows.count * rows.columns}
    per_column = {i: x for i, x in results.items() if i not in per_row}
    values = list(map(computed, per_column.values()))
    lengths = [reduction.inputs[0].shape.elements // rows.count for reduction in reductions]
    any_column = Index.below("place", rows.columns)
    outer, inner = strides.split_domain(
        rows.row_lens, lambda row: [x for y in values for x in _accesses(y, own_point(y, rows, row, any_column))]
    )

    def function(
        role: str, columns: tuple[int, ...], known: list[Value], write: Callable[..., Val | None]
    ) -> SymbolRef:
        """Writes a hole that takes a row, then a column if `columns` has its extent, then the `known` reductions."""

        def body(scalars: Scalars, i: Index, j: Index, *rest: Any) -> Val | None:
            row = i * inner + j
            for reduction, element in zip(known, rest[len(columns) :], strict=True):
                scalars.give(reduction, element, row)
            return write(scalars, row, *rest[: len(columns)])

        return writer.function(role, (outer, inner, *columns), body, [element_name(x.type) for x in known])

    def element(reduction: Value, scalars: Scalars, row: Index, column: Index) -> Val:
        return scalars.element(reduction.inputs[0], _column_point(reduction, row, column))

    def store(stored: Mapping[int, Value], scalars: Scalars, row: Index, column: Index = _FIRST) -> None:
        _store(scalars, stored, lambda value: own_point(value, rows, row, column))

    steps = tuple(
        forms.Reduction(length, _combiner(x), function(f"reduce{i}", (length,), reductions[:i], partial(element, x)))
        for i, (x, length) in enumerate(zip(reductions, lengths, strict=True))
    )
    contiguous = _is_contiguous(reductions[0], rows.count, lengths[0])
    problem = RowProblem(outer, inner, rows.columns, tuple(lengths), contiguous, values[-1].type, _stores_mxfp4(writer))
    chosen: RowCandidate = writer.backend.candidates(forms.Row, problem)[0]
    body = function("body", (rows.columns,), reductions, partial(store, per_column))
    once = (function("per_row", (), reductions, partial(store, per_row)),) if per_row else ()
    sharing = chosen.threads, chosen.lanes, chosen.across
    return forms.Row(chosen.schedule, outer, inner, rows.columns, *sharing, steps, body, once)
