"""The convolutions and matrix products into which ONNX Runtime's optimiser folds an activation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from nibble.builders import activations
from nibble.builders.arguments import Floats, require
from nibble.builders.basic import at_least_f32, clamp
from nibble.builders.convolution import ConvWindow, conv
from nibble.builders.products import GemmAttributes, matmul
from nibble.frontends.onnx.parser import Node, parses_contrib
from nibble.frontends.onnx.parsers.activations import selu
from nibble.frontends.onnx.parsers.fused_layers import FusedMatMulAttributes, fast_gelu, fused_matmul, quick_gelu
from nibble.frontends.onnx.parsers.products import gemm
from nibble.graph import Value, ops

ActivationName = Literal[
    "",
    "Celu",
    "Clip",
    "Elu",
    "Erf",
    "FastGelu",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "ParametricSoftplus",
    "QuickGelu",
    "Relu",
    "ScaledTanh",
    "Selu",
    "Sigmoid",
    "Silu",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
]

_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = activations.BY_NAME | {
    "celu": (activations.celu, ("alpha",)),
    "clip": (clamp, ("low", "high")),
    "erf": (ops.Erf(), ()),
    "fastgelu": (fast_gelu, ()),
    "gelu": (lambda x, tanh=0.0: activations.gelu(x, approximate="tanh" if tanh else "none"), ("tanh",)),
    "hardswish": (activations.hard_swish, ()),
    "parametricsoftplus": (lambda x, alpha=1.0, beta=1.0: activations.softplus(x * beta) * alpha, ("alpha", "beta")),
    "quickgelu": (quick_gelu, ("alpha",)),
    "selu": (selu, ("alpha", "gamma")),
    "silu": (activations.swish, ()),
}


def activate(x: Value, activation: ActivationName, **given: float | None) -> Value:
    """Applies the named activation, in f32 or wider, with those of the `given` parameters that it takes."""
    if not activation:
        return x
    require(x.type.is_float, f"the activation {activation} takes floats, not {x.type}")
    function, names = _ACTIVATIONS[activation.lower()]
    parameters = {name: given[name] for name in names if given.get(name) is not None}
    require(activation != "Clip" or parameters, "the activation Clip needs its limits, which only a convolution has")
    return function(at_least_f32(x), **parameters).convert(x.type)


def _named(activation: ActivationName, numbers: Floats) -> dict[str, float]:
    """Names a convolution's `activation_params`, which come in order. Only Gelu's, which asks for tanh, is optional."""
    names = _ACTIVATIONS[activation.lower()][1] if activation else ()
    fits = not names or len(numbers) == len(names) or (activation == "Gelu" and not numbers)
    require(fits, f"the activation {activation} needs {len(names)} activation_params, not {len(numbers)}")
    return dict(zip(names, numbers, strict=False))


@dataclass(frozen=True, kw_only=True)
class FusedConvAttributes(ConvWindow):
    activation: ActivationName = ""
    activation_params: Floats = ()


@parses_contrib("FusedConv")
def fused_conv(
    x: Value, filters: Value, bias: Value | None = None, residual: Value | None = None, *, given: FusedConvAttributes
) -> Value:
    """`activation(conv(x, filters) + bias + residual)`."""
    y = conv(x, filters, bias, window=given)
    y = y + residual.broadcast_to(y.lens) if residual else y
    return activate(y, given.activation, **_named(given.activation, given.activation_params))


@parses_contrib("FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    node: Node,
    activation: ActivationName = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    given: GemmAttributes,
) -> Value:
    y = gemm(a, b, c, node=node, given=given)
    return activate(y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@parses_contrib("FusedMatMulActivation")
def fused_matmul_activation(
    a: Value,
    b: Value,
    *,
    activation: Literal[ActivationName, "Softmax"],
    activation_alpha: float | None = None,
    activation_axis: int = -1,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    given: FusedMatMulAttributes,
) -> Value:
    y = fused_matmul(a, b, given=given)
    if activation == "Softmax":
        return ops.Softmax(activation_axis)(y)
    return activate(y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@parses_contrib("GemmFastGelu")
def gemm_fast_gelu(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(matmul(x, weights), bias)
