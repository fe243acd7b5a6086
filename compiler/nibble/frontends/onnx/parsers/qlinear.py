"""ONNX Runtime's QLinear operators other than products. Each dequantises, computes in f32 and quantises again."""

from collections.abc import Callable
from operator import add, mul

from nibble.builders.arguments import Ints, require
from nibble.builders.basic import concat, move_axis, squeeze, where
from nibble.builders.convolution import AutoPad
from nibble.builders.integer import per_tensor
from nibble.builders.reductions import reduce_mean
from nibble.frontends.onnx.parsers.activations import over_trailing_axes, softmax
from nibble.frontends.onnx.parsers.fused_layers import parses_contrib
from nibble.frontends.onnx.parsers.pooling import global_average_pool, pooling
from nibble.frontends.onnx.parsers.quantization import dequantize, quantize
from nibble.frontends.onnx.types import data_type
from nibble.graph import Value, ops


def _real(x: Value, scale: Value, zero_point: Value | None) -> Value:
    return dequantize(x, per_tensor(scale), zero_point)


def _like(codes: Value, y: Value, scale: Value, zero_point: Value | None) -> Value:
    """`y`, quantised to the type of `codes`."""
    return quantize(y, per_tensor(scale), zero_point, output_dtype=data_type(codes))


def qlinear_binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def parse(
        a: Value,
        a_scale: Value,
        a_zero_point: Value | None,
        b: Value,
        b_scale: Value,
        b_zero_point: Value | None,
        y_scale: Value,
        y_zero_point: Value | None = None,
    ) -> Value:
        y = function(_real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point))
        return _like(a, y, y_scale, y_zero_point)

    return parse


parses_contrib("QLinearAdd")(qlinear_binary(add))
parses_contrib("QLinearMul")(qlinear_binary(mul))


@parses_contrib("QLinearSigmoid")
def qlinear_sigmoid(
    x: Value, x_scale: Value, x_zero_point: Value | None, y_scale: Value, y_zero_point: Value | None = None
) -> Value:
    return _like(x, ops.Sigmoid()(_real(x, x_scale, x_zero_point)), y_scale, y_zero_point)


@parses_contrib("QLinearLeakyRelu")
def qlinear_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _like(x, ops.LeakyRelu(alpha)(_real(x, x_scale, x_zero_point)), y_scale, y_zero_point)


@parses_contrib("QLinearSoftmax")
def qlinear_softmax(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    function: Callable[..., Value] = softmax if opset >= 13 else over_trailing_axes(softmax)
    return _like(x, function(_real(x, x_scale, x_zero_point), axis=axis), y_scale, y_zero_point)


@parses_contrib("QLinearWhere")
def qlinear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    y = where(condition, _real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point))
    return _like(a, y, y_scale, y_zero_point)


@parses_contrib("QLinearConcat")
def qlinear_concat(y_scale: Value, y_zero_point: Value, *parts: Value, axis: int) -> Value:
    require(parts and len(parts) % 3 == 0, f"{len(parts)} inputs are not tensors, each with a scale and a zero point")
    y = concat([_real(*parts[i : i + 3]) for i in range(0, len(parts), 3)], axis)
    return _like(parts[0], y, y_scale, y_zero_point)


@parses_contrib("QLinearReduceMean")
def qlinear_reduce_mean(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axes: Ints = (),
    keepdims: bool = True,
) -> Value:
    axes = x.shape.axes(axes or range(x.rank))
    y = reduce_mean(_real(x, x_scale, x_zero_point), axes)
    return _like(x, y if keepdims else squeeze(y, *axes), y_scale, y_zero_point)


@parses_contrib("QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    channels_last: bool = False,
) -> Value:
    axis = -1 if channels_last else 1
    y = global_average_pool(move_axis(_real(x, x_scale, x_zero_point), axis, 1))
    return _like(x, move_axis(y, 1, axis), y_scale, y_zero_point)


@parses_contrib("QLinearAveragePool")
def qlinear_average_pool(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axis = -1 if channels_last else 1
    op = pooling(ops.PoolingMode.average, kernel_shape, auto_pad, pads, strides, (), ceil_mode)
    y = op.replace(count_include_pad=bool(count_include_pad))(move_axis(_real(x, x_scale, x_zero_point), axis, 1))
    return _like(x, move_axis(y, 1, axis), y_scale, y_zero_point)
