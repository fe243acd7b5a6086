"""Elementwise arithmetic, comparisons and logic, with NumPy's broadcasting."""

from functools import partial, reduce
from typing import Literal

from nibble.builders.arguments import require
from nibble.builders.arithmetic import bitwise_not, expm1, greater, greater_or_equal, less_or_equal, log1p
from nibble.builders.basic import at_least_f32, both, clamp, equal, less, maximum, minimum, where
from nibble.frontends.onnx.parser import parses
from nibble.graph import ElementType, Op, Value, ops
from nibble.graph.value import broadcast

parses("BitwiseNot")(bitwise_not)
parses("Equal")(equal)
parses("Expm1")(expm1)
parses("Greater")(greater)
parses("GreaterOrEqual")(greater_or_equal)
parses("Less")(less)
parses("LessOrEqual")(less_or_equal)
parses("Log1p")(log1p)
parses("Where")(where)

# fmt: off
UNARY: dict[str, Op] = {
    "Abs": ops.Abs(), "Neg": ops.Neg(), "Sign": ops.Sign(), "Not": ops.Not(), "Reciprocal": ops.Recip(),
    "Ceil": ops.Ceil(), "Floor": ops.Floor(), "Round": ops.Nearbyint(),
    "Sqrt": ops.Sqrt(), "Exp": ops.Exp(), "Log": ops.Log(),
    "Sin": ops.Sin(), "Cos": ops.Cos(), "Tan": ops.Tan(), "Asin": ops.Asin(), "Acos": ops.Acos(), "Atan": ops.Atan(),
    "Sinh": ops.Sinh(), "Cosh": ops.Cosh(), "Tanh": ops.Tanh(),
    "Asinh": ops.Asinh(), "Acosh": ops.Acosh(), "Atanh": ops.Atanh(),
    "Relu": ops.Relu(), "Sigmoid": ops.Sigmoid(), "IsNaN": ops.IsNan(),
}

BINARY: dict[str, Op] = {
    "Add": ops.Add(), "Sub": ops.Sub(), "Mul": ops.Mul(), "Div": ops.Div(),
    "And": ops.LogicalAnd(), "Or": ops.LogicalOr(), "Xor": ops.LogicalXor(),
    "BitwiseAnd": ops.BitwiseAnd(), "BitwiseOr": ops.BitwiseOr(), "BitwiseXor": ops.BitwiseXor(),
}
# fmt: on


def unary(op: Op, x: Value) -> Value:
    return op(x)


def binary(op: Op, a: Value, b: Value) -> Value:
    return op(*broadcast(a, b))


for op_type, op in UNARY.items():
    parses(op_type)(partial(unary, op))
for op_type, op in BINARY.items():
    parses(op_type)(partial(binary, op))


@parses("Erf")
def erf(x: Value) -> Value:
    return ops.Erf()(x if x.type.is_float else x.convert(ElementType.F32)).convert(x.type)


@parses("Pow")
def power(x: Value, exponent: Value) -> Value:
    if x.type is exponent.type:
        return ops.Pow()(*broadcast(x, exponent))
    if x.type.is_float:
        common = exponent.type if exponent.type is ElementType.F64 else at_least_f32(x).type
    else:
        common = ElementType.F64 if exponent.type.is_float else ElementType.I64
    return ops.Pow()(*broadcast(x.convert(common), exponent.convert(common))).convert(x.type)


@parses("Mod")
def mod(a: Value, b: Value, *, fmod: bool = False) -> Value:
    return (ops.Fmod() if fmod else ops.Mod())(*broadcast(a, b))


@parses("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return (ops.ShiftLeft() if direction == "LEFT" else ops.ShiftRight())(*broadcast(x, amount))


@parses("Max")
def largest(first: Value, *rest: Value) -> Value:
    return reduce(maximum, rest, first)


@parses("Min")
def smallest(first: Value, *rest: Value) -> Value:
    return reduce(minimum, rest, first)


@parses("Sum")
def total(first: Value, *rest: Value) -> Value:
    return _wide_sum(first, *rest).convert(first.type)


@parses("Mean")
def mean(first: Value, *rest: Value) -> Value:
    return (_wide_sum(first, *rest) / (1 + len(rest))).convert(first.type)


def _wide_sum(first: Value, *rest: Value) -> Value:
    require(all(x.type is first.type for x in rest), f"every input must have the type of the first, {first.type}")
    return sum(map(at_least_f32, rest), at_least_f32(first))


@parses("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if low and high:
        return clamp(x, low.reshape(()), high.reshape(()))
    x = maximum(x, low.reshape(())) if low else x
    return minimum(x, high.reshape(())) if high else x


@parses("Clip")
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    lowest, highest = ElementType.F32.limits
    return clamp(at_least_f32(x), lowest if min is None else min, highest if max is None else max).convert(x.type)


@parses("IsInf")
def is_inf(x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    infinite = ops.IsInf()(x)
    if detect_negative == detect_positive:
        return infinite if detect_positive else infinite.filled(False)
    return both(infinite, less(0, x) if detect_positive else less(x, 0))
