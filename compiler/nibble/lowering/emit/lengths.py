"""Computes symbolic lengths inside a kernel, from the values of its symbols."""

from collections.abc import Mapping
from functools import reduce

from mlir.dialects import arith

from nibble.lowering.emit.ssa import Val, binary, constant, select
from nibble_runtime.sizes import Size, Symbol, maximum, proved
from nibble_runtime.sizes.algebra import Factor


def emit_size(length: int, symbols: Mapping[str, Val]) -> Val:
    """Emits a length as an `index`. It depends on no loop, so LLVM computes it once."""
    if not isinstance(length, Size):
        return constant(length, "index")
    products = ([constant(k, "index"), *(_factor(x, symbols) for x in monomial)] for monomial, k in length.terms)
    return reduce(Val.__add__, (reduce(Val.__mul__, factors) for factors in products))


def _factor(factor: Factor, symbols: Mapping[str, Val]) -> Val:
    if isinstance(factor, Symbol):
        return symbols[factor.name]
    a, b = emit_size(factor.a, symbols), emit_size(factor.b, symbols)
    if factor.name != "//":
        return binary(arith.minsi if factor.name == "min" else arith.maxsi, a, b)
    divisor = emit_size(maximum(abs(factor.b), 1), symbols)
    if not (is_natural := proved(factor.b >= 0)):  # a // b = -a // -b
        a, b = select(b < 0, a * -1, a), emit_size(abs(factor.b), symbols)
    if is_natural and proved(factor.a >= 0):
        quotient = binary(arith.divui, a, divisor)
    else:  # For a negative `a`, a // b = ~(~a // b).
        sign = select(a < 0, a.like(-1), 0)
        quotient = binary(arith.divui, a ^ sign, divisor) ^ sign
    return quotient if proved(factor.b > 0) else select(b > 0, quotient, 0)
