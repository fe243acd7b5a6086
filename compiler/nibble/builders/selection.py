"""Sorting, non-maximum suppression, and other operators whose result is as long as the data makes it.

Such a length is computed on the target while the model is imported, and the program is then built for that length.
"""

from dataclasses import dataclass
from math import inf

from nibble.builders import basic
from nibble.builders.arguments import require
from nibble.builders.basic import both, equal, flattened, full, iota, maximum, move_axis, pick, stack, unsqueeze, where
from nibble.builders.folding import Folder
from nibble.builders.indexing import gather_elements
from nibble.graph import ElementType, Value, ops
from nibble.graph.shape import row_major

ROUNDS_BETWEEN_CHECKS = 16
"""How many rounds are unrolled before the import asks whether any box remains, so as to stop early."""


def nonzero_indices(mask: Value, folder: Folder) -> Value:
    """The indices, in order, at which the vector `mask` is true."""
    ones = mask.convert(ElementType.BOOL).convert(ElementType.I64)
    return padded_nonzero_indices(mask, folder.contents(ops.ReduceSum((0,))(ones)).item() if mask.shape.elements else 0)


def padded_nonzero_indices(mask: Value, count: int) -> Value:
    """The indices at which `mask` is true, followed by zeros up to `count`, which is no fewer than there are."""
    if not count:
        return iota(0)
    ones = mask.convert(ElementType.BOOL).convert(ElementType.I64)
    slots = where(ones, ops.PrefixScanSum(exclusive=True)(ones), count)
    indices = basic.scatter_rows(full((count + 1, 1), 0, ElementType.I64), slots, unsqueeze(iota(mask.lens[0]), 1))
    return flattened(indices.slice(0, 0, count))


def top_k(x: Value, k: int, *, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    length = x.lens[x.shape.axis(axis)]
    require(0 <= k <= length, f"k is {k}, but axis {axis} has length {length}")
    indices = move_axis(ops.Argsort(bool(largest))(move_axis(x, axis, -1)).slice(-1, 0, k), -1, axis)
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
    counts = starts.pad_end(0, 1, length).slice(0, 1, starts.lens[0] + 1) - starts
    runs = ops.Gather()(ops.PrefixScanSum()(leads.convert(ElementType.I64)) - 1, ops.Argsort()(order))
    if not sorted:
        by_occurrence = ops.Argsort()(first)
        first, counts = ops.Gather()(first, by_occurrence), ops.Gather()(counts, by_occurrence)
        runs = ops.Gather()(ops.Argsort()(by_occurrence), runs)
    return ops.Gather(axis)(x, first), first, runs, counts


def _lexicographic_order(rows: Value) -> Value:
    """The order that sorts `rows`, by one stable sort for each column, from the last to the first."""
    order = iota(rows.lens[0])
    for column in reversed(range(rows.lens[1])):
        order = ops.Gather()(order, ops.Argsort()(ops.Gather()(pick(rows, 1, column), order)))
    return order


def _differs_from_previous(rows: Value) -> Value:
    """Whether each row differs from the one before. The first always does, and NaNs count as equal."""
    later, earlier = rows.slice(0, 1, rows.lens[0]), rows.slice(0, 0, rows.lens[0] - 1)
    same = equal(later, earlier)
    if rows.type.is_float:
        same = basic.either(same, both(ops.IsNan()(later), ops.IsNan()(earlier)))
    return ops.Pad(pads=(1, 0), value=True)(flattened(ops.Not()(ops.ReduceAll((1,))(same))))


@dataclass(frozen=True)
class Boxes:
    """Boxes as two opposite corners, each `[batch, class, box, 2]`."""

    low: Value
    high: Value

    @staticmethod
    def read(boxes: Value, classes: int, centred: bool) -> "Boxes":
        batch, count, _ = boxes.lens
        first, second = basic.split(unsqueeze(boxes, 1).broadcast_to((batch, classes, count, 4)), 3, (2, 2))
        if centred:
            return Boxes(first - second * 0.5, first + second * 0.5)
        return Boxes(basic.minimum(first, second), maximum(first, second))

    def at(self, index: Value) -> "Boxes":
        indices = unsqueeze(index, 3).broadcast_to((*index.lens, 2))
        return Boxes(gather_elements(self.low, indices, axis=2), gather_elements(self.high, indices, axis=2))

    def area(self) -> Value:
        sides = maximum(self.high - self.low, 0)
        return pick(sides, 3, 0) * pick(sides, 3, 1)

    def intersection_over_union(self, other: "Boxes") -> Value:
        shared = Boxes(maximum(self.low, other.low), basic.minimum(self.high, other.high)).area()
        return shared / (self.area() + other.area() - shared)


def count_rounds(boxes: Value, scores: Value, most: int) -> int:
    fits = scores.rank == 3 and boxes.lens == (scores.lens[0], scores.lens[2], 4)
    require(fits, f"boxes {list(boxes.lens)} and scores {list(scores.lens)} must be [B, N, 4] and [B, classes, N]")
    return min(max(most, 0), scores.lens[2]) if scores.shape.elements else 0


def chosen_rows(kept: Value, indices: Value) -> Value:
    """The batch, the class and the box for each of `indices` in the flattened `kept`."""
    row, classes = indices / kept.lens[2], kept.lens[1]
    return stack([row / classes, ops.Mod()(row, row.filled(classes)), ops.Gather()(flattened(kept), indices)], 1)


def greedy_nms(
    boxes: Boxes, scores: Value, remaining: Value, iou_threshold: Value | float, rounds: int, folder: Folder
) -> Value:
    """Non-maximum suppression: the box that each round keeps, or -1, as `[batch, class, round]`.

    A round keeps the best remaining box of each class, and drops those that overlap it.
    """
    scores = maximum(scores, scores.type.limits[0])  # Leaves -inf to mean that a box is gone.
    kept: list[Value] = []
    while len(kept) < rounds:
        best = ops.Argmax(2)(where(remaining, scores, -inf))
        kept.append(where(ops.ReduceAny((2,))(remaining), best, -1))
        too_close = basic.less(iou_threshold, boxes.intersection_over_union(boxes.at(best)))
        remaining = both(remaining, ops.Not()(basic.either(too_close, equal(basic.positions(scores.lens, 2), best))))
        if len(kept) % ROUNDS_BETWEEN_CHECKS == 0 and not folder.contents(remaining, kept).any():
            break
    return basic.concat(kept, 2)
