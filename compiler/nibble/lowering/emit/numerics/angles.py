"""Reduction of an angle of any size, by the method of Payne and Hanek.

An angle is an integer times a power of two. In its product with 2/π, the early bits of 2/π give only whole turns and
the late ones are too small to matter. So the exponent picks three words of 2/π, and the integer multiplies those.
A word is as wide as the float, and lists of words start with the least significant.
"""

import math
from fractions import Fraction
from itertools import pairwise

from mlir.dialects import arith

from nibble.lowering.emit.numerics import decimals
from nibble.lowering.emit.numerics.extended import Extended
from nibble.lowering.emit.numerics.floats import significand_and_exponent, to_float
from nibble.lowering.emit.numerics.formats import FORMATS, Format
from nibble.lowering.emit.ssa import Val, select

_WORDS = 3


def reduce_angle(angle: Val) -> tuple[Val, Val]:
    """Reduces `angle >= 0` to a float within ±π/4 and the quadrant to add to it. Infinity gives NaN."""
    significand, exponent = significand_and_exponent(angle)
    low, high = _top_of_product(significand, _quadrants_per_unit(exponent, FORMATS[angle.element]))
    point = angle.bits - 2
    quadrant = high + (1 << point - 1) >> point
    offset = _as_extended(low, high - (quadrant << point))
    rest = (offset * Extended.constant(decimals.HALF_PI / 2**point, angle)).rounded()
    is_small = angle < math.pi / 4
    return select(is_small, angle, select(angle < math.inf, rest, math.nan)), select(is_small, 0, quadrant)


def _quadrants_per_unit(exponent: Val, format: Format) -> list[Val]:
    """Computes `2**exponent * 2/π` modulo 4, with two bits before the point, for angles of a half or more."""
    width, largest = format.bits, format.bias - format.mantissa_bits
    table = int(Fraction(2) ** (largest + _WORDS * width - 2) / decimals.HALF_PI)
    shift = largest - exponent
    # Whole words are shifted out first, with a round of selects for each bit of their number.
    rounds = ((format.bias + 1) // width).bit_length()
    words = [exponent.like((table >> width * k) % 2**width) for k in range(_WORDS + 2**rounds)]
    for step in (2**bit for bit in reversed(range(rounds))):
        stays = (shift & step * width).equals(0)
        words = [select(stays, word, further) for word, further in zip(words, words[step:], strict=False)]
    within = shift & width - 1
    return [word >> within | above << 1 << width - 1 - within for word, above in pairwise(words)]


def _top_of_product(factor: Val, words: list[Val]) -> tuple[Val, Val]:
    """Computes the second and third words of the product."""
    first, second = (arith.MulUIExtendedOp(factor.ir, word.ir) for word in words[:2])
    low = Val(first.high) + Val(second.low)
    carry = low.compare("ult", Val(second.low)).cast(factor.element)
    return low, factor * words[2] + Val(second.high) + carry


def _as_extended(low: Val, high: Val) -> Extended:
    """Converts two words in two's complement, with the point between them, to extended precision."""
    width = high.bits
    # Were `low` read as unsigned, it would cancel with a `high` of -1.
    high += low >> width - 1
    # Both halves of `high` convert exactly. They are signed for the same reason.
    lower = (high << width // 2).shift_right_signed(width // 2)
    upper, middle = (Extended.of(to_float(part)) for part in (high - lower, lower))
    return upper.plus_smaller(middle).plus_smaller(Extended.of(to_float(low) * 2.0**-width))
