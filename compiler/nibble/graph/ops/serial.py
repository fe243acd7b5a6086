"""Operators in which each step depends on the ones before it."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from nibble.graph.operator import Op
from nibble.graph.ops.elementwise import check_computable, check_same_type, precise
from nibble.graph.shape import Shape, ShapeError, braces
from nibble_runtime.element_type import Array, ElementType
from nibble_runtime.errors import Error
from nibble_runtime.sizes import LONGEST, proved


class Serial(Op):
    """An operator that is the last of its kernel, and its only result."""


class ScatterReduction(IntEnum):
    none = 0
    add = 1
    mul = 2
    min = 3
    max = 4


class Scatter(Serial, name="scatter_rows"):
    """`data` of `[rows, width]`, with row `indices[i]` updated by `updates[i]` for each `i` in turn. Ours.

    Indices are treated as in `Gather`.
    """

    reduction: ScatterReduction = ScatterReduction.none

    def shape(self, data: Shape, indices: Shape, updates: Shape) -> Shape:
        check_same_type(data, updates)
        check_computable(data)
        if not indices.type.is_integer:
            raise ShapeError(f"indices must be integers, not {indices.type}")
        if (data.rank, indices.rank) != (2, 1) or updates.lens != (*indices.lens, data.lens[1]):
            given = ", ".join(braces(x.lens) for x in (data, indices, updates))
            raise ShapeError(f"takes [rows, width], [n] and [n, width], not {given}")
        return data.standard()

    def evaluate(self, data: Array, indices: Array, updates: Array) -> Array:
        if (outside := indices[(indices < -len(data)) | (indices >= len(data))]).size:
            raise Error(f"scatter: index {outside[0]} is outside an axis of length {len(data)}")
        combiners: list[Callable[..., Array]] = [lambda _, new: new, np.add, np.multiply, np.minimum, np.maximum]
        result = data.copy()
        for row, update in zip(indices, updates, strict=True):
            result[row] = combiners[self.reduction](result[row], update)
        return result


class SortedScatter(Scatter, name="scatter_sorted_rows"):
    """A scatter whose updates are known to come in the order of their rows. Ours."""


class PrefixScanSum(Serial, name="prefix_scan_sum"):
    axis: int = 0
    exclusive: bool = False
    reverse: bool = False

    def shape(self, x: Shape) -> Shape:
        check_computable(x)
        return x.standard()

    def evaluate(self, x: Array) -> Array:
        direction = slice(None, None, -1 if self.reverse else 1)
        sums = np.cumsum(np.moveaxis(precise(x), self.axis, 0)[direction], 0)
        if self.exclusive:
            sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
        return np.moveaxis(sums[direction], 0, self.axis)


class ScanPieces(Serial, name="scan_pieces"):
    """Running sums along `axis`, each `piece` of which starts from the sum of the `totals` of the earlier pieces. Ours.

    With `reverse`, the sums run and the pieces are counted from the end.
    """

    axis: int = 0
    piece: int = 1
    reverse: bool = False

    def shape(self, x: Shape, totals: Shape) -> Shape:
        check_computable(x)
        _check_totals(x, self.axis, self.piece, totals, x.type.accumulator)
        return x.standard()

    def evaluate(self, x: Array, totals: Array) -> Array:
        direction = slice(None, None, -1 if self.reverse else 1)
        addends, totals = np.moveaxis(precise(x), self.axis, 0)[direction], np.moveaxis(precise(totals), self.axis, 0)
        pieces = enumerate(np.split(addends, range(self.piece, len(addends), self.piece)))
        sums = np.concatenate([totals[:number].sum(0) + np.cumsum(piece, 0) for number, piece in pieces])
        return np.moveaxis(sums[direction], 0, self.axis)


class Compact(Serial, name="compact"):
    """The positions of the first `count` nonzero elements of a vector, which must have so many. Ours.

    A second input may say how many there are in each `piece`, so that the pieces can be searched in parallel.
    """

    count: int = 0
    piece: int | None = None

    def shape(self, mask: Shape, totals: Shape | None = None) -> Shape:
        check_computable(mask)
        if mask.rank != 1 or proved(mask.elements > LONGEST):
            raise ShapeError(f"takes a vector of at most {LONGEST} elements, not {mask}")
        if (totals is None) != (self.piece is None):
            raise ShapeError("takes totals if it has the attribute piece, and only then")
        if totals:
            _check_totals(mask, 0, self.piece or 0, totals, ElementType.I32)
        return Shape(ElementType.I64, (self.count,))

    def evaluate(self, mask: Array, totals: Array | None = None) -> Array:
        if len(found := np.flatnonzero(precise(mask))) < self.count:
            raise Error(f"compact: wants {self.count} nonzero elements, but there are {len(found)}")
        return found[: self.count]


def _check_totals(x: Shape, axis: int, piece: int, totals: Shape, type: ElementType) -> None:
    if piece < 1:
        raise ShapeError(f"a piece must have 1 element or more, not {piece}")
    wanted = x.with_length(axis, (x.lens[axis] + piece - 1) // piece).standard(type)
    if totals.standard() != wanted:
        raise ShapeError(f"the totals of pieces of {piece} must be {wanted}, not {totals}")
