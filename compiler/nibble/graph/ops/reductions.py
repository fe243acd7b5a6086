"""Operators that combine the elements along some axes. Reduced axes stay, with length 1."""

from collections.abc import Callable
from enum import IntEnum
from typing import Self

import numpy as np

from nibble.graph.operator import Op
from nibble.graph.ops.elementwise import check_computable, precise
from nibble.graph.ops.movement import Pad
from nibble.graph.ops.views import Windows
from nibble.graph.shape import Shape, ShapeError, braces
from nibble_runtime.element_type import Array, ElementType
from nibble_runtime.sizes import assume, maximum, minimum


def _check_float(x: Shape) -> None:
    if not x.type.is_float:
        raise ShapeError(f"takes floats, not {x.type}")


def extremes(type: ElementType) -> tuple[float, float]:
    """The least and the greatest value of a type."""
    return (-np.inf, np.inf) if type.is_float and np.isinf(type.dtype.type(np.inf)) else type.limits


class Reduce(Op):
    axes: tuple[int, ...] = ()

    def normalized(self, *inputs: Shape) -> Self:
        return self.replace(axes=tuple(sorted(inputs[0].axes(self.axes))))

    def shape(self, x: Shape) -> Shape:
        check_computable(x)
        return Shape(x.type, [1 if axis in self.axes else n for axis, n in enumerate(x.lens)])

    def identity(self, type: ElementType) -> float:
        """The identity element: the result of reducing no elements at all."""
        return 0

    def reduce(self, function: Callable[..., Array], x: Array) -> Array:
        return function(precise(x), axis=self.axes, keepdims=True, initial=self.identity(ElementType.of(x)))


class ReduceSum(Reduce, name="reduce_sum"):
    def evaluate(self, x: Array) -> Array:
        return self.reduce(np.sum, x)


class ReduceProd(Reduce, name="reduce_prod"):
    def identity(self, type: ElementType) -> float:
        return 1

    def evaluate(self, x: Array) -> Array:
        return self.reduce(np.prod, x)


class ReduceMax(Reduce, name="reduce_max"):
    def identity(self, type: ElementType) -> float:
        return extremes(type)[0]

    def evaluate(self, x: Array) -> Array:
        return self.reduce(np.max, x)


class ReduceMin(Reduce, name="reduce_min"):
    def identity(self, type: ElementType) -> float:
        return extremes(type)[1]

    def evaluate(self, x: Array) -> Array:
        return self.reduce(np.min, x)


class ReduceMean(Reduce, name="reduce_mean"):
    def evaluate(self, x: Array) -> Array:
        return self.reduce(np.sum, x.astype(np.float64)) / np.prod([x.shape[axis] for axis in self.axes])


class ReduceAll(Reduce, name="reduce_all"):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(precise(x).all(self.axes, keepdims=True))


class ReduceAny(Reduce, name="reduce_any"):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(precise(x).any(self.axes, keepdims=True))


class ArgExtreme(Op):
    """The position of the extreme element along `axis`. NaN counts as the most extreme."""

    axis: int = 0
    select_last_index: bool = False

    def shape(self, x: Shape) -> Shape:
        check_computable(x)
        if not assume(x.lens[self.axis] > 0):
            raise ShapeError(f"axis {self.axis} of {braces(x.lens)} is empty")
        return x.with_length(self.axis, 1).standard(ElementType.I64)

    def find(self, function: Callable[..., Array], x: Array) -> Array:
        if self.select_last_index:
            return x.shape[self.axis] - 1 - function(np.flip(precise(x), self.axis), self.axis, keepdims=True)
        return function(precise(x), self.axis, keepdims=True)


class Argmax(ArgExtreme, name="argmax"):
    def evaluate(self, x: Array) -> Array:
        return self.find(np.argmax, x)


class Argmin(ArgExtreme, name="argmin"):
    def evaluate(self, x: Array) -> Array:
        return self.find(np.argmin, x)


class Softmax(Op, name="softmax"):
    """Exponentials along `axis`, scaled to sum to one."""

    axis: int = 1

    def shape(self, x: Shape) -> Shape:
        _check_float(x)
        return x.standard()

    def evaluate(self, x: Array) -> Array:
        return np.exp(LogSoftmax(self.axis).evaluate(x))


class LogSoftmax(Op, name="logsoftmax"):
    axis: int = 1

    shape = Softmax.shape

    def evaluate(self, x: Array) -> Array:
        shifted = precise(x) - precise(x).max(self.axis, keepdims=True, initial=-np.inf)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))


class PaddingMode(IntEnum):
    """Where an odd total of automatic padding puts its extra element."""

    explicit = 0
    same_lower = 1
    same_upper = 2


def window_padding(x: Shape, windows: Windows, padding: tuple[int, ...], mode: PaddingMode) -> tuple[int, ...]:
    """The padding of a window: the count before each spatial axis of `x`, then the count after each."""
    rank = x.rank - 2
    if rank < 1 or any(len(sizes) != rank for sizes in (windows.lengths, windows.stride, windows.dilations)):
        raise ShapeError(f"{braces(x.lens)} must be [N, C, spatial...], with a window, stride and dilation for each")
    if mode is PaddingMode.explicit:
        if len(padding) not in (rank, 2 * rank):
            raise ShapeError(f"padding {braces(padding)} must have {rank} or {2 * rank} entries")
        return padding * (2 * rank // len(padding))
    sizes = zip(x.lens[2:], windows.spans(), windows.stride, strict=True)
    totals = [maximum(span - (n - 1) % max(step, 1) - 1, 0) for n, span, step in sizes]
    small, large = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    return small + large if mode is PaddingMode.same_upper else large + small


def spatial_pad(padding: tuple[int, ...], value: float = 0) -> Pad:
    rank = len(padding) // 2
    return Pad(pads=(0, 0, *padding[:rank], 0, 0, *padding[rank:]), value=value)


class PoolingMode(IntEnum):
    average = 0
    max = 1
    lpnorm = 2


class Pooling(Op, name="pooling"):
    """Reduces sliding windows.

    With `ceil_mode` a last window may overhang, provided that it starts before the trailing padding.
    """

    mode: PoolingMode = PoolingMode.average
    padding: tuple[int, ...] = (0, 0)
    padding_mode: PaddingMode = PaddingMode.explicit
    stride: tuple[int, ...] = (1, 1)
    lengths: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    ceil_mode: bool = False
    count_include_pad: bool = False
    lp_order: int = 2
    dyn_global: bool = False

    @property
    def windows(self) -> Windows:
        return Windows(self.lengths, self.stride, self.dilations)

    @property
    def window_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.lengths), 0))

    def normalized(self, *inputs: Shape) -> Self:
        [x] = inputs
        if self.dyn_global:
            ones = (1,) * (x.rank - 2)
            whole = self.replace(lengths=x.lens[2:], stride=ones, dilations=ones, padding=(0,) * len(ones))
            return whole.replace(dyn_global=False).normalized(x)
        padding = window_padding(x, self.windows, self.padding, self.padding_mode)
        return self.replace(padding=padding, padding_mode=PaddingMode.explicit)

    def overhang(self, lens: tuple[int, ...]) -> tuple[int, ...]:
        """The padding, beyond `padding`, that `ceil_mode` needs."""
        rank = len(self.lengths)
        extra = [0] * 2 * rank
        for axis, (n, span, step) in enumerate(zip(lens[2:], self.windows.spans(), self.stride, strict=True)):
            before, after = self.padding[axis], self.padding[rank + axis]
            last_start = -((span - before - n - after) // max(step, 1)) * step
            if self.ceil_mode:
                starts_inside = minimum(maximum(before + n - last_start, 0), 1)
                extra[rank + axis] = starts_inside * (last_start + span - (before + n + after))
        return tuple(extra)

    def shape(self, x: Shape) -> Shape:
        check_computable(x)
        if self.mode is not PoolingMode.max:
            _check_float(x)
        if self.lp_order < 1:
            raise ShapeError(f"lp_order must be positive, not {self.lp_order}")
        padded = spatial_pad(self.overhang(x.lens)).shape(spatial_pad(self.padding).shape(x))
        return Shape(x.type, self.windows.shape(padded).lens[: x.rank])

    def evaluate(self, x: Array) -> Array:
        def windows(data: Array, padding: float, overhang: float) -> Array:
            padded = spatial_pad(self.padding, padding).evaluate(data)
            return self.windows.evaluate(spatial_pad(self.overhang(x.shape), overhang).evaluate(padded))

        if self.mode is PoolingMode.max:
            lowest = extremes(ElementType.of(x))[0]
            return windows(precise(x), lowest, lowest).max(self.window_axes)
        if self.mode is PoolingMode.lpnorm:
            return windows(np.abs(precise(x)) ** self.lp_order, 0, 0).sum(self.window_axes) ** (1 / self.lp_order)
        counts = windows(np.ones((1, 1, *x.shape[2:])), self.count_include_pad, 0).sum(self.window_axes)
        return windows(precise(x), 0, 0).sum(self.window_axes) / counts
