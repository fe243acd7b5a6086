"""Operators that only rearrange: each element of the result is one element of the input."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nibble.graph.index import Index, Point, ravel, unravel
from nibble.graph.operator import Op
from nibble.graph.shape import LengthsDiffer, Shape, ShapeError, braces, paired, row_major
from nibble_runtime.element_type import Array, ElementType
from nibble_runtime.sizes import assume, is_fixed, proved


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(permutation.index(axis) for axis in range(len(permutation)))


def _check_permutation(permutation: Sequence[int], x: Shape) -> None:
    if sorted(permutation) != list(range(x.rank)):
        raise ShapeError(f"{braces(permutation)} is not a permutation of the {x.rank} axes of {braces(x.lens)}")


def _are_equal(a: int, b: int) -> bool:
    return assume(a <= b) and assume(a >= b)


class View(Op):
    """An operator that only rearranges. It costs nothing in a kernel, where it becomes arithmetic on the index."""

    def source(self, point: Point, x: Shape) -> Point:
        """Where in the input `x` the result's element at `point` is."""
        raise NotImplementedError


class Bijection(View):
    """A view that shows every element of its input exactly once."""

    def destination(self, point: Point, x: Shape) -> Point:
        """The inverse of `source`."""
        raise NotImplementedError


class Transpose(Bijection, name="transpose"):
    permutation: tuple[int, ...] = ()

    def shape(self, x: Shape) -> Shape:
        _check_permutation(self.permutation, x)
        return Shape(x.type, [x.lens[i] for i in self.permutation], [x.strides[i] for i in self.permutation])

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.permutation)

    def source(self, point: Point, x: Shape) -> Point:
        return tuple(point[axis] for axis in inverse(self.permutation))

    def destination(self, point: Point, x: Shape) -> Point:
        return tuple(point[axis] for axis in self.permutation)


class Reshaping(Bijection):
    """The same elements in the same row-major order, under the lengths that `lens` gives."""

    def lens(self, x: Shape) -> tuple[int, ...]:
        return x.lens

    def shape(self, x: Shape) -> Shape:
        return Shape(x.type, self.lens(x))

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.lens(Shape(ElementType.U8, x.shape)))

    def source(self, point: Point, x: Shape) -> Point:
        lens = self.lens(x)
        return point if lens == x.lens else unravel(ravel(point, lens), x.lens)

    def destination(self, point: Point, x: Shape) -> Point:
        lens = self.lens(x)
        return point if lens == x.lens else unravel(ravel(point, x.lens), lens)


class Identity(Reshaping, name="identity"): ...


class Contiguous(Reshaping, name="contiguous"): ...


class Layout(Reshaping, name="layout"):
    """The same tensor, stored densely with its axes in the order `permutation`, outermost first."""

    permutation: tuple[int, ...] = ()

    def shape(self, x: Shape) -> Shape:
        _check_permutation(self.permutation, x)
        strides = row_major([x.lens[axis] for axis in self.permutation])
        return Shape(x.type, x.lens, [strides[place] for place in inverse(self.permutation)])


class Restride(Reshaping, name="restride"):
    """The same tensor, stored with `strides`. Whatever lies in the gaps between its elements is left alone.

    Ours, not MIGraphX's. It gives an MLIR function's result the layout that its type states.
    """

    strides: tuple[int, ...] = ()

    def shape(self, x: Shape) -> Shape:
        stored, span = Shape(x.type, x.lens, self.strides), 1
        for stride, length in sorted(zip(self.strides, x.lens, strict=True)) if stored.is_fixed else ():
            if x.elements and length > 1 and stride < span:
                raise ShapeError(f"cannot store {braces(x.lens)} with strides {braces(self.strides)}, which interleave")
            span += (length - 1) * stride
        return stored


class Reshape(Reshaping, name="reshape"):
    """Gives the elements new lengths. In `dims`, 0 copies the input's length and -1 takes what is left."""

    dims: tuple[int, ...] = ()

    def normalized(self, *inputs: Shape) -> Self:
        return self.replace(dims=self.lens(*inputs)) if inputs[0].elements else self

    def lens(self, x: Shape) -> tuple[int, ...]:
        lens = [x.lens[axis] if n == 0 and axis < x.rank else n for axis, n in enumerate(self.dims)]
        known = prod(n for n in lens if n != -1)
        if lens.count(-1) == 1 and known:
            lens[lens.index(-1)] = x.elements // known
        if not _are_equal(prod(lens), x.elements) or not all(assume(n >= 0) for n in lens):
            raise ShapeError(f"the {x.elements} elements of {braces(x.lens)} do not fill {braces(self.dims)}")
        return tuple(lens)


class ReshapeLazy(Reshape, name="reshape_lazy"): ...


class Flatten(Reshaping, name="flatten"):
    axis: int = 1

    def normalized(self, *inputs: Shape) -> Self:
        return self if self.axis == inputs[0].rank else super().normalized(*inputs)

    def lens(self, x: Shape) -> tuple[int, ...]:
        return prod(x.lens[: self.axis]), prod(x.lens[self.axis :])


class Squeeze(Reshaping, name="squeeze"):
    """Drops `axes`, which have length 1; with none given, every such axis."""

    axes: tuple[int, ...] = ()

    def lens(self, x: Shape) -> tuple[int, ...]:
        if any(x.lens[axis] != 1 for axis in self.axes):
            pairs = [(x.lens[axis], 1) for axis in self.axes]
            raise LengthsDiffer(f"axes {braces(self.axes)} of {braces(x.lens)} must have length 1", pairs)
        return tuple(n for axis, n in enumerate(x.lens) if (axis not in self.axes if self.axes else n != 1))


class Unsqueeze(Reshaping, name="unsqueeze"):
    """Inserts axes, numbered as in the result. Each has length 1, or takes `steps[i]` out of the axis after it."""

    axes: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()

    def normalized(self, *inputs: Shape) -> Self:
        return self.replace(axes=Shape(inputs[0].type, [1] * (inputs[0].rank + len(self.axes))).axes(self.axes))

    def lens(self, x: Shape) -> tuple[int, ...]:
        steps = dict(zip(self.axes, self.steps, strict=False))
        lens = list(x.lens)
        for axis in sorted(self.axes):
            step = steps.get(axis, 1)
            if step != 1:
                if step < 1 or axis == len(lens) or lens[axis] % step:
                    raise ShapeError(f"step {step} does not divide the axis after {axis} in {braces(x.lens)}")
                lens[axis] //= step
            lens.insert(axis, step)
        return tuple(lens)


class Broadcasting(View):
    """A broadcast. The input's axes land side by side; the other axes, and those of length 1, repeat."""

    def placement(self, rank: int) -> tuple[int, tuple[int, ...]]:
        """Where the first axis of an input of this rank lands, and the result's lengths."""
        raise NotImplementedError

    def normalized(self, *inputs: Shape) -> Self:
        return self

    def shape(self, x: Shape) -> Shape:
        first, lens = self.placement(x.rank)
        fits = 0 <= first <= len(lens) - x.rank and all(n in (1, lens[first + i]) for i, n in enumerate(x.lens))
        if not fits:
            pairs = [pair for pair in paired(x.lens, lens[first : first + x.rank]) if pair[0] != 1]
            raise LengthsDiffer(f"{braces(x.lens)} does not broadcast to {braces(lens)}", pairs, broadcasts=True)
        strides = [0] * len(lens)
        for axis, (length, stride) in enumerate(zip(x.lens, x.strides, strict=True), first):
            strides[axis] = stride if length == lens[axis] else 0
        return Shape(x.type, lens, strides)

    def evaluate(self, x: Array) -> Array:
        first, lens = self.placement(x.ndim)
        return np.broadcast_to(x.reshape(x.shape + (1,) * (len(lens) - first - x.ndim)), lens)

    def source(self, point: Point, x: Shape) -> Point:
        first, _ = self.placement(x.rank)
        return tuple(Index() if n == 1 else point[axis] for axis, n in enumerate(x.lens, first))


class Broadcast(Broadcasting, name="broadcast"):
    axis: int = 0
    out_lens: tuple[int, ...] = ()
    out_dyn_dims: tuple[int, ...] = ()

    def placement(self, rank: int) -> tuple[int, tuple[int, ...]]:
        return self.axis, self.out_lens


class Multibroadcast(Broadcasting, name="multibroadcast"):
    out_lens: tuple[int, ...] = ()
    out_dyn_dims: tuple[int, ...] = ()

    def placement(self, rank: int) -> tuple[int, tuple[int, ...]]:
        return len(self.out_lens) - rank, self.out_lens


class Run(NamedTuple):
    """`length` positions on an axis, `step` apart."""

    start: int
    length: int
    step: int


def _run(picked: slice, length: int) -> Run:
    """What a Python slice picks. With anything symbolic, a start or an end must lie on the axis, and is not clipped."""
    if is_fixed(length, picked.start, picked.stop):
        fixed = range(length)[picked]
        return Run(fixed.start, len(fixed), fixed.step)
    if picked.step:
        return Run(length - 1, length, -1) if picked.step < 0 else Run(0, -(-length // picked.step), picked.step)
    start, end = (n + length if proved(n < 0) else n for n in (picked.start, picked.stop))
    if not (assume(start >= 0) and assume(start <= end) and assume(end <= length)):
        raise ShapeError(f"needs 0 <= start <= end <= {length}, not start {start} and end {end}")
    return Run(start, end - start, 1)


class Strided(View):
    """On some axes, the elements that a Python slice picks."""

    def slices(self) -> dict[int, slice]:
        raise NotImplementedError

    def picked(self, lens: Sequence[int]) -> list[Run]:
        slices = self.slices()
        return [_run(slices[axis], n) if axis in slices else Run(0, n, 1) for axis, n in enumerate(lens)]

    def shape(self, x: Shape) -> Shape:
        picked = self.picked(x.lens)
        strides = [stride * abs(run.step) for stride, run in zip(x.strides, picked, strict=True)]
        return Shape(x.type, [run.length for run in picked], strides)

    def evaluate(self, x: Array) -> Array:
        return x[tuple(self.slices().get(axis, slice(None)) for axis in range(x.ndim))]

    def source(self, point: Point, x: Shape) -> Point:
        return tuple(index * r.step + r.start for index, r in zip(point, self.picked(x.lens), strict=True))


class Slice(Strided, name="slice"):
    axes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()

    def normalized(self, *inputs: Shape) -> Self:
        if not len(self.axes) == len(self.starts) == len(self.ends):
            raise ShapeError(f"axes {braces(self.axes)} need one start and one end each")
        op = super().normalized(*inputs)
        picked = [op.picked(inputs[0].lens)[axis] for axis in op.axes]
        return op.replace(starts=tuple(r.start for r in picked), ends=tuple(r.start + r.length for r in picked))

    def slices(self) -> dict[int, slice]:
        return dict(zip(self.axes, map(slice, self.starts, self.ends), strict=True))


class Step(Strided, name="step"):
    axes: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()

    def slices(self) -> dict[int, slice]:
        if len(self.axes) != len(self.steps) or any(step < 1 for step in self.steps):
            raise ShapeError(f"axes {braces(self.axes)} need one positive step each, not {braces(self.steps)}")
        return {axis: slice(None, None, step) for axis, step in zip(self.axes, self.steps, strict=True)}


class Reverse(Strided, name="reverse"):
    axes: tuple[int, ...] = ()

    def slices(self) -> dict[int, slice]:
        return dict.fromkeys(self.axes, slice(None, None, -1))


class Windows(View, name="windows"):
    """Sliding windows over the last axes: `[N, C, H, W]` becomes `[N, C, rows, columns, *lengths]`.

    Ours, not MIGraphX's. Pooling is a reduction of this view, and convolution a product with it.
    """

    lengths: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()

    def spans(self) -> list[int]:
        return [(n - 1) * dilation + 1 for n, dilation in zip(self.lengths, self.dilations, strict=True)]

    def shape(self, x: Shape) -> Shape:
        first = x.rank - len(self.lengths)
        sizes = (self.lengths, self.stride, self.dilations)
        if first < 0 or any(len(size) != len(self.lengths) or not all(assume(n >= 1) for n in size) for size in sizes):
            given = ", ".join(map(braces, sizes))
            raise ShapeError(f"window, stride and dilation ({given}) must be positive, one for each spatial axis")
        if not all(assume(span <= n) for span, n in zip(self.spans(), x.lens[first:], strict=True)):
            raise ShapeError(f"a window spanning {braces(self.spans())} does not fit in {braces(x.lens[first:])}")
        counts = [
            (n - span) // step + 1 for n, span, step in zip(x.lens[first:], self.spans(), self.stride, strict=True)
        ]
        strides = [
            s * k for steps in (self.stride, self.dilations) for s, k in zip(x.strides[first:], steps, strict=True)
        ]
        return Shape(x.type, [*x.lens[:first], *counts, *self.lengths], [*x.strides[:first], *strides])

    def evaluate(self, x: Array) -> Array:
        bits = x.view(f"u{x.itemsize}")  # NumPy's stride tricks do not know every narrow float.
        windows = sliding_window_view(bits, self.spans(), tuple(range(-len(self.lengths), 0))).view(x.dtype)
        steps = (1,) * (x.ndim - len(self.lengths)) + self.stride + self.dilations
        return windows[tuple(slice(None, None, step) for step in steps)]

    def source(self, point: Point, x: Shape) -> Point:
        first = x.rank - len(self.lengths)
        places = zip(point[first : x.rank], self.stride, point[x.rank :], self.dilations, strict=True)
        return (*point[:first], *(window * step + inside * dilation for window, step, inside, dilation in places))
