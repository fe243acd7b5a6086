"""The circular functions and their inverses."""

import math
from collections.abc import Callable
from decimal import Decimal

from nibble.lowering.emit.numerics import decimals
from nibble.lowering.emit.numerics.angles import reduce_angle
from nibble.lowering.emit.numerics.extended import Extended
from nibble.lowering.emit.numerics.floats import copysign, from_bits, sqrt, to_bits
from nibble.lowering.emit.numerics.polynomials import Goal, approximate
from nibble.lowering.emit.ssa import Val, multiply_add, select

_REDUCED_SQUARE = (math.pi / 4) ** 2


def sin(x: Val) -> Val:
    return _times_sign(_sine(*reduce_angle(abs(x))), to_bits(x))


def cos(x: Val) -> Val:
    rest, quadrant = reduce_angle(abs(x))
    return _sine(rest, quadrant + 1)


def tan(x: Val) -> Val:
    rest, quadrant = reduce_angle(abs(x))
    return _times_sign(_sine(rest, quadrant) / _sine(rest, quadrant + 1), to_bits(x))


def asin(x: Val) -> Val:
    is_steep, angle = _folded_asin(abs(x))
    return copysign(select(is_steep, _quarter_turns_minus(1, angle), angle), x)


def acos(x: Val) -> Val:
    is_steep, angle = _folded_asin(abs(x))
    steep = select(x < 0, _quarter_turns_minus(2, angle), angle)
    return select(is_steep, steep, _quarter_turns_minus(1, copysign(angle, x)))


def atan(x: Val) -> Val:
    a = abs(x)
    angle = _odd_function(_atan_tail, select(a > 1, 1 / a, a), 1)
    return copysign(select(a > 1, _quarter_turns_minus(1, angle), angle), x)


def _sine(rest: Val, quadrant: Val) -> Val:
    """Computes sin(rest + quadrant π/2)."""
    square = rest * rest
    sine = _odd_function(_sin_tail, rest, _REDUCED_SQUARE)
    cosine = multiply_add(square, approximate(_cos_tail, square, 0, _REDUCED_SQUARE), 1)
    return _times_sign(select((quadrant & 1).equals(0), sine, cosine), quadrant << quadrant.bits - 2)


def _times_sign(x: Val, bits: Val) -> Val:
    """Negates `x` if the top one of `bits` is set."""
    return from_bits(to_bits(x) ^ bits & 1 << x.bits - 1)


def _folded_asin(a: Val) -> tuple[Val, Val]:
    """Whether `a` is over a half; then acos(a) = 2 asin(√((1 - a) / 2)) if it is, and asin(a) if not."""
    is_steep = a > 0.5
    angle = _odd_function(_asin_tail, select(is_steep, sqrt((1 - a) * 0.5), a), 0.25)
    return is_steep, select(is_steep, 2 * angle, angle)


def _quarter_turns_minus(turns: int, angle: Val) -> Val:
    whole = Extended.constant(turns * decimals.HALF_PI, angle)
    return whole.plus_smaller(Extended.of(-angle)).rounded()


def _odd_function(tail: Goal, x: Val, largest_square: float) -> Val:
    square = x * x
    return multiply_add(x * square, approximate(tail, square, 0, largest_square), x)


def _odd_tail(function: Callable[[Decimal], Decimal]) -> Goal:
    """States the fit: function(x) = x + x³ p(x²)."""

    def tail(square: Decimal) -> tuple[Decimal, Decimal]:
        x = square.sqrt()
        y = function(x)
        return (y - x) / x**3, x**3 / y

    return tail


_sin_tail, _asin_tail, _atan_tail = map(_odd_tail, (decimals.sin, decimals.asin, decimals.atan))


def _cos_tail(square: Decimal) -> tuple[Decimal, Decimal]:
    """States the fit: cos(x) = 1 + x² p(x²)."""
    cosine = decimals.cos(square.sqrt())
    return (cosine - 1) / square, square / cosine
