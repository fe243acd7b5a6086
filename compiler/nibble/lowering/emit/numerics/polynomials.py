"""Polynomials, fitted when first needed to the function that they stand for.

There is no table of coefficients. A fit is done in decimal arithmetic, so it is the same on every machine, and it has
the lowest degree that is good enough for the format.
"""

from collections.abc import Callable, Iterator
from decimal import Context, Decimal, localcontext
from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from nibble.lowering.emit.numerics import decimals
from nibble.lowering.emit.numerics.formats import FORMATS
from nibble.lowering.emit.ssa import Val, multiply_add

Goal = Callable[[Decimal], tuple[Decimal, Decimal]]
"""At a point: the value wanted, and the relative error that a unit error in it would cause in the final result."""

_Decimals = NDArray[np.object_]

_POINTS = 48
_MOST_TERMS = 36


def approximate(goal: Goal, x: Val, low: float, high: float) -> Val:
    """Evaluates the goal at an `x` between `low` and `high`. The fit costs the final result under half an ulp."""
    *coefficients, leading = fit(goal, low, high, FORMATS[x.element].precision + 1)
    total = x.like(leading)
    for coefficient in reversed(coefficients):
        total = multiply_add(total, x, coefficient)
    return total


@cache
def fit(goal: Goal, low: float, high: float, bits: int) -> tuple[float, ...]:
    """Coefficients, the constant first, that keep the weighted error under `2**-bits`.

    Least squares on points that crowd towards the ends, as Chebyshev's do, comes close to the minimax polynomial.
    """
    with localcontext(Context(prec=decimals.DIGITS)):
        angles = (decimals.PI * (2 * k + 1) / (4 * _POINTS) for k in range(_POINTS))
        points = np.array([Decimal(low) + Decimal(high - low) * decimals.sin(angle) ** 2 for angle in angles])
        wanted, weights = np.array([goal(point) for point in points]).T
        error, total = wanted * weights, np.zeros(_MOST_TERMS, object)
        for degree, (values, coefficients) in enumerate(islice(_orthogonal(points, weights), _MOST_TERMS)):
            share = (error @ values) / (values @ values)
            error, total = error - share * values, total + share * coefficients
            if max(abs(error)) * 2**bits < 1:
                return tuple(map(float, total[: degree + 1]))
    raise AssertionError(f"no polynomial of {_MOST_TERMS} terms gives {bits} bits of {goal.__name__}")


def _orthogonal(points: _Decimals, weights: _Decimals) -> Iterator[tuple[_Decimals, _Decimals]]:
    """Yields orthogonal polynomials of rising degree, by their recurrence: weighted values, and coefficients."""
    values, coefficients = weights, np.array([1] + [0] * (_MOST_TERMS - 1), object)
    last_values, last_coefficients, last_norm = 0 * values, 0 * coefficients, 1
    while True:
        yield values, coefficients
        norm = values @ values
        centre, ratio = (points * values) @ values / norm, norm / last_norm
        next_values = (points - centre) * values - ratio * last_values
        next_coefficients = np.roll(coefficients, 1) - centre * coefficients - ratio * last_coefficients
        last_values, last_coefficients, last_norm = values, coefficients, norm
        values, coefficients = next_values, next_coefficients
