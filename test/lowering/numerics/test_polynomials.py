"""The fitting of polynomials, and the decimal functions that they are fitted to."""

import math
from decimal import Decimal, localcontext

import numpy as np
import pytest

from nibble.lowering.emit.numerics import decimals
from nibble.lowering.emit.numerics.polynomials import fit


def exponential(x):
    return x.exp(), 1 / x.exp()


@pytest.mark.parametrize("name", ["sin", "cos", "asin", "atan", "erf"])
@pytest.mark.parametrize("x", [1e-9, -0.3, 0.75])
def test_decimal_functions_agree_with_the_standard_library(name, x):
    assert float(getattr(decimals, name)(Decimal(x))) == pytest.approx(getattr(math, name)(x), rel=3e-16, abs=0)


def test_a_polynomial_is_its_own_fit():
    assert fit(lambda x: (3 - 2 * x + x**3 / 4, Decimal(1)), -1, 2, 54) == pytest.approx((3, -2, 0, 0.25), abs=1e-40)


@pytest.mark.parametrize("bits", [10, 25, 40])
def test_the_bound_holds_between_the_fitted_points_and_is_not_overshot(bits):
    x = np.linspace(-1, 1, 2001)
    error = np.abs(np.polynomial.polynomial.polyval(x, fit(exponential, -1, 1, bits)) / np.exp(x) - 1).max()
    assert 2.0 ** -(bits + 5) < error < 2.0**-bits


def test_a_fit_ignores_the_decimal_context_of_its_caller():
    with localcontext(prec=3):
        coarse = fit.__wrapped__(exponential, 0, 1, 54)
    assert coarse == fit(exponential, 0, 1, 54)
