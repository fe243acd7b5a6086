"""The exponential, and the functions that are made from it."""

import math
from decimal import Decimal

from nibble.lowering.emit.numerics import decimals
from nibble.lowering.emit.numerics.extended import Extended
from nibble.lowering.emit.numerics.floats import clamp, copysign, nearest_whole, power_of_two, scale
from nibble.lowering.emit.numerics.formats import FORMATS
from nibble.lowering.emit.numerics.polynomials import approximate
from nibble.lowering.emit.ssa import Val, minimum, multiply_add, select

_LN2 = float(decimals.LN2)


def exp(x: Val) -> Val:
    return _scaled_exp(x, 0)


def exp2(x: Extended) -> Val:
    whole, exponent = nearest_whole(clamp(x.rounded(), 2 * FORMATS[x.head.element].bias))
    rest = clamp((x.head - whole) + x.tail, 1)
    return scale(_small_exp(rest * _LN2), exponent)


def cosh(x: Val) -> Val:
    half = _scaled_exp(abs(x), -1)
    return half + 0.25 / half


def sinh(x: Val) -> Val:
    square, half = x * x, _scaled_exp(abs(x), -1)
    small = multiply_add(x * square, approximate(_sinh_tail, square, 0, 1), x)
    return select(square < 1, small, copysign(half - 0.25 / half, x))


def tanh(x: Val) -> Val:
    grown = _expm1(minimum(2 * abs(x), _vanishing_point(x) + 1))
    return copysign(grown / (grown + 2), x)


def erf(x: Val) -> Val:
    """Computes erf as `1 - exp(-x - x * p(x))`, which serves the whole range with one polynomial and no division."""
    limit = math.sqrt(_vanishing_point(x))
    a = minimum(abs(x), limit)
    return copysign(_expm1(-multiply_add(a, approximate(_erf_exponent, a, 0, limit), a)), x)


def _vanishing_point(x: Val) -> float:
    """Gives the `x` from which on `1 - exp(-x)` rounds to 1."""
    return (FORMATS[x.element].precision + 1) * _LN2


def _reduce(x: Val) -> tuple[Val, Val]:
    """Finds the small `r` and the integer `n` for which `x = r + n ln 2`."""
    whole, exponent = nearest_whole(x, 1 / _LN2)
    step = Extended.constant(-decimals.LN2, x)
    return multiply_add(whole, step.tail, multiply_add(whole, step.head, x)), exponent


def _scaled_exp(x: Val, shift: int) -> Val:
    """Computes `exp(x) * 2**shift`. At the lower limit `scale` gives zero, so a masked score meets no subnormal."""
    rest, exponent = _reduce(clamp(x, 2 * FORMATS[x.element].bias * _LN2))
    return scale(_small_exp(rest), exponent + shift)


def _small_exp(r: Val) -> Val:
    return multiply_add(multiply_add(_beyond_linear(r), r, 1), r, 1)


def _expm1(x: Val) -> Val:
    """Computes `exp(x) - 1`, where `exp(x)` is far from overflow and underflow."""
    rest, exponent = _reduce(x)
    power = power_of_two(exponent)
    return multiply_add(power, multiply_add(rest * rest, _beyond_linear(rest), rest), power - 1)


def _beyond_linear(r: Val) -> Val:
    return approximate(_exp_tail, r, -0.35, 0.35)  # A little over ln 2 / 2.


def _exp_tail(r: Decimal) -> tuple[Decimal, Decimal]:
    """States the fit: exp(r) - 1 = r + r² p(r)."""
    expm1 = r.exp() - 1
    return (expm1 - r) / r**2, r**2 / expm1


def _sinh_tail(square: Decimal) -> tuple[Decimal, Decimal]:
    """States the fit: sinh(x) = x + x³ p(x²)."""
    x = square.sqrt()
    return ((x.exp() - (-x).exp()) / 2 - x) / x**3, square


def _erf_exponent(x: Decimal) -> tuple[Decimal, Decimal]:
    """States the fit: 1 - erf(x) = exp(-x - x p(x)). Without its floor, the weight runs wild where erf is 1."""
    erf = decimals.erf(x)
    return -(1 - erf).ln() / x - 1, x * (1 - erf) / erf + Decimal("1e-6")
