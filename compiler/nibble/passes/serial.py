"""Spells scans, sorts and scatters as kernels. On a GPU, a long one is cut into steps that fill the machine."""

from functools import partial
from math import isqrt, prod

from nibble.builders.basic import less, minimum, where
from nibble.builders.indexing import wrap_negative
from nibble.builders.sort_keys import entry_positions, sort_entries
from nibble.graph import ElementType, Module, Value, ops
from nibble.passes.rewriting import Rule, rewrite
from nibble_runtime.sizes import hint, is_fixed, proved, upper_bound

LONGEST_RUN = 4096
"""The most words that a workgroup sorts. Out of a run of any length, it can select half as many."""

SHORTEST_PIECE = 2048
"""The elements of a row that are worth a workgroup of their own."""

LEAST_COLUMNS = 16
"""From so many neighbouring sequences on, a scan gives each to one thread."""

FEW_UPDATES = 32
"""The most updates of a scatter that every thread may look through. More are sorted by their rows first."""

_WORKGROUPS_EACH = 4
"""The workgroups that keep a compute unit busy, each of 256 threads."""

_MOST_SYMBOLIC_MERGES, _SYMBOLIC_WAYS = 4, 16
"""Every merge is launched at every length, so a symbolic length gets few and wide ones."""


def expand_exclusive_scan(value: Value) -> Value | None:
    match value:
        case Value(ops.PrefixScanSum(axis, exclusive=True, reverse=reverse), [x]):
            padded = ops.Pad(pads=tuple(int(i == axis + reverse * x.rank) for i in range(2 * x.rank)))(x)
            return ops.PrefixScanSum(axis, reverse=reverse)(padded.slice(axis, int(reverse), x.lens[axis] + reverse))
    return None


def expand_serial(module: Module, compute_units: int = 0, may_add_launches: bool = True) -> Module:
    """Makes each `Argsort` sorts of runs. With the `compute_units` of a GPU, it also shares out scans and scatters."""
    workgroups = compute_units * _WORKGROUPS_EACH
    sharing: list[Rule] = [partial(_split_scan, workgroups), _sort_updates] if workgroups and may_add_launches else []
    return rewrite(module, partial(_expand_argsort, workgroups), *sharing)


def _power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _split_scan(workgroups: int, value: Value) -> Value | None:
    """Sums the pieces of a long row first. Each piece can then be scanned alone, from the totals of those before it."""
    match value:
        case Value(ops.PrefixScanSum(axis, exclusive=False, reverse=reverse), [x]):
            if piece := _piece(x, axis, workgroups):
                addends = (ops.Reverse((axis,))(x) if reverse else x).convert(x.type.accumulator)
                return ops.ScanPieces(axis, piece, reverse)(x, _totals(addends, axis, piece))
        case Value(ops.Compact(count, piece=None), [mask]):
            if piece := _piece(mask, 0, workgroups):
                ones = mask.convert(ElementType.BOOL).convert(ElementType.I32)
                return ops.Compact(count, piece)(mask, _totals(ones, 0, piece))
    return None


def _piece(x: Value, axis: int, workgroups: int) -> int | None:
    """The length of a piece, if the scan is to be cut. A piece adds up no more totals than it has elements."""
    length, rows = x.lens[axis], hint(prod(x.lens[:axis]) * prod(x.lens[axis + 1 :]))
    is_across = hint(prod(x.lens[axis + 1 :])) >= LEAST_COLUMNS
    wanted, shortest = (workgroups * 256 // rows, 16) if is_across else (workgroups // rows, SHORTEST_PIECE)
    if wanted < 4 or proved(length <= 8 * shortest):
        return None
    likely = hint(length)
    piece = _power_of_two_above(max(shortest, isqrt(likely), likely // (4 * wanted)))
    return piece if is_fixed(length) else max(piece, 256)


def _totals(x: Value, axis: int, piece: int) -> Value:
    pieces = (x.lens[axis] + piece - 1) // piece
    before, after = x.lens[:axis], x.lens[axis + 1 :]
    cut = x.pad_end(axis, pieces * piece - x.lens[axis]).reshape((*before, pieces, piece, *after))
    return ops.ReduceSum((axis + 1,))(cut).reshape((*before, pieces, *after))


def _sort_updates(value: Value) -> Value | None:
    """Orders the updates by row, so that a thread finds its own by bisection. Those of one row keep their order."""
    if not isinstance(value.op, ops.Scatter) or isinstance(value.op, ops.SortedScatter):
        return None
    data, indices, updates = value.inputs
    if proved(indices.lens[0] <= FEW_UPDATES):
        return None
    rows, last = wrap_negative(indices, data.lens[0]), data.lens[0] - 1
    rows = where(less(rows, 0), last, minimum(rows, last)).convert(ElementType.I32)  # As a kernel clamps an index.
    order = ops.Argsort()(rows)
    return ops.SortedScatter(value.op.reduction)(data, ops.Gather()(indices, order), ops.Gather()(updates, order))


def _expand_argsort(workgroups: int, value: Value) -> Value | None:
    if not isinstance(value.op, ops.Argsort):
        return None
    [x], count = value.inputs, value.lens[-1]
    entries = sort_entries(x.reshape((prod(x.lens[:-1]), x.lens[-1])), value.op.descending)
    return entry_positions(_least(entries, count, workgroups)).reshape(value.lens)


def _least(entries: Value, count: int, workgroups: int) -> Value:
    """Sorts the least `count` of each row: in one step, or in runs whose least are then merged."""
    rows, length, words = entries.lens
    longest, keep, wanted = LONGEST_RUN // words, upper_bound(count), workgroups // hint(rows)
    if not workgroups or proved(length <= (longest if wanted < 4 else SHORTEST_PIECE)):
        return ops.SortRuns(count)(entries)
    if keep <= longest // 2:
        if wanted < 4:
            return ops.SortRuns(count)(entries)
        run = _power_of_two_above(max(SHORTEST_PIECE, hint(length) // wanted))
        best = ops.SortRuns(keep, run)(entries)
        return _merged(best, count, keep) if is_fixed(length) else ops.SortRuns(count)(best)
    run = min(max(_power_of_two_above(hint(length)), 256), SHORTEST_PIECE)
    entries = ops.SortRuns(run, run)(entries)
    if is_fixed(length):
        return _merged(entries, count, run)
    for _ in range(_MOST_SYMBOLIC_MERGES - 1):
        if not proved(length <= _SYMBOLIC_WAYS * run):
            entries, run = ops.SortRuns(_SYMBOLIC_WAYS * run, _SYMBOLIC_WAYS * run, run)(entries), _SYMBOLIC_WAYS * run
    return ops.SortRuns(count, presorted=run)(entries)


def _merged(entries: Value, count: int, part: int) -> Value:
    """Merges the sorted parts of rows of fixed length. Merging two at a time is the least work, but the most steps."""
    while (length := entries.lens[1]) > SHORTEST_PIECE // 2:
        total = hint(entries.lens[0]) * length
        ways = 2 if total >= 1 << 19 and part >= 512 else 4 if total >= 1 << 16 else 8
        if length <= (2 if ways == 2 else ways + ways // 2) * part:
            return ops.SortRuns(count, presorted=part)(entries)
        keep = min(upper_bound(count), ways * part)
        entries, part = ops.SortRuns(keep, ways * part, part)(entries), keep
    return ops.SortRuns(count)(entries)
