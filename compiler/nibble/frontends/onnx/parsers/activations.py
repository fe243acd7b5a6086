"""Activation functions and the softmax family."""

from collections.abc import Callable
from functools import partial

from nibble.builders import activations
from nibble.builders.arguments import Floats
from nibble.builders.basic import along, as_matrix, as_wide_float, at_least_f32, equal, less, positions, where
from nibble.frontends.onnx.parser import parses
from nibble.graph import Value, ops
from nibble.graph.value import literal

parses("Celu")(activations.celu)
parses("Elu")(activations.elu)
parses("Gelu")(activations.gelu)
parses("HardSigmoid")(activations.hard_sigmoid)
parses("HardSwish")(activations.hard_swish)
parses("LeakyRelu")(activations.leaky_relu)
parses("LogSoftmax", since=13)(activations.log_softmax)
parses("Mish")(activations.mish)
parses("Softplus")(activations.softplus)
parses("Softsign")(activations.softsign)
parses("Swish")(activations.swish)
parses("ThresholdedRelu")(activations.thresholded_relu)


@parses("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return ops.Prelu()(x, slope.broadcast_to(x.lens))


@parses("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return (ops.Elu(alpha)(at_least_f32(x)) * gamma).convert(x.type)


@parses("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = as_wide_float(x)
    return where(less(wide, -lambd), wide + bias, where(less(lambd, wide), wide - bias, 0)).convert(x.type)


@parses("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Floats = (0.0,)) -> Value:
    return x * scale + along(literal(bias, x.type), 1, x.rank)


@parses("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.Softmax(axis)(x)


@parses("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    return equal(ops.Argmax(axis)(x), positions(x.lens, axis)).convert(x.type)


def over_trailing_axes(function: Callable[[Value], Value], x: Value, *, axis: int = 1) -> Value:
    """`function` as it was before opset 13, which treats every axis from `axis` onward as one."""
    axis = x.shape.axis(axis)
    return function(x) if axis == x.rank - 1 else function(as_matrix(x, axis)).reshape(x.lens)


parses("Softmax")(partial(over_trailing_axes, softmax))
parses("LogSoftmax")(partial(over_trailing_axes, activations.log_softmax))
parses("Hardmax")(partial(over_trailing_axes, hardmax))
