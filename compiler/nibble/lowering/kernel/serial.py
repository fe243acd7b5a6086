"""Writes the forms of the serial operators: scans, scatters, sorts and suppression."""

from collections.abc import Callable
from functools import partial
from math import prod

from mlir.dialects import arith

from nibble.builders.basic import unsqueeze
from nibble.builders.sort_keys import sort_entries
from nibble.graph import ElementType, Value, ops
from nibble.graph.index import Index, Point, unravel
from nibble.lowering.emit.ssa import Val, binary, element_name
from nibble.lowering.kernel import arithmetic
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.schedules.scan import ScanCandidate, ScanProblem
from nibble.lowering.schedules.scatter import ScatterCandidate, ScatterProblem
from nibble.lowering.schedules.sort import SortCandidate, SortProblem
from nibble.lowering.schedules.suppression import SuppressionCandidate, SuppressionProblem
from nibble_dialects.kernel import forms
from nibble_dialects.records import SymbolRef
from nibble_runtime.errors import Error

_UPDATES = {"add": ops.Add(), "mul": ops.Mul(), "min": ops.Min(), "max": ops.Max()}

_FIRST = (Index(),)


def serial_form(writer: KernelWriter) -> forms.Form:
    match writer.results:
        case [Value(ops.PrefixScanSum(axis, exclusive=False, reverse=reverse), [x])]:
            return _running_sum(writer, x, axis, reverse)
        case [Value(ops.ScanPieces(axis, piece, reverse), [x, totals])]:
            return _running_sum(writer, x, axis, reverse, piece, totals)
        case [Value(ops.Compact(count, piece), [mask, *totals])]:
            return _compaction(writer, mask, count, piece, *totals)
        case [Value(ops.Scatter() as op, inputs)]:
            return _scatter(writer, op, *inputs)
        case [Value(ops.SortRuns() as op, [entries])]:
            return _sort(writer, op, entries)
        case [Value(ops.Suppress(room), inputs)]:
            return _suppression(writer, room, *inputs)
    raise Error("a scatter, a scan or a sort must be the last operator of its kernel, and its only result")


def _scan_point(x: Value, axis: int, outer: Index, inner: Index, column: Index) -> Point:
    return *unravel(outer, x.lens[:axis]), column, *unravel(inner, x.lens[axis + 1 :])


def _scan(
    writer: KernelWriter,
    addends: Value,
    axis: int,
    piece: int | None,
    totals: Value | None,
    body: Callable[..., None],
    only: Callable[..., Val] | None = None,
) -> forms.Scan:
    outer, length, inner = prod(addends.lens[:axis]), addends.lens[axis], prod(addends.lens[axis + 1 :])

    def reading(role: str, x: Value) -> SymbolRef:
        def element(scalars: Scalars, *indices: Index) -> Val:
            return scalars.element(x, _scan_point(x, axis, *indices))

        return writer.function(role, (outer, inner, x.lens[axis]), element)

    def given_sum(role: str, write: Callable[..., Val | None]) -> SymbolRef:
        return writer.function(role, (outer, inner, length), write, [element_name(addends.type)])

    problem = ScanProblem(outer, inner, totals.lens[axis] if totals else 1, piece or length, writer.results[0].type)
    chosen: ScanCandidate = writer.backend.candidates(forms.Scan, problem)[0]
    sharing = chosen.threads, chosen.lanes, chosen.across
    holes = reading("element", addends), given_sum("body", body)
    optional = (reading("total", totals),) if totals else (), (given_sum("only", only),) if only else ()
    return forms.Scan(chosen.schedule, outer, inner, length, problem.piece, *sharing, *holes, *optional)


def _running_sum(
    writer: KernelWriter, x: Value, axis: int, reverse: bool, piece: int | None = None, totals: Value | None = None
) -> forms.Scan:
    addends = (ops.Reverse((axis,))(x) if reverse else x).convert(x.type.accumulator)

    def body(scalars: Scalars, outer: Index, inner: Index, column: Index, total: Val) -> None:
        point = _scan_point(x, axis, outer, inner, x.lens[axis] - 1 - column if reverse else column)
        scalars.store(0, total if addends.type is x.type else arithmetic.convert(total, addends.type, x.type), point)

    return _scan(writer, addends, axis, piece, totals, body)


def _compaction(
    writer: KernelWriter, mask: Value, count: int, piece: int | None, totals: Value | None = None
) -> forms.Scan:
    """Counts the nonzero elements as it goes, and stores the column of each at its count."""
    ones = mask.convert(ElementType.BOOL).convert(ElementType.I32)

    def only(scalars: Scalars, outer: Index, inner: Index, column: Index, found: Val) -> Val:
        has_room = found <= scalars.index(count).cast("i32", signed=True)
        return (arithmetic.is_nonzero(scalars.element(mask, (column,))) & has_room).cast("i8")

    def body(scalars: Scalars, outer: Index, inner: Index, column: Index, found: Val) -> None:
        scalars.store(0, scalars.index(column).cast("i64", signed=True), (scalars.below(found - 1, count),))

    return _scan(writer, ones, 0, piece, totals, body, only)


def _scatter(writer: KernelWriter, op: ops.Scatter, data: Value, indices: Value, updates: Value) -> forms.Scatter:
    (rows, width), [steps], is_sorted = data.lens, indices.lens, isinstance(op, ops.SortedScatter)

    def target(scalars: Scalars, step: Index) -> Val:
        return scalars.index(scalars.chosen(indices, (step,), rows)).cast("i64", signed=True)

    def copy(scalars: Scalars, row: Index, column: Index) -> None:
        scalars.store(0, scalars.element(data, (row, column)), (row, column))

    def update(scalars: Scalars, row: Index, column: Index, step: Index) -> None:
        new = scalars.element(updates, (step, column))
        if combine := _UPDATES.get(op.reduction.name):
            new = arithmetic.compute(combine, data.type, scalars.load(0, (row, column)), new)
        scalars.store(0, new, (row, column))

    problem = ScatterProblem(rows, width, steps, is_sorted, data.type)
    chosen: ScatterCandidate = writer.backend.candidates(forms.Scatter, problem)[0]
    holes = (
        writer.function("target", (steps,), target),
        writer.function("copy", (rows, width), copy),
        writer.function("update", (rows, width, steps), update),
    )
    return forms.Scatter(
        chosen.schedule, rows, width, steps, is_sorted, chosen.band, chosen.strip, chosen.lanes, *holes
    )


def _parts(
    writer: KernelWriter, role: str, x: Value, read: Callable[[Scalars, Point], Val] | None = None
) -> tuple[SymbolRef, ...]:
    """Writes a function of a row and a column for each index on the last axis of `x`, which follows the columns."""
    *rows, columns, parts = x.lens

    def part(number: int, scalars: Scalars, row: Index, column: Index) -> Val:
        point = *unravel(row, rows), column, Index.of(number)
        return read(scalars, point) if read else scalars.element(x, point)

    return tuple(writer.function(f"{role}{i}", (prod(rows), columns), partial(part, i)) for i in range(parts))


def _sort(writer: KernelWriter, op: ops.SortRuns, entries: Value) -> forms.Sort:
    (rows, length, count), [result] = entries.lens, writer.results

    def body(scalars: Scalars, row: Index, slot: Index, *words: Val) -> None:
        for number, word in enumerate(words):
            scalars.store(0, word, (row, slot, Index.of(number)))

    sizes = rows, length, op.run or length, op.keep, op.presorted
    chosen: SortCandidate = writer.backend.candidates(forms.Sort, SortProblem(*sizes, count))[0]
    words = _parts(writer, "word", entries)
    stored = _parts(writer, "stored", result, lambda scalars, point: scalars.load(0, point))
    store = writer.function("body", result.lens[:2], body, [element_name(entries.type)] * count)
    return forms.Sort(chosen.schedule, *sizes, chosen.threads, chosen.lanes, words, stored, store)


def _suppression(
    writer: KernelWriter, room: int, corners: Value, scores: Value, eligible: Value, limit: Value, threshold: Value
) -> forms.Suppression:
    batch, classes, length = scores.lens
    groups = batch * classes

    def point(group: Index, slot: Index) -> Point:
        return *unravel(group, (batch, classes)), slot

    def is_eligible(scalars: Scalars, group: Index, box: Index) -> Val:
        return arithmetic.is_nonzero(scalars.element(eligible, point(group, box))).cast("i8")

    def most(scalars: Scalars, group: Index) -> Val:
        return scalars.element(limit, _FIRST)

    def suppresses(scalars: Scalars, group: Index, *both: Val) -> Val:
        return (_intersection_over_union(both[:4], both[4:]) > scalars.element(threshold, _FIRST)).cast("i8")

    def stored(scalars: Scalars, group: Index, slot: Index) -> Val:
        return scalars.load(0, point(group, slot))

    def body(scalars: Scalars, group: Index, slot: Index, box: Val) -> None:
        scalars.store(0, box, point(group, slot))

    problem = SuppressionProblem(groups, length, room)
    chosen: SuppressionCandidate = writer.backend.candidates(forms.Suppression, problem)[0]
    return forms.Suppression(
        *(chosen.schedule, groups, length, room, chosen.chunk),
        eligible=writer.function("eligible", (groups, length), is_eligible),
        words=_parts(writer, "word", sort_entries(scores, descending=True)),
        features=_parts(writer, "corner", unsqueeze(corners, 1).broadcast_to((*scores.lens, 4))),
        limit=writer.function("limit", (groups,), most),
        suppresses=writer.function("suppresses", (groups,), suppresses, [element_name(corners.type)] * 8),
        stored=writer.function("stored", (groups, room), stored),
        body=writer.function("body", (groups, room), body, ["i32"]),
    )


def _intersection_over_union(a: tuple[Val, ...], b: tuple[Val, ...]) -> Val:
    def area(top: Val, left: Val, bottom: Val, right: Val) -> Val:
        return binary(arith.maximumf, bottom - top, 0) * binary(arith.maximumf, right - left, 0)

    shared = area(*(binary(arith.maximumf if i < 2 else arith.minimumf, a[i], b[i]) for i in range(4)))
    return shared / (area(*a) + area(*b) - shared)
