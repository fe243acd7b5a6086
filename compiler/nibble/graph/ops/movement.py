"""Operators that move elements without computing, but need more than index arithmetic to do it."""

from enum import IntEnum

import numpy as np

from nibble.graph.operator import Op
from nibble.graph.ops.elementwise import check_same_type
from nibble.graph.shape import LengthsDiffer, Shape, ShapeError, braces, paired
from nibble_runtime.element_type import Array
from nibble_runtime.errors import Error
from nibble_runtime.sizes import assume


class PadMode(IntEnum):
    constant = 0
    reflect = 1
    edge = 2


class Pad(Op, name="pad"):
    """Pads each axis. `pads` holds the count before each axis, then the count after each."""

    mode: PadMode = PadMode.constant
    pads: tuple[int, ...] = ()
    value: float = 0.0

    def widths(self) -> list[tuple[int, int]]:
        rank = len(self.pads) // 2
        return list(zip(self.pads[:rank], self.pads[rank:], strict=True))

    def fill(self, dtype: np.dtype) -> Array:
        """The padding's `value` as an element of `dtype`. An infinite value pads integers with their extreme."""
        if dtype.kind in "iu":
            return np.array(min(max(self.value, np.iinfo(dtype).min), np.iinfo(dtype).max), dtype)
        return np.array(self.value).astype(dtype)

    def shape(self, x: Shape) -> Shape:
        if len(self.pads) != 2 * x.rank or not all(assume(count >= 0) for count in self.pads):
            raise ShapeError(f"pads {braces(self.pads)} must be two counts for each axis of {braces(x.lens)}")
        if self.mode is not PadMode.constant and not x.elements:
            raise ShapeError(f"the empty {braces(x.lens)} has no elements to {self.mode.name}-pad with")
        return Shape(x.type, [before + n + after for n, (before, after) in zip(x.lens, self.widths(), strict=True)])

    def evaluate(self, x: Array) -> Array:
        if not any(self.pads):
            return x
        if self.mode is PadMode.constant:
            return np.pad(x, self.widths(), constant_values=self.fill(x.dtype))
        return np.pad(x, self.widths(), "edge" if self.mode is PadMode.edge else "reflect")


class Concat(Op, name="concat"):
    axis: int = 0

    def shape(self, first: Shape, *rest: Shape) -> Shape:
        check_same_type(first, *rest)
        for other in rest:
            if other.rank != first.rank or other.with_length(self.axis, 1) != first.with_length(self.axis, 1):
                rule = f"{braces(first.lens)} and {braces(other.lens)} may differ only on axis {self.axis}"
                raise LengthsDiffer(rule, paired(*(x.with_length(self.axis, 1).lens for x in (first, other))))
        return first.with_length(self.axis, sum(x.lens[self.axis] for x in (first, *rest)))

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


class Gather(Op, name="gather"):
    """Picks slices along `axis` by index.

    A negative index counts from the end. One out of range is an error on `ref`, and is clamped in a kernel.
    """

    axis: int = 0

    def shape(self, data: Shape, indices: Shape) -> Shape:
        if not indices.type.is_integer:
            raise ShapeError(f"indices must be integers, not {indices.type}")
        if indices.elements and not data.lens[self.axis]:
            raise ShapeError(f"axis {self.axis} of {braces(data.lens)} is empty")
        return Shape(data.type, (*data.lens[: self.axis], *indices.lens, *data.lens[self.axis + 1 :]))

    def evaluate(self, data: Array, indices: Array) -> Array:
        length = data.shape[self.axis]
        if (outside := indices[(indices < -length) | (indices >= length)]).size:
            raise Error(f"gather: index {outside[0]} is outside an axis of length {length}")
        return np.take(data, indices.astype(np.intp), self.axis)
