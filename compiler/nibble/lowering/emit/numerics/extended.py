"""Numbers of half as much precision again as their format has, for the few steps that magnify an error."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from nibble.lowering.emit.numerics.floats import from_bits, to_bits
from nibble.lowering.emit.numerics.formats import FORMATS
from nibble.lowering.emit.ssa import Val, multiply_add


@dataclass(frozen=True)
class Extended:
    """The sum `head + tail`, not carried out. No step depends on whether `multiply_add` is fused."""

    head: Val
    tail: Val

    @staticmethod
    def of(x: Val) -> Extended:
        return Extended(x, x.like(-0.0))  # The zero that LLVM may drop from a sum.

    @staticmethod
    def constant(number: Fraction, like: Val) -> Extended:
        """Its head has half the format's bits, so that the product with a small whole number is exact."""
        unit = Fraction(2) ** (math.frexp(number)[1] - FORMATS[like.element].precision // 2)
        head = round(number / unit) * unit
        return Extended(like.like(float(head)), like.like(float(number - head)))

    def rounded(self) -> Val:
        return self.head + self.tail

    def plus_smaller(self, other: Extended) -> Extended:
        """Adds the other number, provided that this head is zero or has at least its exponent."""
        head = self.head + other.head
        lost = other.head - (head - self.head)
        return Extended(head, lost + (self.tail + other.tail))

    def __mul__(self, other: Extended) -> Extended:
        a, b = self._shortened(), other._shortened()
        return Extended(a.head * b.head, multiply_add(a.head, b.tail, a.tail * other.rounded()))

    def __truediv__(self, other: Extended) -> Extended:
        reciprocal = 1 / other.rounded()
        guess, divisor = _leading_half(self.rounded() * reciprocal), other._shortened()
        left_over = (self.head - guess * divisor.head) + (self.tail - guess * divisor.tail)
        return Extended(guess, left_over * reciprocal)

    def _shortened(self) -> Extended:
        """Splits a number anew, with a head so short that two such multiply exactly."""
        head = _leading_half(self.head)
        return Extended(head, (self.head - head) + self.tail)


def _leading_half(x: Val) -> Val:
    precision = FORMATS[x.element].precision
    return from_bits(to_bits(x) & -1 << precision - precision // 2)
