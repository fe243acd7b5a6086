"""Non-maximum suppression. Each round keeps the best remaining box of each class, and drops those that overlap it."""

from dataclasses import dataclass
from math import inf

from nibble.builders.arguments import require
from nibble.builders.basic import (
    both,
    concat,
    either,
    equal,
    flattened,
    less,
    maximum,
    minimum,
    pick,
    positions,
    split,
    stack,
    unsqueeze,
    where,
)
from nibble.builders.folding import Folder
from nibble.builders.indexing import gather_elements
from nibble.graph import Value, ops

ROUNDS_BETWEEN_CHECKS = 16
"""How many rounds are unrolled before the import asks whether any box remains, so as to stop early."""


@dataclass(frozen=True)
class Boxes:
    """Boxes as two opposite corners, each `[batch, class, box, 2]`."""

    low: Value
    high: Value

    @staticmethod
    def read(boxes: Value, classes: int, centred: bool) -> "Boxes":
        batch, count, _ = boxes.lens
        first, second = split(unsqueeze(boxes, 1).broadcast_to((batch, classes, count, 4)), 3, (2, 2))
        if centred:
            return Boxes(first - second * 0.5, first + second * 0.5)
        return Boxes(minimum(first, second), maximum(first, second))

    def at(self, index: Value) -> "Boxes":
        indices = unsqueeze(index, 3).broadcast_to((*index.lens, 2))
        return Boxes(gather_elements(self.low, indices, axis=2), gather_elements(self.high, indices, axis=2))

    def area(self) -> Value:
        sides = maximum(self.high - self.low, 0)
        return pick(sides, 3, 0) * pick(sides, 3, 1)

    def intersection_over_union(self, other: "Boxes") -> Value:
        shared = Boxes(maximum(self.low, other.low), minimum(self.high, other.high)).area()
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
    """The box that each round keeps, or -1, as `[batch, class, round]`."""
    scores = maximum(scores, scores.type.limits[0])  # Leaves -inf to mean that a box is gone.
    kept: list[Value] = []
    while len(kept) < rounds:
        best = ops.Argmax(2)(where(remaining, scores, -inf))
        kept.append(where(ops.ReduceAny((2,))(remaining), best, -1))
        too_close = less(iou_threshold, boxes.intersection_over_union(boxes.at(best)))
        remaining = both(remaining, ops.Not()(either(too_close, equal(positions(scores.lens, 2), best))))
        if len(kept) % ROUNDS_BETWEEN_CHECKS == 0 and not folder.contents(remaining, kept).any():
            break
    return concat(kept, 2)
