"""Elementwise operators on single elements, in the `arith` and `math` dialects."""

import operator
from collections.abc import Callable
from functools import partial

from mlir import ir
from mlir.dialects import arith

from nibble.graph import ElementType, Op, ops
from nibble.lowering.emit.ssa import Val, binary, constant, element_name, select

FP4 = "f4E2M1FN"


def wide(x: Val) -> Val:
    """Widens a narrow float to f32, in which its arithmetic happens."""
    return x.cast("f32") if x.is_float and x.bits < 32 else x


def as_float(x: Val, element: str) -> Val:
    return x if x.element == element else wide(x).cast(element)


def is_nonzero(x: Val) -> Val:
    return wide(x).compare("une" if x.is_float else "ne", 0)


def convert(x: Val, source: ElementType, target: ElementType) -> Val:
    name, signed = element_name(target), not source.is_unsigned
    if target is ElementType.BOOL:
        return is_nonzero(x).cast(name)
    if target.is_float:
        return as_float(x if source.is_float else x.cast("f64" if name == "f64" else "f32", signed=signed), name)
    if not source.is_float:
        return x.cast(name, signed=signed)
    x, (low, high) = wide(x), target.limits
    inside = select((x > low) & (x < high), x, 0).cast(name, signed=not target.is_unsigned)
    return select(x >= high, high, select(x <= low, low, inside))


def compute(op: Op, type: ElementType, *operands: Val) -> Val:
    """Emits `op` on operands of `type`. The result has that type too, but for `isnan`."""
    if isinstance(op, ops.IsNan):
        return wide(*operands).is_nan().cast("i8")
    if type.is_float:
        result = _ON_FLOATS[op.__class__](*map(wide, operands))
        return (result if result.is_float else result.cast("f32")).cast(element_name(type))
    result = (_ON_UNSIGNED if type.is_unsigned else _ON_SIGNED)[op.__class__](*operands).cast(element_name(type))
    return convert(result, type, type) if type is ElementType.BOOL else result


def _math(name: str) -> Callable[..., Val]:
    return lambda *xs: Val(ir.Operation.create(name, [xs[0].ir.type], [x.ir for x in xs]))


def _floored(remainder: Val, divisor: Val) -> Val:
    """Turns a remainder with the dividend's sign into the one with the divisor's."""
    differ = is_nonzero(remainder) & ((remainder < 0) ^ (divisor < 0))
    return select(differ, remainder + divisor, remainder)


def _divide_unsigned(build: Callable[..., ir.Value], a: Val, b: Val) -> Val:
    """Divides without a zero divisor, on which x86 traps."""
    return select(b.equals(0), 0, binary(build, a, select(b.equals(0), 1, b)))


def _divide_signed(a: Val, b: Val) -> Val:
    """Divides without a zero divisor or the lowest number over -1, on both of which x86 traps."""
    return select(b.equals(-1), -a, _divide_unsigned(arith.divsi, a, select(b.equals(-1), 1, b)))


def _remainder_signed(a: Val, b: Val) -> Val:
    return _divide_unsigned(arith.remsi, a, select(b.equals(-1), 1, b))


def _power_unsigned(base: Val, exponent: Val) -> Val:
    result = constant(1, base.element)
    for bit in range(exponent.bits):
        result, base = select((exponent >> bit).cast("i1"), result * base, result), base * base
    return result


def _power_signed(base: Val, exponent: Val) -> Val:
    return select((exponent < 0) & ~abs(base).equals(1), 0, _power_unsigned(base, exponent))


def _shift(shift: Callable[[Val, Val], Val], x: Val, count: Val) -> Val:
    return select(count.compare("ult", x.bits), shift(x, count), 0)


_ON_ANY: dict[type[Op], Callable[..., Val]] = {
    ops.Neg: operator.neg,
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Equal: Val.equals,
    ops.Greater: operator.gt,
    ops.Less: operator.lt,
}

_MATH = (ops.Ceil, ops.Floor, ops.Sqrt, ops.Rsqrt, ops.Exp, ops.Log, ops.Log2, ops.Erf, ops.Sin, ops.Cos, ops.Tan)
_MORE_MATH = (ops.Asin, ops.Acos, ops.Atan, ops.Sinh, ops.Cosh, ops.Tanh, ops.Asinh, ops.Acosh, ops.Atanh)

_ON_FLOATS: dict[type[Op], Callable[..., Val]] = {
    **_ON_ANY,
    **{op: _math(f"math.{op.name}") for op in _MATH + _MORE_MATH},
    ops.Abs: _math("math.absf"),
    ops.Nearbyint: _math("math.roundeven"),
    ops.Pow: _math("math.powf"),
    ops.Div: operator.truediv,
    ops.Max: partial(binary, arith.maximumf),
    ops.Min: partial(binary, arith.minimumf),
    ops.Fmod: partial(binary, arith.remf),
    ops.Mod: lambda a, b: _math("math.copysign")(_floored(binary(arith.remf, a, b), b), b),
}

_ON_SIGNED: dict[type[Op], Callable[..., Val]] = {
    **_ON_ANY,
    ops.Abs: abs,
    ops.Pow: _power_signed,
    ops.Div: _divide_signed,
    ops.Max: partial(binary, arith.maxsi),
    ops.Min: partial(binary, arith.minsi),
    ops.Fmod: _remainder_signed,
    ops.Mod: lambda a, b: _floored(_remainder_signed(a, b), b),
    ops.BitwiseAnd: operator.and_,
    ops.BitwiseOr: operator.or_,
    ops.BitwiseXor: operator.xor,
    ops.ShiftLeft: partial(_shift, operator.lshift),
    ops.ShiftRight: lambda x, count: x.shift_right_signed(binary(arith.minui, count, x.bits - 1)),
}

_ON_UNSIGNED: dict[type[Op], Callable[..., Val]] = {
    **_ON_SIGNED,
    ops.Abs: lambda x: x,
    ops.Pow: _power_unsigned,
    ops.Div: partial(_divide_unsigned, arith.divui),
    ops.Max: partial(binary, arith.maxui),
    ops.Min: partial(binary, arith.minui),
    ops.Fmod: partial(_divide_unsigned, arith.remui),
    ops.Mod: partial(_divide_unsigned, arith.remui),
    ops.Greater: lambda a, b: a.compare("ugt", b),
    ops.Less: lambda a, b: a.compare("ult", b),
    ops.ShiftRight: partial(_shift, operator.rshift),
}
