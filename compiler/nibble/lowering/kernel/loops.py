"""The map, row and serial forms."""

from collections.abc import Callable
from functools import partial

from nibble.graph import Value, ops
from nibble.graph.access import Rows, reads, spread
from nibble.graph.index import Index, Point, offset, ravel, unravel, variables
from nibble.lowering.emit.ssa import Val
from nibble.lowering.integers import power_of_two_within
from nibble.lowering.kernel import arithmetic, forms, thread_mapping
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble_runtime.errors import Error

# For floats, signed integers and unsigned integers.
_COMBINERS = {
    ops.ReduceSum: ("addf", "addi", "addi"),
    ops.ReduceProd: ("mulf", "muli", "muli"),
    ops.ReduceMax: ("maximumf", "maxsi", "maxui"),
    ops.ReduceMin: ("minimumf", "minsi", "minui"),
}

_LEAST_WAVE = 32

_UPDATES = {"add": ops.Add(), "mul": ops.Mul(), "min": ops.Min(), "max": ops.Max()}


def _accesses(result: Value, point: Point) -> list[Index]:
    return [*thread_mapping.offsets(result, point), offset(point, result.shape.strides)]


def _store(writer: KernelWriter, scalars: Scalars, point: Point) -> None:
    element = scalars.element(writer.result, point)
    if writer.packs_mx:
        scalars.store_mxfp4(element, ravel(point, writer.result.lens))
    else:
        scalars.store(element, point)


def map_form(writer: KernelWriter) -> forms.Map:
    result = writer.result
    outer, inner = thread_mapping.split_domain(
        result.lens, lambda position: _accesses(result, unravel(position, result.lens))
    )

    def body(scalars: Scalars, i: Index, j: Index) -> None:
        _store(writer, scalars, unravel(i * inner + j, result.lens))

    lanes = forms.MX_LANES if writer.packs_mx else thread_mapping.lanes_for(writer.target, inner, result.type)
    return forms.Map(outer, inner, lanes, writer.function("body", (outer, inner), body))


def _find_rows(result: Value, reductions: list[Value]) -> Rows:
    for value, point in reads(result, variables("i", result.lens)):
        rows = Rows.find(result, value, ravel(point, value.lens)) if value in reductions else None
        if rows and all(reduction.shape.elements == rows.count for reduction in reductions):
            return rows
    raise Error("one kernel cannot hold these reductions: the result has no rows that each need one element of them")


def _column_point(reduction: Value, row: Index, column: Index) -> Point:
    assert isinstance(reduction.op, ops.Reduce)
    return spread(unravel(row, reduction.lens), column, reduction.op.axes, reduction.inputs[0].lens)


def _is_contiguous(reduction: Value, rows: int, length: int) -> bool:
    """Judged at both ends, since in padding every column reads the same element."""
    column = Index.below("column", length)
    ends = (_column_point(reduction, Index.of(row), column) for row in (0, rows - 1))
    largest = [position for point in ends for position in thread_mapping.offsets(reduction.inputs[0], point)[:1]]
    return all(thread_mapping.stride_along(position, column) <= 1 for position in largest)


def _combiner(reduction: Value) -> str:
    on_floats, on_signed, on_unsigned = _COMBINERS[type(reduction.op)]  # type: ignore[index]
    return on_floats if reduction.type.is_float else on_unsigned if reduction.type.is_unsigned else on_signed


def row_form(writer: KernelWriter, reductions: list[Value]) -> forms.Row:
    result = writer.result
    rows = _find_rows(result, reductions)
    lengths = [reduction.inputs[0].shape.elements // rows.count for reduction in reductions]
    anywhere = Index.below("place", rows.columns)
    outer, inner = thread_mapping.split_domain(
        rows.row_lens, lambda row: _accesses(result, rows.result_point(row, anywhere))
    )

    def function(role: str, columns: int, known: list[Value], write: Callable[..., Val | None]) -> forms.ScalarFunction:
        def body(scalars: Scalars, i: Index, j: Index, column: Index, *results: Val) -> Val | None:
            row = i * inner + j
            for reduction, element in zip(known, results, strict=True):
                scalars.give(reduction, element, row)
            return write(scalars, row, column)

        return writer.function(role, (outer, inner, columns), body, [arithmetic.element_name(x.type) for x in known])

    def element(reduction: Value, scalars: Scalars, row: Index, column: Index) -> Val:
        return scalars.element(reduction.inputs[0], _column_point(reduction, row, column))

    def store(scalars: Scalars, row: Index, column: Index) -> None:
        _store(writer, scalars, rows.result_point(row, column))

    steps = tuple(
        forms.Reduction(length, _combiner(x), function(f"reduce{i}", length, reductions[:i], partial(element, x)))
        for i, (x, length) in enumerate(zip(reductions, lengths, strict=True))
    )
    contiguous = _is_contiguous(reductions[0], rows.count, lengths[0])
    mapping = thread_mapping.row_mapping(
        writer.target, inner, [*lengths, *[rows.columns] * (rows.columns > 1)], contiguous, result.type
    )
    if writer.packs_mx:
        if not rows.are_blocks(ops.MX_BLOCK):
            raise Error("one kernel cannot hold these reductions: their rows are not made of whole MX blocks")
        threads = power_of_two_within(min(rows.columns // forms.MX_LANES, _LEAST_WAVE))
        mapping = threads, forms.MX_LANES, False
    return forms.Row(outer, inner, rows.columns, *mapping, steps, function("body", rows.columns, reductions, store))


def serial_form(writer: KernelWriter) -> forms.Serial:
    match writer.result:
        case Value(ops.Scatter(reduction), [data, indices, updates]):
            items, phases = data.lens[1], _scatter(reduction, data, indices, updates)
        case Value(ops.PrefixScanSum(axis, exclusive=False, reverse=False), [x]):
            items, phases = x.shape.elements // x.lens[axis], _scan(x, axis)
        case _:
            raise Error("a scatter or a scan must be the last operator of its kernel")
    written = [forms.Phase(n, writer.function(body.__name__, (items, n), body)) for n, body in phases if n]
    return forms.Serial(items, tuple(written))


Phases = list[tuple[int, Callable[[Scalars, Index, Index], None]]]


def _scatter(reduction: ops.ScatterReduction, data: Value, indices: Value, updates: Value) -> Phases:
    def copy(scalars: Scalars, column: Index, row: Index) -> None:
        scalars.store(scalars.element(data, (row, column)), (row, column))

    def update(scalars: Scalars, column: Index, step: Index) -> None:
        point = scalars.chosen(indices, (step,), data.lens[0]), column
        new = scalars.element(updates, (step, column))
        if op := _UPDATES.get(reduction.name):
            new = arithmetic.compute(op, data.type, scalars.load(None, point), new)
        scalars.store(new, point)

    return [(data.lens[0], copy), (indices.lens[0], update)]


def _scan(x: Value, axis: int) -> Phases:
    def place(item: Index, step: Index) -> Point:
        return spread(unravel(item, x.shape.with_length(axis, 1).lens), step, [axis], x.lens)

    def first(scalars: Scalars, item: Index, step: Index) -> None:
        scalars.store(scalars.element(x, place(item, step)), place(item, step))

    def accumulate(scalars: Scalars, item: Index, step: Index) -> None:
        before, here = place(item, step), place(item, step + 1)
        scalars.store(scalars.load(None, before) + scalars.element(x, here), here)

    return [(1, first), (x.lens[axis] - 1, accumulate)]
