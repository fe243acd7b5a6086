"""Exact operations on an f32 or f64: taking it apart, and putting it together."""

import math

from nibble.lowering.emit.numerics.formats import FORMATS
from nibble.lowering.emit.ssa import Val, intrinsic, maximum, minimum, multiply_add, select


def to_bits(x: Val) -> Val:
    return x.bitcast(f"i{x.bits}")


def from_bits(bits: Val) -> Val:
    return bits.bitcast(f"f{bits.bits}")


def to_float(integer: Val) -> Val:
    """Converts a signed integer to the float of its width."""
    return integer.cast(f"f{integer.bits}", signed=True)


def copysign(magnitude: Val, sign: Val) -> Val:
    return intrinsic("llvm.copysign", magnitude, sign)


def sqrt(x: Val) -> Val:
    return intrinsic("llvm.sqrt", x)


def clamp(x: Val, limit: float) -> Val:
    """Holds `x` between `-limit` and `limit`. NaN stays."""
    return minimum(maximum(x, -limit), limit)


def nearest_whole(x: Val, factor: float = 1) -> tuple[Val, Val]:
    """Rounds a small `x * factor`, to a float and to an integer. Unlike a cast, this is defined on NaN."""
    anchor = x.like(1.5 * 2 ** FORMATS[x.element].mantissa_bits)  # Its last place is 1.
    anchored = multiply_add(x, factor, anchor)
    return anchored - anchor, to_bits(anchored) - to_bits(anchor)


def power_of_two(exponent: Val) -> Val:
    """Builds `2**exponent`, for the exponents of normal numbers. The one below them gives zero."""
    format = FORMATS[f"f{exponent.bits}"]
    return from_bits(exponent + format.bias << format.mantissa_bits)


def scale(x: Val, exponent: Val) -> Val:
    """Computes `x * 2**exponent`, for an exponent of up to twice the bias either way."""
    half = exponent.shift_right_signed(1)
    return x * power_of_two(half) * power_of_two(exponent - half)


def split_around_one(x: Val) -> tuple[Val, Val]:
    """Finds the floats `m` and `e` for which a positive, finite `x` is `m * 2**e`, with `m` between √½ and √2."""
    format = FORMATS[x.element]
    is_subnormal = x < format.smallest_normal
    normal = select(is_subnormal, x * 2.0**format.precision, x)
    lowest = to_bits(x.like(math.sqrt(0.5)))
    above = to_bits(normal) - lowest
    exponent = to_float(above.shift_right_signed(format.mantissa_bits))
    mantissa = from_bits((above & format.mantissa_mask) + lowest)
    return mantissa, select(is_subnormal, exponent - format.precision, exponent)


def significand_and_exponent(x: Val) -> tuple[Val, Val]:
    """Finds the integers for which `abs(x)` is `significand * 2**exponent`, the exponent of the last place."""
    format = FORMATS[x.element]
    bits = to_bits(abs(x))
    binade = maximum(bits >> format.mantissa_bits, 1) - 1
    return bits - (binade << format.mantissa_bits), binade + (1 - format.bias - format.mantissa_bits)
