"""Floating-point operations that NumPy lacks, or defines otherwise than the hardware."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from nibble_runtime.emulator.access import Array
from nibble_runtime.emulator.isa.operands import F16, F32, F64, U16, DType, unsigned


def fma(a: Array, b: Array, c: Array) -> Array:
    """Computes a * b + c, rounded once."""
    if a.dtype == F64:
        return _libm_fma()(a, b, c).astype(F64)
    return fma_to_odd(a, b, c).astype(a.dtype)


def fma_to_odd(a: Array, b: Array, c: Array) -> Array:
    """Computes a * b + c of f32 or f16 in f64, rounded to odd: rounding that again is the same as rounding once."""
    product, addend = a.astype(F64) * b, c.astype(F64)
    total = product + addend
    share = total - product
    error = (product - (total - share)) + (addend - share)
    inexact = np.abs(error) > 0
    rounded_away = inexact & (np.signbit(error) != np.signbit(total))
    return (total.view(np.int64) - rounded_away | inexact).view(F64)


def unfused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """Computes a * b + c, rounding twice and flushing subnormals."""
    return flushing_add(flush(a) * flush(b), c)


def flushing_add(a: Array, b: Array) -> Array:
    return flush(flush(a) + flush(b))


@cache
def _libm_fma() -> np.ufunc:
    signature = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)
    return np.frompyfunc(signature(("fma", ctypes.CDLL(None))), 3, 1)


def min_number(a: Array, b: Array) -> Array:
    """The smaller of two numbers, with -0 below +0; a NaN loses."""
    return np.where((a < b) | np.isnan(b) | (a == b) & np.signbit(a), a, b)


def max_number(a: Array, b: Array) -> Array:
    return np.where((a > b) | np.isnan(b) | (a == b) & np.signbit(b), a, b)


def in_ieee_mode(extreme: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Adapts `min_number` or `max_number` to the IEEE mode, in which a signalling NaN wins, and turns quiet."""

    def function(a: Array, b: Array) -> Array:
        result, quiet = extreme(a, b), 1 << np.finfo(a.dtype).nmant - 1
        for x in (b, a):
            if (is_nan := np.isnan(x)).any():
                bits = x.view(unsigned(x.dtype))
                result = np.where(is_nan & (bits & quiet == 0), (bits | quiet).view(x.dtype), result)
        return result

    return function


def minimum(a: Array, b: Array) -> Array:
    """The smaller of two numbers, with -0 below +0; a NaN wins."""
    return np.where((a < b) | np.isnan(a) | (a == b) & np.signbit(a), a, b)


def maximum(a: Array, b: Array) -> Array:
    return np.where((a > b) | np.isnan(a) | (a == b) & np.signbit(b), a, b)


def median(a: Array, b: Array, c: Array, least: Callable[[Array, Array], Array] = min_number) -> Array:
    """The median of three numbers, or with a NaN among them the `least`."""
    low, high = min_number(a, b), max_number(a, b)
    any_nan = np.isnan(a) | np.isnan(b) | np.isnan(c)
    return np.where(any_nan, least(least(a, b), c), max_number(low, min_number(high, c)))


def fraction(a: Array) -> Array:
    return np.minimum(a - np.floor(a), np.nextafter(a.dtype.type(1), a.dtype.type(0)))


def saturate(a: Array) -> Array:
    """Applies the `clamp` modifier: into [0, 1], with NaN as 0."""
    return np.where(a > 0, np.minimum(a, 1), 0)


def to_integer(a: Array, dtype: DType) -> Array:
    """Converts to an integer type, truncating and saturating, with NaN as 0."""
    limits = np.iinfo(dtype)
    return np.where(np.isnan(a), 0, np.clip(a.astype(F64), limits.min, limits.max)).astype(dtype)


def to_half_toward_zero(a: Array) -> Array:
    nearest = a.astype(F16)
    return (nearest.view(U16) - (np.abs(nearest) > np.abs(a))).view(F16)


def transcendental(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Wraps a function to flush f32 subnormals as the hardware does. It rounds correctly; chips may be an ulp off."""
    return lambda a: flush(function(flush(a).astype(F64)).astype(a.dtype))


def flush(a: Array) -> Array:
    """Flushes f32 subnormals to zeros of the same sign. Other types are left alone."""
    return np.where(_is_tiny(a), a * 0, a) if a.dtype == F32 else a


def _is_tiny(a: Array, dtype: DType | None = None) -> Array:
    return np.abs(a) < np.finfo(dtype or a.dtype).smallest_normal


def _exponent(a: Array) -> Array:
    """The biased exponent field."""
    info = np.finfo(a.dtype)
    return (a.view(unsigned(a.dtype)) >> info.nmant).astype(np.int32) & (1 << info.nexp) - 1


def is_in_class(a: Array, classes: Array) -> Array:
    """Tests class bits 0 to 9: signalling and quiet NaN, then -infinity, normal, subnormal, zero, on to +infinity."""
    magnitude = (a != 0).astype(np.uint8) + ~_is_tiny(a) + np.isinf(a)
    quiet = (a.view(unsigned(a.dtype)) >> np.finfo(a.dtype).nmant - 1 & 1).astype(np.uint8)
    return classes >> np.where(np.isnan(a), quiet, np.where(np.signbit(a), 5 - magnitude, 6 + magnitude)) & 1 != 0


# Division is a Newton iteration between these three steps, which keep it clear of subnormals and overflow.
_DIVISION_SHIFT = {F32: 64, F64: 128}
_LARGE_QUOTIENT = {F32: 96, F64: 768}


def division_scale(value: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    """Scales `value`, one of the other two, as `v_div_scale` does, and says whether the quotient needs scaling back."""
    dtype = value.dtype
    large = _exponent(numerator) - _exponent(denominator) >= _LARGE_QUOTIENT[dtype]
    tiny_reciprocal = _is_tiny(1 / denominator.astype(np.longdouble), dtype)
    tiny_quotient = _is_tiny(numerator.astype(np.longdouble) / denominator, dtype)
    is_denominator, is_numerator = (value == denominator).astype(int), (value == numerator).astype(int)
    conditions, directions, flags = zip(
        (large, is_denominator, True),
        (_is_tiny(denominator), 1, False),
        (tiny_reciprocal & tiny_quotient, -is_denominator, True),
        (tiny_reciprocal, -1, False),
        (tiny_quotient, is_numerator, True),
        (_exponent(numerator) <= np.finfo(dtype).nmant + 1, 1, False),
        strict=True,
    )
    scaled = np.ldexp(value, np.select(conditions, directions, 0) * _DIVISION_SHIFT[dtype])
    return np.where((numerator == 0) | (denominator == 0), np.nan, scaled), np.select(conditions, flags, False)


def division_fma(a: Array, b: Array, quotient: Array, scale_back: Array) -> Array:
    plain = fma(a, b, quotient)
    if not scale_back.any():
        return plain
    shift = np.where(np.abs(quotient) >= 2, 1, -1) * _DIVISION_SHIFT[a.dtype]
    # A subnormal result must be rounded after scaling, from more bits than `plain` has.
    wide = fma_to_odd(a, b, quotient) if a.dtype == F32 else a.astype(np.longdouble) * b + quotient
    scaled = np.ldexp(plain, shift)
    return np.where(scale_back, np.where(_is_tiny(scaled), np.ldexp(wide, shift).astype(a.dtype), scaled), plain)


def division_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    """Computes `v_div_fixup`: `quotient`, but for special cases, where IEEE division gives the hardware's answer."""
    exact = numerator / denominator
    ordinary = np.isfinite(exact) & (exact != 0)
    return np.where(ordinary, np.copysign(quotient, exact), exact)
