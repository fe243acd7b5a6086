"""The operands of `masked_attention` by name, and its meaning in plain operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from math import inf

from nibble.builders.basic import at_least_f32, concat, equal, less, maximum, pick, positions, where
from nibble.builders.reductions import log_sum_exp
from nibble.graph import ElementType, Value, ops
from nibble.graph.access import splat
from nibble.graph.value import literal

NO_END = (1 << 63) - 1
_NEUTRAL = ((0, ElementType.I64), (NO_END, ElementType.I64), (-inf, ElementType.F32))
"""The `first`, the `end` and the `sink` that change nothing."""


@dataclass(frozen=True)
class FusedAttention:
    """An attention operator with its inputs. `first`, `end` and `sink` broadcast to one element for each query."""

    op: ops.Attention
    q: Value
    k: Value
    v: Value
    bias: Value
    keep: Value
    first: Value | None = None
    end: Value | None = None
    sink: Value | None = None
    terms: tuple[Value, ...] = ()

    @staticmethod
    def of(value: Value) -> FusedAttention:
        assert isinstance(value.op, ops.Attention)
        q, k, v, bias, keep, *rest = value.inputs
        given = [None if splat(x) == number else x for x, (number, _) in zip(rest, _NEUTRAL, strict=False)]
        first, end, sink = given or (None, None, None)
        return FusedAttention(value.op, q, k, v, bias, keep, first, end, sink, tuple(rest[3:]))

    @property
    def per_query(self) -> tuple[Value, ...]:
        """`first`, `end` and `sink` at their full lengths, whether or not they are given."""
        pairs = zip((self.first, self.end, self.sink), _NEUTRAL, strict=True)
        return tuple((x or literal(*neutral)).broadcast_to((*self.q.lens[:-1], 1)) for x, neutral in pairs)

    @property
    def is_limited(self) -> bool:
        return bool(self.first or self.end)

    def value(self) -> Value:
        rest = (*self.per_query, *self.terms) if self.is_limited or self.sink or self.terms else ()
        return self.op(self.q, self.k, self.v, self.bias, self.keep, *rest)

    def with_rows(self, view: Callable[[Value], Value]) -> FusedAttention:
        """The same with a view of every operand whose rows are the queries."""
        pairs = zip((self.first, self.end, self.sink), self.per_query, strict=True)
        first, end, sink = (given and view(x) for given, x in pairs)
        q, bias, keep, *terms = map(view, (self.q, self.bias, self.keep, *self.terms))
        return replace(self, q=q, bias=bias, keep=keep, first=first, end=end, sink=sink, terms=tuple(terms))

    def scores(self, product: Value) -> Value:
        """The scores before the limits apply, from `q · k` in f32."""
        arguments = [product * self.op.scale, *self.terms]
        scores = self.op.score(
            arguments, product.filled, lambda op, xs: xs[0].convert(ElementType.F32) if _converts(op) else op(*xs)
        )
        scores = scores if splat(self.bias) == 0 else scores + self.bias
        return scores if splat(self.keep) else ops.Where()(self.keep, scores, self.bias)

    def spelt_out(self, widen: Callable[[Value], Value] = lambda x: x) -> Value:
        """The same result from two products and a softmax. The second product takes `widen(v)`."""
        scores = self.scores(ops.Dot()(at_least_f32(self.q), at_least_f32(self.k)).convert(ElementType.F32))
        keys, count = positions(scores.lens, -1) if self.is_limited else scores, scores.lens[-1]
        scores = where(less(keys, self.first), -inf, scores) if self.first else scores
        scores = where(less(keys, self.end), scores, -inf) if self.end else scores
        scores = concat([scores, self.per_query[2]], -1) if self.sink else scores
        if isinstance(self.op, ops.AttentionLse):
            return log_sum_exp(scores, (scores.rank - 1,))
        v = at_least_f32(self.v) if self.op.partial else widen(self.v)
        weights = ops.Softmax(-1)(scores).slice(-1, 0, count).convert(v.type)
        return ops.Dot()(weights, v).convert(ElementType.F32 if self.op.partial else self.v.type)


def _converts(op: ops.Elementwise) -> bool:
    return isinstance(op, ops.Convert)


def merged_parts(outputs: Value, lse: Value) -> Value:
    """Spells `merge_attention` with no reduction, so that a kernel has the loads of all the parts in flight at once."""
    sums, totals = ([pick(x, 0, part) for part in range(x.lens[0])] for x in (outputs, lse))
    largest = reduce(maximum, totals)
    weights = [ops.Exp()(x - largest) for x in totals]
    shares = [where(equal(x, -inf), 0, y) * weight for x, y, weight in zip(totals, sums, weights, strict=True)]
    return reduce(Value.__add__, shares) * (1 / reduce(Value.__add__, weights))
