"""ONNX Runtime's QLinear operators other than products. Each dequantises, computes in f32 and quantises again."""

from collections.abc import Callable
from functools import partial
from inspect import Signature, signature
from operator import add, mul
from typing import Any

from nibble.builders.activations import leaky_relu
from nibble.builders.arguments import Ints, require
from nibble.builders.basic import concat, move_axis, where
from nibble.builders.convolution import AutoPad
from nibble.builders.integer import per_tensor
from nibble.builders.reductions import reduce_mean
from nibble.frontends.onnx.parser import parses_contrib
from nibble.frontends.onnx.parsers.activations import over_trailing_axes, softmax
from nibble.frontends.onnx.parsers.arithmetic import unary
from nibble.frontends.onnx.parsers.pooling import PoolWindow, average_pool, global_average_pool
from nibble.frontends.onnx.parsers.quantization import quantize, real
from nibble.frontends.onnx.parsers.reductions import reduce_axes
from nibble.frontends.onnx.types import data_type
from nibble.graph import Value, ops


def _like(codes: Value, y: Value, scale: Value, zero_point: Value | None) -> Value:
    """`y`, quantised to the type of `codes`."""
    return quantize(y, per_tensor(scale), zero_point, output_dtype=data_type(codes))


def qlinear_binary(
    function: Callable[[Value, Value], Value],
    a: Value,
    a_scale: Value,
    a_zero_point: Value | None,
    b: Value,
    b_scale: Value,
    b_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
) -> Value:
    y = function(real(a, a_scale, a_zero_point), real(b, b_scale, b_zero_point))
    return _like(a, y, y_scale, y_zero_point)


def qlinear_unary(function: Callable[..., Value]) -> Callable[..., Value]:
    """The parser of `function` for a quantised tensor. It has the attributes of `function`."""

    def parse(
        x: Value,
        x_scale: Value,
        x_zero_point: Value | None,
        y_scale: Value,
        y_zero_point: Value | None = None,
        **given: Any,
    ) -> Value:
        return _like(x, function(real(x, x_scale, x_zero_point), **given), y_scale, y_zero_point)

    *inputs, _ = signature(parse).parameters.values()
    _, *attributes = signature(function).parameters.values()
    parse.__signature__ = Signature([*inputs, *attributes])  # type: ignore[attr-defined]
    return parse


parses_contrib("QLinearAdd")(partial(qlinear_binary, add))
parses_contrib("QLinearMul")(partial(qlinear_binary, mul))
parses_contrib("QLinearSigmoid")(qlinear_unary(partial(unary, ops.Sigmoid())))
parses_contrib("QLinearLeakyRelu")(qlinear_unary(leaky_relu))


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
    function: Callable[..., Value] = softmax if opset >= 13 else partial(over_trailing_axes, softmax)
    return _like(x, function(real(x, x_scale, x_zero_point), axis=axis), y_scale, y_zero_point)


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
    y = where(condition, real(a, a_scale, a_zero_point), real(b, b_scale, b_zero_point))
    return _like(a, y, y_scale, y_zero_point)


@parses_contrib("QLinearConcat")
def qlinear_concat(y_scale: Value, y_zero_point: Value, *parts: Value, axis: int) -> Value:
    require(parts and len(parts) % 3 == 0, f"{len(parts)} inputs are not tensors, each with a scale and a zero point")
    y = concat([real(*parts[i : i + 3]) for i in range(0, len(parts), 3)], axis)
    return _like(parts[0], y, y_scale, y_zero_point)


@parses_contrib("QLinearReduceMean")
@qlinear_unary
def qlinear_reduce_mean(x: Value, *, axes: Ints = (), keepdims: bool = True) -> Value:
    return reduce_axes(reduce_mean, x, axes, keepdims=keepdims)


@parses_contrib("QLinearGlobalAveragePool")
@qlinear_unary
def qlinear_global_average_pool(x: Value, *, channels_last: bool = False) -> Value:
    axis = -1 if channels_last else 1
    return move_axis(global_average_pool(move_axis(x, axis, 1)), 1, axis)


@parses_contrib("QLinearAveragePool")
@qlinear_unary
def qlinear_average_pool(
    x: Value,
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
    window = PoolWindow(kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode, pads=pads, strides=strides)
    return move_axis(average_pool(move_axis(x, axis, 1), window=window, count_include_pad=count_include_pad), 1, axis)
