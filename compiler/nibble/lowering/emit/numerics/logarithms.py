"""Logarithms, and the functions that are made from them."""

import math
from decimal import Decimal

from nibble.lowering.emit.numerics import decimals
from nibble.lowering.emit.numerics.exponentials import exp2
from nibble.lowering.emit.numerics.extended import Extended
from nibble.lowering.emit.numerics.floats import clamp, copysign, split_around_one, sqrt
from nibble.lowering.emit.numerics.formats import FORMATS
from nibble.lowering.emit.numerics.polynomials import approximate
from nibble.lowering.emit.ssa import Val, intrinsic, multiply_add, select


def log(x: Val) -> Val:
    mantissa, exponent = split_around_one(x)
    f, ln2 = mantissa - 1, Extended.constant(decimals.LN2, x)
    small = multiply_add(f * f, approximate(_log_tail, f, math.sqrt(0.5) - 1, math.sqrt(2) - 1), exponent * ln2.tail)
    return select(_is_ordinary(x), multiply_add(exponent, ln2.head, f + small), _special_log(x))


def log2(x: Val) -> Val:
    """Computes log2, rounded once from extended precision, because MX scales are its floor."""
    return select(_is_ordinary(x), _extended_log2(x).rounded(), _special_log(x))


def power(x: Val, y: Val) -> Val:
    """Computes C's `pow`."""
    base, format = abs(x), FORMATS[x.element]
    # At this limit even the neighbours of 1 have overflowed or vanished.
    product = _extended_log2(base) * Extended.of(clamp(y, 2.0 ** (format.precision + format.exponent_bits)))
    ordinary = _is_ordinary(base)
    magnitude = exp2(
        Extended(select(ordinary, product.head, y * _special_log(base)), select(ordinary, product.tail, 0))
    )
    is_odd = _is_whole(y) & ~_is_whole(y * 0.5)
    signed = select(is_odd, copysign(magnitude, x), magnitude)
    real = select(_is_ordinary(-x) & ~_is_whole(y), math.nan, signed)
    return select(x.equals(1) | y.equals(0), 1, real)


def asinh(x: Val) -> Val:
    a = abs(x)
    return copysign(_inverse_hyperbolic(a, a + a * a / (1 + sqrt(multiply_add(a, a, 1)))), x)


def acosh(x: Val) -> Val:
    above = x - 1
    return select(x < 1, math.nan, _inverse_hyperbolic(x, above + sqrt(multiply_add(above, above, 2 * above))))


def atanh(x: Val) -> Val:
    a = abs(x)
    return select(a > 1, math.nan, copysign(0.5 * _log1p(2 * a / (1 - a)), x))


def _is_ordinary(x: Val) -> Val:
    return (x > 0) & (x < math.inf)


def _is_whole(x: Val) -> Val:
    return intrinsic("llvm.floor", x).equals(x)


def _special_log(x: Val) -> Val:
    """Gives the logarithm, to any base, of what is not ordinary."""
    return select(x.equals(0), -math.inf, select(x < 0, math.nan, x))


def _log1p(x: Val) -> Val:
    """Computes `log(1 + x)` for `x >= 0`, with a first-order correction for what the sum rounds away."""
    total = 1 + x
    return select(x < math.inf, log(total) + (x - (total - 1)) / total, x)


def _inverse_hyperbolic(x: Val, excess: Val) -> Val:
    """Computes `log(1 + excess)`, or `log(2 x)` for a large `x`, whose square may have overflowed in `excess`."""
    is_large = x > 2.0 ** FORMATS[x.element].precision
    logarithm = _log1p(select(is_large, x, excess))
    return select(is_large, logarithm + float(decimals.LN2), logarithm)


def _extended_log2(x: Val) -> Extended:
    """Computes log2 by `log(m) = 2 atanh(s) = 2 (s + s³/3 + ...)`, where `s = (m - 1) / (m + 1)` is at most 0.172."""
    mantissa, exponent = split_around_one(x)
    f = Extended.of(mantissa - 1)
    s = f / Extended.of(x.like(2)).plus_smaller(f)
    square = s * s
    z = square.rounded()
    series = Extended.of(z * approximate(_log2_tail, z, 0, 0.03))
    series = square * Extended.constant(2 / decimals.LN2 / 3, x).plus_smaller(series)
    series = s * Extended.constant(2 / decimals.LN2, x).plus_smaller(series)
    return Extended.of(exponent).plus_smaller(series)


def _log_tail(f: Decimal) -> tuple[Decimal, Decimal]:
    """States the fit: log(1 + f) = f + f² p(f)."""
    log = (1 + f).ln()
    return (log - f) / f**2, f**2 / log


def _log2_tail(square: Decimal) -> tuple[Decimal, Decimal]:
    """States the fit: log2(m) = 2 (s + s³/3) / ln 2 + s⁵ p(s²). `power` magnifies its error up to 1,000 times."""
    s = square.sqrt()
    log = ((1 + s) / (1 - s)).ln()
    return (log - 2 * (s + s**3 / 3)) / Decimal(2).ln() / s**5, 1000 * s**5 / log
