"""Elementwise functions and comparisons that the graph has no single operator for."""

from nibble.builders.basic import at_least_f32, either, equal, less, where
from nibble.graph import Value, ops


def log1p(x: Value) -> Value:
    """`log(1 + x)`. Near 0 the sum would round `x` away, so there it is `2 atanh(x / (x + 2))`."""
    wide = at_least_f32(x)
    near_zero = 2 * ops.Atanh()(wide / (wide + 2))
    return where(less(ops.Abs()(wide), 0.5), near_zero, ops.Log()(wide + 1)).convert(x.type)


def expm1(x: Value) -> Value:
    """`exp(x) - 1`. Near 0 the subtraction would cancel, so there it is `2t / (1 - t)` with `t = tanh(x / 2)`."""
    wide = at_least_f32(x)
    t = ops.Tanh()(wide * 0.5)
    return where(less(ops.Abs()(wide), 0.5), 2 * t / (1 - t), ops.Exp()(wide) - 1).convert(x.type)


def bitwise_not(x: Value) -> Value:
    return ops.BitwiseXor()(x, x.filled(-1))


def greater(a: Value, b: Value) -> Value:
    return less(b, a)


def less_or_equal(a: Value, b: Value) -> Value:
    return either(less(a, b), equal(a, b))


def greater_or_equal(a: Value, b: Value) -> Value:
    return less_or_equal(b, a)
