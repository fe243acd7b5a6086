"""Activation functions and the softmax family. One of several steps computes in f32 and rounds once."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Literal

from nibble.builders.basic import along, as_matrix, at_least_f32, clamp, equal, less, maximum, positions, where
from nibble.frontends.onnx.parser import Floats, parses, require
from nibble.frontends.onnx.parsers.arithmetic import log1p
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import literal


@parses("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.LeakyRelu(alpha)(x)


@parses("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return ops.Prelu()(x, slope.broadcast_to(x.lens))


@parses("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(less(alpha, at_least_f32(x)), x, 0)


@parses("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.Elu(alpha)(x)


@parses("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return (ops.Elu(alpha)(at_least_f32(x)) * gamma).convert(x.type)


@parses("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    require(alpha, "alpha must not be 0")
    return (ops.Elu()(at_least_f32(x) / alpha) * alpha).convert(x.type)


@parses("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    wide = at_least_f32(x)
    if approximate == "tanh":
        curve = ops.Tanh()((wide + wide * wide * wide * 0.044715) * sqrt(2 / pi))
    else:
        curve = ops.Erf()(wide * sqrt(0.5))
    return (wide * 0.5 * (curve + 1)).convert(x.type)


@parses("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clamp(at_least_f32(x) * alpha + beta, 0, 1).convert(x.type)


@parses("HardSwish")
def hard_swish(x: Value) -> Value:
    wide = at_least_f32(x)
    return (wide * hard_sigmoid(wide, alpha=1 / 6)).convert(x.type)


@parses("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    wide = at_least_f32(x)
    return (wide * ops.Sigmoid()(wide * alpha)).convert(x.type)


@parses("Softplus")
def softplus(x: Value) -> Value:
    """Written so that the exponential never overflows."""
    wide = at_least_f32(x)
    return (maximum(wide, 0) + log1p(ops.Exp()(-ops.Abs()(wide)))).convert(x.type)


@parses("Mish")
def mish(x: Value) -> Value:
    wide = at_least_f32(x)
    return (wide * ops.Tanh()(softplus(wide))).convert(x.type)


@parses("Softsign")
def softsign(x: Value) -> Value:
    wide = at_least_f32(x)
    return (wide / (ops.Abs()(wide) + 1)).convert(x.type)


@parses("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = at_least_f32(x) if x.type.is_float else x.convert(ElementType.F64)
    return where(less(wide, -lambd), wide + bias, where(less(lambd, wide), wide - bias, 0)).convert(x.type)


BY_NAME: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "relu": (ops.Relu(), ()),
    "tanh": (ops.Tanh(), ()),
    "sigmoid": (ops.Sigmoid(), ()),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
    "elu": (elu, ("alpha",)),
    "leakyrelu": (leaky_relu, ("alpha",)),
    "thresholdedrelu": (thresholded_relu, ("alpha",)),
    "hardsigmoid": (hard_sigmoid, ("alpha", "beta")),
    "affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, ("alpha", "beta")),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: ops.Tanh()(x * beta) * alpha, ("alpha", "beta")),
}
"""The activations that an attribute can name, in lower case, each with the parameters that it takes."""


@parses("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Floats = (0.0,)) -> Value:
    return x * scale + along(literal(bias, x.type), 1, x.rank)


@parses("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.Softmax(axis)(x)


@parses("LogSoftmax", since=13)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """The largest weight is exactly 1. Summing the rest apart from it keeps a log-probability near 0 accurate."""
    wide, total = at_least_f32(x), ops.ReduceSum((axis,))
    shifted = wide - ops.ReduceMax((axis,))(wide)
    weights = ops.Exp()(shifted)
    ones = ops.Floor()(weights)
    return (shifted - log1p((total(ones) - 1) + total(weights - ones))).convert(x.type)


@parses("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    return equal(ops.Argmax(axis)(x), positions(x.lens, axis)).convert(x.type)


def over_trailing_axes(function: Callable[[Value], Value]) -> Callable[..., Value]:
    """Before opset 13, these treat every axis from `axis` onward as one."""

    def parse(x: Value, *, axis: int = 1) -> Value:
        axis = x.shape.axis(axis)
        return function(x) if axis == x.rank - 1 else function(as_matrix(x, axis)).reshape(x.lens)

    return parse


parses("Softmax")(over_trailing_axes(softmax))
parses("LogSoftmax")(over_trailing_axes(log_softmax))
parses("Hardmax")(over_trailing_axes(hardmax))
