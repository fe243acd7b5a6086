"""Matrix products and convolutions. They accumulate in f32 or wider, and 8-bit integers in i32."""

from math import prod
from typing import Self

import numpy as np

from nibble.graph.operator import Op
from nibble.graph.ops.elementwise import check_computable, check_same_lens, check_same_type, precise
from nibble.graph.ops.reductions import PaddingMode, spatial_pad, window_padding
from nibble.graph.ops.views import Windows
from nibble.graph.shape import LengthsDiffer, Shape, ShapeError, braces, paired
from nibble_runtime.element_type import Array, ElementType


def _multiply(a: Array, b: Array) -> Array:
    if a.dtype.kind in "iu" and a.itemsize == 1:
        return np.matmul(a.astype(np.float64), b.astype(np.float64)).astype(np.int64)  # Exact, and far quicker.
    return np.matmul(precise(a), precise(b))


def _plain_result(a: Shape, b: Shape) -> ElementType:
    check_same_type(a, b)
    check_computable(a)
    if a.type is ElementType.BOOL:
        raise ShapeError(f"takes numbers, not {a.type}")
    return a.type


def _quantized_result(a: Shape, b: Shape) -> ElementType:
    for x in (a, b):
        check_computable(x)
        if x.type is not ElementType.F32 and (x.type.size != 1 or x.type in (ElementType.BOOL, ElementType.E8M0)):
            raise ShapeError(f"takes 8-bit integers, fp8 or float_type, not {x.type}")
    if a.type.is_float != b.type.is_float:
        raise ShapeError(f"cannot multiply {a.type} by {b.type}")
    return ElementType.F32 if a.type.is_float else ElementType.I32


def product_lens(a: Shape, b: Shape) -> tuple[int, ...]:
    if min(a.rank, b.rank) < 2 or a.lens[:-2] != b.lens[:-2] or a.lens[-1] != b.lens[-2]:
        rule = f"{braces(a.lens)} and {braces(b.lens)} must be [batch..., M, K] and [batch..., K, N]"
        raise LengthsDiffer(rule, paired(a.lens[:-2] + a.lens[-1:], b.lens[:-1]))
    return *a.lens[:-1], b.lens[-1]


class Product(Op):
    """An operator that becomes a contraction kernel."""


class Dot(Product, name="dot"):
    def shape(self, a: Shape, b: Shape) -> Shape:
        return Shape(_plain_result(a, b), product_lens(a, b))

    def evaluate(self, a: Array, b: Array) -> Array:
        return _multiply(a, b)


class QuantDot(Product, name="quant_dot"):
    """A product of narrow operands with a wide result. Scales, if given, come one for each element."""

    def shape(self, a: Shape, b: Shape, scale_a: Shape | None = None, scale_b: Shape | None = None) -> Shape:
        result = _quantized_result(a, b)
        if scale_a is None:
            return Shape(result, product_lens(a, b))
        if scale_b is None:
            raise ShapeError("takes both scales or neither")
        for data, scale in ((a, scale_a), (b, scale_b)):
            check_same_lens(data, scale)
            if not scale.type.is_float:
                raise ShapeError(f"a scale must be a float, not {scale.type}")
        return Shape(ElementType.F32, product_lens(a, b))

    def evaluate(self, a: Array, b: Array, *scales: Array) -> Array:
        return (
            _multiply(precise(a) * precise(scales[0]), precise(b) * precise(scales[1])) if scales else _multiply(a, b)
        )


class Convolution(Product, name="convolution"):
    """Convolves `[N, C, spatial...]` with filters `[K, C / group, window...]` to give `[N, K, spatial...]`."""

    padding: tuple[int, ...] = (0, 0)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    group: int = 1
    padding_mode: PaddingMode = PaddingMode.explicit

    def windows(self, filter_lens: tuple[int, ...]) -> Windows:
        return Windows(filter_lens[2:], self.stride, self.dilation)

    def normalized(self, *inputs: Shape) -> Self:
        x, filters = inputs
        padding = window_padding(x, self.windows(filters.lens), self.padding, self.padding_mode)
        return self.replace(padding=padding, padding_mode=PaddingMode.explicit)

    def lens(self, x: Shape, filters: Shape) -> tuple[int, ...]:
        if self.group < 1 or x.lens[1] != filters.lens[1] * self.group or filters.lens[0] % self.group:
            rule = f"filters {braces(filters.lens)} in {self.group} groups do not fit {braces(x.lens)}"
            raise LengthsDiffer(rule, [(x.lens[1], filters.lens[1] * self.group)])
        windows = self.windows(filters.lens).shape(spatial_pad(self.padding).shape(x))
        return x.lens[0], filters.lens[0], *windows.lens[2 : x.rank]

    def shape(self, x: Shape, filters: Shape) -> Shape:
        return Shape(_plain_result(x, filters), self.lens(x, filters))

    def evaluate(self, x: Array, filters: Array) -> Array:
        windows = self.windows(filters.shape).evaluate(spatial_pad(self.padding).evaluate(x))
        places, depth = windows.shape[2 : x.ndim], prod(filters.shape[1:])
        patches = windows.transpose(0, 1, *range(x.ndim, windows.ndim), *range(2, x.ndim))
        patches = patches.reshape(len(x), self.group, depth, prod(places))
        result = _multiply(filters.reshape(self.group, len(filters) // self.group, depth), patches)
        return result.reshape(len(x), len(filters), *places)


class QuantConvolution(Convolution, name="quant_convolution"):
    def shape(self, x: Shape, filters: Shape) -> Shape:
        return Shape(_quantized_result(x, filters), self.lens(x, filters))
