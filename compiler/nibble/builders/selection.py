"""Sorting, non-maximum suppression, and other operators whose result is as long as the data makes it.

Such a length is a count that kernels compute, and that the folder measures.
"""

from nibble.builders import basic
from nibble.builders.arguments import require, require_lens
from nibble.builders.basic import both, equal, flattened, full, iota, less, move_axis, pick, stack, unsqueeze, where
from nibble.builders.folding import Folder
from nibble.builders.indexing import gather_elements
from nibble.graph import ElementType, Value, ops
from nibble.graph.shape import row_major
from nibble_runtime.sizes import minimum


def _ones(mask: Value) -> Value:
    return mask.convert(ElementType.BOOL).convert(ElementType.I32)


def nonzero_indices(mask: Value, folder: Folder) -> Value:
    """The indices, in order, at which the vector `mask` is true."""
    count = folder.measured(ops.ReduceSum((0,))(_ones(mask)), most=mask.lens[0]) if mask.shape.elements else 0
    return ops.Compact(count)(mask) if count else iota(0)


def padded_nonzero_indices(mask: Value) -> tuple[Value, Value]:
    """The indices at which the vector `mask` is true, padded with zeros to its length; and which are not padding."""
    [length] = mask.lens
    indices = ops.Compact(length)(mask.convert(ElementType.BOOL).pad_end(0, length, True))
    return where(is_found := less(indices, length), indices, 0), is_found


def top_k(x: Value, k: int, *, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    length = x.lens[x.shape.axis(axis)]
    for bound in (k >= 0, k <= length):
        require(bound, f"k is {k}, but axis {axis} has length {length}")
    indices = move_axis(ops.Argsort(bool(largest), k)(move_axis(x, axis, -1)), -1, axis)
    return gather_elements(x, indices, axis=axis), indices


def unravel_indices(x: Value, indices: Value) -> Value:
    """The coordinates, as `[axis, index]`, of indices into the flattened `x`."""
    if not x.rank or not indices.shape.elements:
        return full((x.rank, *indices.lens), 0, ElementType.I64)
    coordinates = zip(row_major(x.lens), x.lens, strict=True)
    return stack([ops.Mod()(indices / stride, indices.filled(length)) for stride, length in coordinates])


def unique(
    x: Value, *, folder: Folder, axis: int | None = None, sorted: bool = True
) -> tuple[Value, Value, Value, Value]:
    """The distinct slices of `x`, their first indices, the inverse mapping and the counts, found by sorting."""
    x, axis = (flattened(x), 0) if axis is None else (x, x.shape.axis(axis))
    length = x.lens[axis]
    if not length:
        return x, iota(0), iota(0), iota(0)
    rows = basic.as_matrix(move_axis(x, axis, 0), 1)
    order = _lexicographic_order(rows)
    leads = _differs_from_previous(ops.Gather()(rows, order))
    starts = nonzero_indices(leads, folder)
    first = ops.Gather()(order, starts)
    counts = basic.concat([starts, full((1,), length, ElementType.I64)], 0).slice(0, 1, starts.lens[0] + 1) - starts
    runs = ops.Gather()(ops.PrefixScanSum()(leads.convert(ElementType.I64)) - 1, _inverse(order))
    if not sorted:
        by_occurrence = ops.Argsort()(first)
        first, counts = ops.Gather()(first, by_occurrence), ops.Gather()(counts, by_occurrence)
        runs = ops.Gather()(_inverse(by_occurrence), runs)
    return ops.Gather(axis)(x, first), first, runs, counts


def _inverse(permutation: Value) -> Value:
    places = unsqueeze(iota(permutation.lens[0]), 1)
    return flattened(basic.scatter_rows(places, permutation, places))


def _lexicographic_order(rows: Value) -> Value:
    """The order that sorts `rows`, by one stable sort for each column, from the last to the first."""
    order = ops.Argsort()(pick(rows, 1, rows.lens[1] - 1)) if rows.lens[1] else iota(rows.lens[0])
    for column in reversed(range(rows.lens[1] - 1)):
        order = ops.Gather()(order, ops.Argsort()(ops.Gather()(pick(rows, 1, column), order)))
    return order


def _differs_from_previous(rows: Value) -> Value:
    """Whether each row differs from the one before. The first always does, and NaNs count as equal."""
    places = iota(rows.lens[0])
    earlier = ops.Gather()(rows, basic.maximum(places - 1, 0))
    same = equal(rows, earlier)
    if rows.type.is_float:
        same = basic.either(same, both(ops.IsNan()(rows), ops.IsNan()(earlier)))
    return basic.either(equal(places, 0), flattened(ops.Not()(ops.ReduceAll((1,))(same))))


def suppress(
    boxes: Value,
    scores: Value,
    eligible: Value,
    limit: Value | None,
    iou_threshold: Value | None,
    *,
    centred: bool,
    folder: Folder,
) -> Value:
    """Non-maximum suppression: the boxes that each class keeps, followed by -1s, as `[batch, class, slot]`.

    The limit and the threshold are 0 if they are missing.
    """
    require_lens("scores", scores, ("batch", "classes", "boxes"))
    require_lens("boxes", boxes, (scores.lens[0], scores.lens[2], 4))
    limit = limit.convert(ElementType.I64).reshape((1,)) if limit else full((1,), 0, ElementType.I64)
    room = _room(limit, scores.lens[2], folder)
    corners = _corners(basic.as_wide_float(boxes), centred)
    threshold = iou_threshold.convert(corners.type).reshape((1,)) if iou_threshold else full((1,), 0, corners.type)
    return ops.Suppress(room)(corners, scores, eligible, limit, threshold)


def _room(limit: Value, boxes: int, folder: Folder) -> int:
    """The slots that a class needs. Later steps pass over all of them, so it pays to measure a computed limit."""
    if folder.is_constant(limit):
        return minimum(max(folder.contents(limit).item(), 0), boxes)
    return folder.measured(basic.clamp(limit, 0, boxes), most=boxes) if folder.is_symbolic else boxes


def _corners(boxes: Value, centred: bool) -> Value:
    """Each box as its lower and then its upper corner, from any two opposite corners or from its centre and sides."""
    pairs = boxes.reshape((*boxes.lens[:2], 2, 2))
    if centred:
        centre, sides = basic.split(pairs, 2, (1, 1))
        lower, upper = (centre.broadcast_to(pairs.lens) + sides * half for half in (-0.5, 0.5))
    else:
        lower, upper = (extreme(pairs, ops.Reverse((2,))(pairs)) for extreme in (basic.minimum, basic.maximum))
    return where(less(basic.positions(pairs.lens, 2), 1), lower, upper).reshape(boxes.lens)


def kept_rows(kept: Value, folder: Folder) -> Value:
    """The batch, the class and the box for each box that `suppress` has kept."""
    if not kept.shape.elements:
        return _rows_at(kept, iota(0))
    counts = ops.ReduceSum((2,))(_ones(less(-1, kept)))
    count = folder.measured(ops.ReduceSum((0, 1))(counts), most=kept.shape.elements)
    return _rows_at(kept, ops.Compact(count)(flattened(kept) + 1))


def padded_kept_rows(kept: Value) -> Value:
    """As `kept_rows`, followed by zeros up to a row for each slot."""
    indices, is_found = padded_nonzero_indices(less(-1, flattened(kept)))
    return where(unsqueeze(is_found, 1), _rows_at(kept, indices), 0)


def _rows_at(kept: Value, indices: Value) -> Value:
    if not indices.shape.elements:
        return full((0, 3), 0, ElementType.I64)
    group, classes = indices / kept.lens[2], kept.lens[1]
    boxes = ops.Gather()(flattened(kept), indices).convert(ElementType.I64)
    return stack([group / classes, ops.Mod()(group, group.filled(classes)), boxes], 1)
