"""Constants, and the functions that `decimal` lacks, to far more digits than an f64 has."""

from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from itertools import count

DIGITS = 60


def _series(term: Decimal, ratio: Callable[[int], Decimal]) -> Decimal:
    """Sums a series, from its first term and the ratio of term `k` to the one before."""
    total = term
    for k in count(1):
        term *= ratio(k)
        if total + term == total:
            break
        total += term
    return total


def sin(x: Decimal) -> Decimal:
    return _series(x, lambda k: -x * x / (2 * k * (2 * k + 1)))


def cos(x: Decimal) -> Decimal:
    return _series(Decimal(1), lambda k: -x * x / (2 * k * (2 * k - 1)))


def asin(x: Decimal) -> Decimal:
    return _series(x, lambda k: x * x * (2 * k - 1) ** 2 / (2 * k * (2 * k + 1)))


def atan(x: Decimal) -> Decimal:
    return asin(x / (1 + x * x).sqrt())


def erf(x: Decimal) -> Decimal:
    """Computes the error function by the series whose terms are all positive."""
    return 2 / PI.sqrt() * (-x * x).exp() * _series(x, lambda k: 2 * x * x / (2 * k + 1))


with localcontext(Context(prec=400)):  # Reducing the largest f64 angle takes 350 digits.
    PI = 6 * asin(Decimal("0.5"))

HALF_PI = Fraction(PI) / 2
LN2 = Fraction(Decimal(2).ln(Context(prec=DIGITS)))
