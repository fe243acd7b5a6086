"""Arithmetic, comparisons and activations, with PyTorch's promotion of types."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch

from nibble.builders import activations
from nibble.builders.arguments import require
from nibble.builders.arithmetic import bitwise_not, expm1, greater, greater_or_equal, less_or_equal, log1p
from nibble.builders.basic import at_least_f32, clamp, equal, less, maximum, minimum, where
from nibble.frontends.aten.converters.registry import Checked, TensorOrScalar, aligned, aten, cast, converts
from nibble.frontends.aten.sizes import FloatInput
from nibble.frontends.aten.tensors import TYPES
from nibble.graph import ElementType, Op, Shape, Value, ops
from nibble.graph.value import broadcast
from nibble_runtime.sizes import Size

BOOL = ElementType.BOOL


def operands(out: Shape, *given: TensorOrScalar) -> list[Value]:
    """The operands, promoted and broadcast to `out`. A number or a wider tensor is not first rounded to 16 bits."""
    is_mixed = any(not isinstance(x, Value) or x.type is not out.type for x in given)
    type = out.type.accumulator if is_mixed and out.type.is_float else out.type
    return [aligned(cast(x, type), out.lens).broadcast_to(out.lens) for x in given]


def elementwise(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda out, *given: function(*operands(out, *given))


def rounding(op: Op) -> Callable[..., Value]:
    return lambda out, x: op(x) if x.type.is_float else x


def _stand_in(x: TensorOrScalar) -> Any:
    """Something of PyTorch's that is promoted as `x` is."""
    if isinstance(x, Value):
        return torch.empty((1,) * x.rank, dtype=getattr(torch, x.type.dtype_name), device="meta")
    return 0.0 if isinstance(x, FloatInput) else 0 if isinstance(x, Size) else x


def compare(function: Callable[[Value, Value], Value], out: Shape, a: TensorOrScalar, b: TensorOrScalar) -> Value:
    common = torch.result_type(_stand_in(a), _stand_in(b))
    require(common in TYPES, f"{common} is not supported")
    return function(*(aligned(cast(x, TYPES[common]), out.lens) for x in (a, b)))


def _sign(x: Value) -> Value:
    """The sign of `x`, which is 0 for NaN."""
    return where(less(0, x), 1, where(less(x, 0), -1, x.filled(0)))


def _bitwise_not(x: Value) -> Value:
    return ops.Not()(x) if x.type is BOOL else bitwise_not(x)


def _bitwise(logical: Op, bitwise: Op, a: Value, b: Value) -> Value:
    return (logical if a.type is BOOL else bitwise)(a, b)


# fmt: off
_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "abs": ops.Abs(), "neg": ops.Neg(), "sign": _sign, "reciprocal": ops.Recip(), "relu": ops.Relu(),
    "sqrt": ops.Sqrt(), "rsqrt": ops.Rsqrt(), "exp": ops.Exp(), "log": ops.Log(), "log2": ops.Log2(),
    "expm1": expm1, "log1p": log1p, "erf": ops.Erf(), "sigmoid": ops.Sigmoid(),
    "sin": ops.Sin(), "cos": ops.Cos(), "tan": ops.Tan(), "asin": ops.Asin(), "acos": ops.Acos(), "atan": ops.Atan(),
    "sinh": ops.Sinh(), "cosh": ops.Cosh(), "tanh": ops.Tanh(),
    "asinh": ops.Asinh(), "acosh": ops.Acosh(), "atanh": ops.Atanh(),
    "silu": activations.swish, "mish": activations.mish, "hardswish": activations.hard_swish,
    "hardsigmoid": partial(activations.hard_sigmoid, alpha=1 / 6),
    "mul": ops.Mul(), "maximum": ops.Max(), "minimum": ops.Min(),
    "logical_not": ops.Not(), "logical_and": ops.LogicalAnd(), "logical_or": ops.LogicalOr(),
    "logical_xor": ops.LogicalXor(), "bitwise_not": _bitwise_not,
    "bitwise_and": partial(_bitwise, ops.LogicalAnd(), ops.BitwiseAnd()),
    "bitwise_or": partial(_bitwise, ops.LogicalOr(), ops.BitwiseOr()),
    "bitwise_xor": partial(_bitwise, ops.LogicalXor(), ops.BitwiseXor()),
}

_ROUNDINGS = {"ceil": ops.Ceil(), "floor": ops.Floor(), "round": ops.Nearbyint()}

_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "eq": equal, "ne": lambda a, b: ops.Not()(equal(a, b)), "lt": less, "gt": greater,
    "le": less_or_equal, "ge": greater_or_equal,
}
# fmt: on

for name, function in _ELEMENTWISE.items():
    converts(getattr(aten, name))(elementwise(function))
for name, op in _ROUNDINGS.items():
    converts(getattr(aten, name))(rounding(op))
for name, test in _COMPARISONS.items():
    converts(getattr(aten, name))(partial(compare, test))


@converts(aten._to_copy, torch.ops.prims.convert_element_type)
def to(out: Shape, x: Value, *details: object) -> Value:
    return cast(x, out.type)


def combine(op: Op, out: Shape, a: TensorOrScalar, b: TensorOrScalar, alpha: float = 1) -> Value:
    """The sum or the difference of `a` and `alpha * b`."""
    if alpha == 1:
        return op(*operands(out, a, b))
    x, y, scale = operands(out, a, b, alpha)
    return op(x, y * scale)


converts(aten.add)(partial(combine, ops.Add()))
converts(aten.sub)(partial(combine, ops.Sub()))


def _dividing(result: Value, divisor: Value) -> Value | Checked:
    return result if result.type.is_float else Checked(result, divisor.convert(BOOL))


def _floored_quotient(x: Value, y: Value) -> Value:
    """`x // y` of floats. It goes by the exact remainder, as `x / y` may be rounded up to a whole number."""
    rest = ops.Fmod()(x, y)
    near = (x - rest) / y
    near = where(less(_sign(rest) * _sign(y), 0), near - 1, near)
    whole = ops.Floor()(near)
    return where(equal(y, 0), x / y, where(less(0.5, near - whole), whole + 1, whole))


@converts(aten.div, aten.true_divide)
def div(out: Shape, a: TensorOrScalar, b: TensorOrScalar, rounding_mode: str | None = None) -> Value | Checked:
    x, y = operands(out, a, b)
    if rounding_mode and out.type.is_float:
        require(out.type.size >= 4, "narrow floats are not divided with rounding")
        return _floored_quotient(x, y) if rounding_mode == "floor" else trunc(out, x / y)
    quotient = x / y
    if rounding_mode == "floor":
        quotient = where(equal(ops.Mod()(x, y), ops.Fmod()(x, y)), quotient, quotient - 1)
    return _dividing(quotient, y)


converts(aten.floor_divide)(partial(div, rounding_mode="floor"))


def remainder(op: Op, out: Shape, a: TensorOrScalar, b: TensorOrScalar) -> Value | Checked:
    x, y = (cast(operand, out.type) for operand in (a, b))
    return _dividing(op(*broadcast(x, y)), y)


converts(aten.remainder)(partial(remainder, ops.Mod()))
converts(aten.fmod)(partial(remainder, ops.Fmod()))


@converts(aten.pow)
def power(out: Shape, base: TensorOrScalar, exponent: TensorOrScalar) -> Value:
    x, y = operands(out, base, exponent)
    match exponent:
        case 3:
            return x * x * x
        case 0.5:
            return ops.Sqrt()(x)
        case -0.5:
            return ops.Rsqrt()(x)
    return ops.Pow()(x, y)


@converts(aten.trunc)
def trunc(out: Shape, x: Value) -> Value:
    return where(less(x, 0), ops.Ceil()(x), ops.Floor()(x)) if x.type.is_float else x


def classify(op: Op, out: Shape, x: Value) -> Value:
    return op(x) if x.type.is_float else x.filled(0)


converts(aten.isnan)(partial(classify, ops.IsNan()))
converts(aten.isinf)(partial(classify, ops.IsInf()))


@converts(aten.where.self)
def select(out: Shape, condition: Value, a: Value, b: Value) -> Value:
    return where(aligned(condition, out.lens), *operands(out, a, b))


@converts(aten.clamp)
def clamp_between(out: Shape, x: Value, low: TensorOrScalar | None = None, high: TensorOrScalar | None = None) -> Value:
    x = cast(x, out.type)
    x = x if low is None else maximum(x, cast(low, out.type))
    return x if high is None else minimum(x, cast(high, out.type))


@converts(aten.hardtanh)
def hard_tanh(out: Shape, x: Value, low: float = -1, high: float = 1) -> Value:
    return clamp(x, cast(low, out.type), cast(high, out.type))


@converts(aten.gelu)
def gelu(out: Shape, x: Value, approximate: Literal["none", "tanh"] = "none") -> Value:
    return activations.gelu(x, approximate=approximate)


@converts(aten.leaky_relu)
def leaky_relu(out: Shape, x: Value, slope: float = 0.01) -> Value:
    return ops.LeakyRelu(float(slope))(x)


@converts(aten.elu)
def elu(out: Shape, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    wide = at_least_f32(x)
    return where(less(0, wide), wide, expm1(wide * input_scale) * alpha) * scale
