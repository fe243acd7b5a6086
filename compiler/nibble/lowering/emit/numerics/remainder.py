"""The exact remainder of two floats."""

import math
from functools import reduce

from mlir import ir
from mlir.dialects import scf

from nibble.lowering.emit.numerics import floats
from nibble.lowering.emit.numerics.formats import FORMATS
from nibble.lowering.emit.ssa import Val, constant, maximum, minimum, select, unify


def fmod(x: Val, y: Val) -> Val:
    """Computes C's `fmod`: the result has the sign of `x`."""
    x, y = unify(x, y)
    (dividend, high), (divisor, low) = floats.significand_and_exponent(x), _normalized(y)
    rest = _shifted_remainder(dividend, high - low, divisor)
    result = select(abs(x) < abs(y), x, floats.copysign(floats.scale(floats.to_float(rest), low), x))
    return select((abs(x) < math.inf) & (abs(y) > 0), result, math.nan)


def _normalized(x: Val) -> tuple[Val, Val]:
    """Splits as `significand_and_exponent` does, but gives even a subnormal's significand its leading one."""
    short, exponent = floats.significand_and_exponent(x)
    significand, correction = floats.significand_and_exponent(floats.to_float(short))
    return significand, exponent + correction


def _shifted_remainder(dividend: Val, shift: Val, divisor: Val) -> Val:
    """Computes `(dividend << shift) % divisor` by long division, until every lane is done.

    A digit of the quotient is estimated in floating point, and is short enough to be off by less than one. What is
    left over is then smaller than the divisor, so it comes out exactly although the products wrap.
    """
    reciprocal = 1 / floats.to_float(divisor)
    digit_bits = constant(FORMATS[reciprocal.element].precision - 4, shift.element)
    longest = reduce(maximum, (shift[lane] for lane in range(shift.lanes or 1)))
    loop = scf.ForOp(longest.like(0).ir, (longest + 1).ir, digit_bits.ir, [dividend.ir])
    with ir.InsertionPoint(loop.body):
        rest = Val(loop.inner_iter_args[0])
        bits = minimum(maximum(shift - Val(loop.induction_variable), 0), digit_bits)
        _, digit = floats.nearest_whole(floats.to_float(rest) * floats.power_of_two(bits) * reciprocal)
        scf.YieldOp([((rest << bits) - digit * divisor).ir])
    rest = Val(loop.results[0])
    return select(rest < 0, rest + divisor, rest)
