"""Sorting, and the selections that depend on an order."""

import numpy as np

from nibble.graph.operator import Op
from nibble.graph.ops.elementwise import check_computable, check_same_type, precise
from nibble.graph.ops.serial import Serial
from nibble.graph.shape import Shape, ShapeError, braces
from nibble_runtime.element_type import Array, ElementType
from nibble_runtime.sizes import assume, minimum


def _check_kept(count: int, length: int) -> None:
    if not (assume(count >= 0) and assume(count <= length)):
        raise ShapeError(f"cannot keep {count} of {length} elements")


class Argsort(Op, name="argsort"):
    """The positions that sort the last axis, or the first `count` of them. Ours.

    Equal elements keep their order, and NaN is the largest.
    """

    descending: bool = False
    count: int | None = None

    def shape(self, x: Shape) -> Shape:
        check_computable(x)
        length = x.lens[x.axis(-1)]
        _check_kept(count := length if self.count is None else self.count, length)
        return Shape(ElementType.I64, (*x.lens[:-1], count))

    def evaluate(self, x: Array) -> Array:
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(precise(x)[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(precise(x), kind="stable")
        return order[..., : self.count]


class SortRuns(Serial, name="sort_runs"):
    """Cuts each row of `[rows, entries, words]` into runs, sorts each, and joins the first `keep` of each. Ours.

    Entries are compared word by word. Those of a row must differ, and none may have the largest integer in every word.
    The last run may be short. Without `run` a row is one run. Each `presorted` entries must be in order already.
    """

    keep: int = 1
    run: int | None = None
    presorted: int = 1

    def shape(self, x: Shape) -> Shape:
        if x.rank != 3 or x.lens[2] not in (1, 2) or x.type not in (ElementType.I32, ElementType.I64):
            raise ShapeError(f"takes [rows, entries, 1 or 2 words] of {ElementType.I32} or {ElementType.I64}, not {x}")
        rows, length, words = x.lens
        _check_kept(self.keep, length if self.run is None else self.run)
        if self.presorted < 1 or (self.run is not None and (self.run < 1 or self.run % self.presorted)):
            raise ShapeError(f"a run of {self.run} is not made of sorted parts of {self.presorted}")
        if self.run is None:
            return Shape(x.type, (rows, self.keep, words))
        kept = length // self.run * self.keep + minimum(length % self.run, self.keep)
        return Shape(x.type, (rows, length if self.keep == self.run else kept, words))

    def evaluate(self, x: Array) -> Array:
        runs = np.split(x, range(self.run, x.shape[1], self.run), 1) if self.run else [x]
        orders = (np.lexsort(np.moveaxis(run, 2, 0)[::-1])[:, : self.keep, None] for run in runs)
        return np.concatenate([np.take_along_axis(run, order, 1) for run, order in zip(runs, orders, strict=True)], 1)


class Suppress(Serial, name="suppress"):
    """Non-maximum suppression: the boxes that each class keeps, best first and then -1s, as `[B, classes, room]`. Ours.

    `corners` is `[B, boxes, 4]`, the lower corner first. `scores` and `eligible` are `[B, classes, boxes]`. Boxes take
    turns in the order of a descending `Argsort`. An eligible one is kept unless its intersection over union with a kept
    one is above `threshold`, or `limit` are kept. Each step of that quotient is rounded to the type of `corners`.
    """

    room: int = 0

    def shape(self, corners: Shape, scores: Shape, eligible: Shape, limit: Shape, threshold: Shape) -> Shape:
        check_same_type(corners, threshold)
        check_computable(scores)
        if corners.type not in (ElementType.F32, ElementType.F64) or limit.type is not ElementType.I64:
            raise ShapeError(f"takes corners of 32 or 64 bits and a limit of 64, not {corners.type} and {limit.type}")
        fits = scores.rank == 3 and corners.lens == (scores.lens[0], scores.lens[2], 4) and eligible.lens == scores.lens
        if not fits or (limit.lens, threshold.lens) != ((1,), (1,)):
            given = ", ".join(braces(x.lens) for x in (corners, scores, eligible, limit, threshold))
            raise ShapeError(f"takes [B, N, 4], [B, classes, N] twice and [1] twice, not {given}")
        return Shape(ElementType.I32, (*scores.lens[:2], self.room))

    def evaluate(self, corners: Array, scores: Array, eligible: Array, limit: Array, threshold: Array) -> Array:
        kept, order = np.full((*scores.shape[:2], self.room), -1), Argsort(descending=True).evaluate(scores)
        for group in np.ndindex(*scores.shape[:2]):
            boxes, remaining = corners[group[0]], order[group][eligible[group][order[group]] != 0]
            for slot in range(min(self.room, limit.item())):
                if not remaining.size:
                    break
                kept[group][slot], others = remaining[0], remaining[1:]
                remaining = others[~(_intersection_over_union(boxes[remaining[:1]], boxes[others]) > threshold)]
        return kept


def _intersection_over_union(a: Array, b: Array) -> Array:
    def area(low: Array, high: Array) -> Array:
        return np.maximum(high - low, 0).prod(1)

    shared = area(np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:]))
    return shared / (area(a[:, :2], a[:, 2:]) + area(b[:, :2], b[:, 2:]) - shared)
