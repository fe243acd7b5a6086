"""MIGraphX's macros. Most are the ONNX operator of that meaning, under other names."""

from collections.abc import Callable
from typing import get_args

from onnx import TensorProto

from nibble.builders.basic import flattened, iota, maximum, minimum, split, unsqueeze
from nibble.frontends.migraphx.composites.layers import both_ends, chosen
from nibble.frontends.migraphx.operators import macro
from nibble.frontends.onnx.parser import Ints, Node, require
from nibble.frontends.onnx.parsers import activations, layout, normalization, products, quantization, rotary
from nibble.frontends.onnx.parsers.convolution import AutoPad, conv
from nibble.frontends.onnx.parsers.einsum import einsum as contracted
from nibble.frontends.onnx.parsers.integer import conv_integer
from nibble.frontends.onnx.parsers.lengths import require_lens
from nibble.frontends.onnx.types import ELEMENT_TYPES
from nibble.graph import OPERATORS, ElementType, Value, ops
from nibble.graph.value import broadcast

_BROADCASTING = "add sub mul div pow prelu sqdiff logical_and logical_or logical_xor bitwise_and"
_DATA_TYPES = {type: code for code, type in ELEMENT_TYPES.items()} | {ElementType.FP4X2: TensorProto.FLOAT4E2M1}


def _register_broadcasting(name: str) -> None:
    @macro(name)
    def binary(a: Value, b: Value, *, broadcasted_axis: int | None = None) -> Value:
        """The operand of lower rank starts at `broadcasted_axis`, or else ends where the other does."""
        if broadcasted_axis is not None:
            lens = max(a.lens, b.lens, key=len)
            a, b = (x if x.lens == lens else ops.Broadcast(broadcasted_axis, lens)(x) for x in (a, b))
        type = max(a.type, b.type, key=lambda type: (type.is_float, type.size))
        return OPERATORS[name]()(*broadcast(a.convert(type), b.convert(type)))


for _name in _BROADCASTING.split():
    _register_broadcasting(_name)

macro("dot")(products.matmul)
macro("gemm")(products.gemm)
macro("celu")(activations.celu)


@macro("clip")
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = maximum(x, low) if low else x
    return minimum(x, high) if high else x


@macro("einsum")
def einsum(first: Value, *rest: Value, equation: str = "") -> Value:
    return contracted(first, *rest, equation=equation)


def _register_convolution(name: str, parser: Callable[..., Value], most: int) -> None:
    @macro(name)
    def convolution(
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
        auto_pad = padding_mode.name if padding_mode else auto_pad
        auto_pad = chosen("auto_pad", auto_pad.upper(), get_args(AutoPad))
        pads = () if auto_pad.startswith("SAME") else both_ends(paddings, x.rank - 2)
        return parser(
            x, filters, *optional, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
        )


_register_convolution("convolution", conv, 1)
_register_convolution("convolution_integer", conv_integer, 2)


@macro("batchnorm")
def batch_norm(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *, node: Node, epsilon: float = 1e-5
) -> Value:
    return normalization.batch_normalization(x, scale, bias, mean, variance, node=node, epsilon=epsilon)[0]


@macro("mean_variance_normalization")
def mean_variance_normalization(x: Value, *, axes: Ints = (0, 2, 3)) -> Value:
    return normalization.mean_variance_normalization(x, axes=axes)


@macro("gelu_erf")
def gelu_erf(x: Value) -> Value:
    return activations.gelu(x)


@macro("gelu_tanh")
def gelu_tanh(x: Value, *, fast: bool = False) -> Value:
    """`fast` only rounds the constants, and is not needed."""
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
    code = _DATA_TYPES[output_type] if output_type else 0
    return quantization.quantize(x, scale, zero_point, axis=axis, block_size=block_size, output_dtype=code)


@macro("dequantizelinear")
def dequantize(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, block_size: int = 0) -> Value:
    return quantization.dequantize(x, scale, zero_point, axis=axis, block_size=block_size)


@macro("tile")
def tile(x: Value, *, repeats: Ints = ()) -> Value:
    return layout.tile(x, repeats)


@macro("rotary_embedding")
def rotary_embedding(
    x: Value, places: Value, cos_cache: Value, sin_cache: Value, *, interleaved: bool = False
) -> Value:
    """`places` holds the position of every token, or of each sequence's first."""
    require_lens("the input", x, ("batch", "heads", "sequence", "head size"))
    batch, _, length, _ = x.lens
    if places.shape.elements == batch * length:
        places = places.reshape((batch, length))
    else:
        places = unsqueeze(flattened(places), 1) + iota(length, places.type)
    return rotary.rotate(x, *rotary.look_up(cos_cache, sin_cache, places), interleaved)
