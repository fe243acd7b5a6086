"""Attention masks, as biases that broadcast to scores of `[batch, heads, queries, keys]`."""

from math import inf

from nibble.builders.arguments import require
from nibble.builders.basic import along, at_least_f32, equal, iota, less, where
from nibble.graph import ElementType, Value, ops


def per_batch(counts: Value) -> Value:
    """One integer for each sequence of the batch, ready to broadcast to the scores."""
    require(counts.type.is_integer, f"lengths and positions must be integers, not {counts.type}")
    return along(counts.convert(ElementType.I64), 0, 4)


def query_positions(count: int, first: Value | int = 0) -> Value:
    """The position of each of `count` queries among the keys, the first query being at `first`."""
    return along(iota(count), 2, 4) + first


def key_positions(count: int) -> Value:
    return along(iota(count), 3, 4)


def mask_out(hidden: Value, bias: Value | None = None, penalty: float = -inf) -> Value:
    """`bias`, or zeros, but with `penalty` wherever a key is `hidden` from a query."""
    return where(hidden, penalty, bias or hidden.convert(ElementType.F32).filled(0))


def window_mask(
    queries: Value, keys: Value, bias: Value | None = None, *, before: int = -1, after: int = 0
) -> Value | None:
    """`bias` with a causal or sliding-window mask, from the positions of the queries and of the keys.

    A query attends to the keys up to `before` positions before it and `after` positions after it; -1 is no limit.
    """
    if before >= 0:
        bias = mask_out(less(keys, queries - before), bias)
    return mask_out(less(queries + after, keys), bias) if after >= 0 else bias


def additive_mask(mask: Value) -> Value:
    """`mask` as a bias in f32 or wider. A boolean mask is true where a query may attend to a key."""
    if mask.type is ElementType.BOOL:
        return mask_out(ops.Not()(mask))
    return at_least_f32(mask) if mask.type.is_float else mask.convert(ElementType.F32)


def fully_masked(bias: Value) -> Value:
    """Whether each query has all its keys masked out, which makes its softmax NaN."""
    return equal(ops.ReduceMax((-1,))(bias), -inf)
