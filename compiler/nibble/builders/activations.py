"""Activation functions and log-softmax. One that takes several steps computes in f32 and rounds once."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Literal

from nibble.builders.arguments import require
from nibble.builders.arithmetic import log1p
from nibble.builders.basic import at_least_f32, clamp, less, maximum, where
from nibble.graph import Value, ops


def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.LeakyRelu(alpha)(x)


def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(less(alpha, at_least_f32(x)), x, 0)


def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.Elu(alpha)(x)


def celu(x: Value, *, alpha: float = 1.0) -> Value:
    require(alpha, "alpha must not be 0")
    return (ops.Elu()(at_least_f32(x) / alpha) * alpha).convert(x.type)


def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    wide = at_least_f32(x)
    if approximate == "tanh":
        curve = ops.Tanh()((wide + wide * wide * wide * 0.044715) * sqrt(2 / pi))
    else:
        curve = ops.Erf()(wide * sqrt(0.5))
    return (wide * 0.5 * (curve + 1)).convert(x.type)


def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clamp(at_least_f32(x) * alpha + beta, 0, 1).convert(x.type)


def hard_swish(x: Value) -> Value:
    wide = at_least_f32(x)
    return (wide * hard_sigmoid(wide, alpha=1 / 6)).convert(x.type)


def swish(x: Value, *, alpha: float = 1.0) -> Value:
    wide = at_least_f32(x)
    return (wide * ops.Sigmoid()(wide * alpha)).convert(x.type)


def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, written so that the exponential never overflows."""
    wide = at_least_f32(x)
    return (maximum(wide, 0) + log1p(ops.Exp()(-ops.Abs()(wide)))).convert(x.type)


def mish(x: Value) -> Value:
    wide = at_least_f32(x)
    return (wide * ops.Tanh()(softplus(wide))).convert(x.type)


def softsign(x: Value) -> Value:
    wide = at_least_f32(x)
    return (wide / (ops.Abs()(wide) + 1)).convert(x.type)


def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """The log of softmax. Its largest weight, 1, is kept out of the sum, so that results near 0 stay accurate."""
    wide, total = at_least_f32(x), ops.ReduceSum((axis,))
    shifted = wide - ops.ReduceMax((axis,))(wide)
    weights = ops.Exp()(shifted)
    ones = ops.Floor()(weights)
    return (shifted - log1p((total(ones) - 1) + total(weights - ones))).convert(x.type)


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
