"""MIGraphX's macros. Most are a builder under other names."""

from collections.abc import Callable
from functools import partial
from typing import get_args

from nibble.builders import activations, layout, normalization, products, quantization
from nibble.builders.arguments import Ints, require, require_lens
from nibble.builders.attention import apply_rotary, cos_sin_at
from nibble.builders.basic import flattened, iota, maximum, minimum, split, unsqueeze
from nibble.builders.convolution import AutoPad, ConvWindow, conv
from nibble.builders.integer import conv_integer
from nibble.builders.products import einsum
from nibble.frontends.migraphx.composites.layers import both_ends, one_of
from nibble.frontends.migraphx.operators import macro
from nibble.graph import OPERATORS, ElementType, Value, ops
from nibble.graph.value import broadcast

_BROADCASTING = "add sub mul div pow prelu sqdiff logical_and logical_or logical_xor bitwise_and"


def _broadcasting(name: str, a: Value, b: Value, *, broadcasted_axis: int | None = None) -> Value:
    """Broadcasts and applies. The operand of lower rank starts at `broadcasted_axis`, or ends with the other."""
    if broadcasted_axis is not None:
        lens = max(a.lens, b.lens, key=len)
        a, b = (x if x.lens == lens else ops.Broadcast(broadcasted_axis, lens)(x) for x in (a, b))
    type = max(a.type, b.type, key=lambda type: (type.is_float, type.size))
    return OPERATORS[name]()(*broadcast(a.convert(type), b.convert(type)))


for _name in _BROADCASTING.split():
    macro(_name)(partial(_broadcasting, _name))

macro("dot")(products.matmul)
macro("celu")(activations.celu)
macro("batchnorm")(normalization.batch_norm)


@macro("gemm")
def gemm(a: Value, b: Value, c: Value | None = None, *, given: products.GemmAttributes) -> Value:
    products.require_matrices(a, b)
    return products.gemm(a, b, c, given)


@macro("clip")
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = maximum(x, low) if low else x
    return minimum(x, high) if high else x


@macro("einsum")
def einsum_macro(first: Value, *rest: Value, equation: str = "") -> Value:
    return einsum(first, *rest, equation=equation)


def _convolution(
    build: Callable[..., Value],
    most: int,
    x: Value,
    filters: Value,
    *optional: Value,
    auto_pad: str = "NOTSET",
    paddings: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    group: int = 1,
    padding_mode: ops.PaddingMode = ops.PaddingMode.explicit,
) -> Value:
    require(len(optional) <= most, f"takes at most {2 + most} inputs, not {2 + len(optional)}")
    spelling = padding_mode.name if padding_mode else auto_pad
    mode = one_of("auto_pad", spelling.upper(), get_args(AutoPad))
    pads = () if mode.startswith("SAME") else both_ends(paddings, x.rank - 2)
    window = ConvWindow(auto_pad=mode, dilations=dilations, group=group, pads=pads, strides=strides)
    return build(x, filters, *optional, window=window)


macro("convolution")(partial(_convolution, conv, 1))
macro("convolution_integer")(partial(_convolution, conv_integer, 2))


@macro("mean_variance_normalization")
def mean_variance_normalization(x: Value, *, axes: Ints = (0, 2, 3)) -> Value:
    return normalization.mean_variance_normalization(x, axes=axes)


@macro("gelu_erf")
def gelu_erf(x: Value) -> Value:
    return activations.gelu(x)


@macro("gelu_tanh")
def gelu_tanh(x: Value, *, fast: bool = False) -> Value:
    """GELU by its tanh approximation. `fast` only rounds the constants, and is not needed."""
    return activations.gelu(x, approximate="tanh")


@macro("gelu_quick")
def gelu_quick(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.swish(x, alpha=alpha)


@macro("gelu_split")
def gelu_split(x: Value) -> Value:
    require(x.lens[-1] % 2 == 0, f"the last axis of {list(x.lens)} must have an even length")
    left, right = split(x, -1, (x.lens[-1] // 2,) * 2)
    return left * activations.gelu(right)


@macro("quantizelinear")
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_type: ElementType | None = None,
) -> Value:
    fits = not zero_point or output_type in (None, zero_point.type)
    require(fits, f"output_type {output_type} is not the zero point's type")
    type = zero_point.type if zero_point else output_type or ElementType.U8
    return quantization.quantize(x, scale, zero_point, axis=axis, block_size=block_size, type=type)


@macro("dequantizelinear")
def dequantize(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, block_size: int = 0) -> Value:
    return quantization.dequantize(x, scale, zero_point, axis=axis, block_size=block_size)


@macro("tile")
def tile(x: Value, *, repeats: Ints = ()) -> Value:
    return layout.tile(x, repeats)


@macro("rotary_embedding")
def rotary_embedding(
    x: Value, position_ids: Value, cos_cache: Value, sin_cache: Value, *, interleaved: bool = False
) -> Value:
    """Applies RoPE. `position_ids` holds the position of every token, or of each sequence's first."""
    require_lens("the input", x, ("batch", "heads", "sequence", "head size"))
    batch, _, length, _ = x.lens
    if position_ids.shape.elements == batch * length:
        position_ids = position_ids.reshape((batch, length))
    else:
        position_ids = unsqueeze(flattened(position_ids), 1) + iota(length, position_ids.type)
    return apply_rotary(x, *cos_sin_at(cos_cache, sin_cache, position_ids), interleaved=interleaved)
