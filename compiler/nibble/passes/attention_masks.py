"""Recovers the range of keys that each query sees from a spelt-out mask, so that the kernel can skip the others.

A mask may be a constant table or compare positions; it may be added to the scores or select among them. Causal masks,
windows and lengths all come to a first key and an end. Whatever is not a range stays in the scores.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from math import inf

import numpy as np

from nibble.builders.basic import along, full, less, maximum, minimum, where
from nibble.builders.fused_attention import NO_END, FusedAttention
from nibble.graph import Array, ElementType, Module, Value, ops, reference
from nibble.graph.access import splat, through_views, under_views
from nibble.graph.index import Index, Point, variables
from nibble.graph.module import in_order, with_inputs
from nibble.graph.value import broadcast, literal, scalar
from nibble.passes.attention_scores import split_factor
from nibble.passes.constants import propagate_constant
from nibble.passes.rewriting import rewrite
from nibble.passes.simplify import simplify_algebra
from nibble_runtime.sizes import is_fixed

I64 = ElementType.I64

HUGE_PENALTY = -1e30
"""A finite penalty from here down absorbs any score, and gives its key no weight beside a key without it."""

MOST_DEPTH = 16
"""The most operators that are looked through."""


def split_mask(scores: Value, match: Callable[[Value], FusedAttention | None], has_sink: bool) -> FusedAttention | None:
    """Gives `match` of the scores, with as much of their mask as possible turned into limits."""
    if not has_sink and (found := _with_finite_penalty(scores, match)):
        return found
    splitter = _Splitter(scores.lens, -inf)
    if not (found := match(splitter.unmasked(scores, splitter.point))):
        return match(scores)
    first, end = splitter.limits()
    return replace(found, first=first, end=end)


def _with_finite_penalty(scores: Value, match: Callable[[Value], FusedAttention | None]) -> FusedAttention | None:
    """Takes out a huge finite penalty, if it is the only mask. A query that sees no key then weighs them all alike."""
    splitter = _Splitter(scores.lens, HUGE_PENALTY)
    rest = splitter.unmasked(scores, splitter.point)
    if len(splitter.penalties) != 1 or (penalty := splitter.penalties[0]) == -inf or not (found := match(rest)):
        return None
    if splat(found.bias) != 0 or not splat(found.keep) or found.terms:
        return None
    (first, end), sees_any = splitter.limits(), splitter.sees_any()
    if splat(sees_any):
        return replace(found, first=first, end=end)
    first, end = first and where(sees_any, first, 0), end and where(sees_any, end, scalar(scores.lens[-1], I64))
    bias = where(sees_any, 0, literal(penalty, ElementType.F32)).broadcast_to(scores.lens)
    return replace(found, first=first, end=end, bias=bias, keep=sees_any.broadcast_to(scores.lens))


def fold_mask_maxima(module: Module) -> Module:
    """Finds the queries that see no key from their limits, where the graph looks through the whole mask for them."""
    folded = []

    def maximum_of_mask(value: Value) -> Value | None:
        match value:
            case Value(ops.ReduceMax([axis]), [mask]) if axis == mask.rank - 1 > 0 and mask.type.is_float:
                splitter = _Splitter(mask.lens, -inf)
                if (number := splat(splitter.unmasked(mask, splitter.point))) is not None and splitter.penalties:
                    folded.append(value)
                    return where(splitter.sees_any(), full((), number, mask.type), -inf).broadcast_to(value.lens)
        return None

    module = rewrite(module, maximum_of_mask)
    return simplify_algebra(propagate_constant(module)) if folded else module


@dataclass
class _Splitter:
    """Takes apart a mask of these lengths. Each method is given a value with the point at which the mask reads it."""

    lens: tuple[int, ...]
    threshold: float
    """The highest penalty that hides a key."""
    firsts: list[Value] = field(default_factory=list)
    ends: list[Value] = field(default_factory=list)
    penalties: list[float] = field(default_factory=list)
    """The penalty of each mask that gave a limit."""

    def __post_init__(self) -> None:
        self.point = variables("i", self.lens)
        self.key, self.budget = self.point[-1], 16 * MOST_DEPTH

    def limits(self) -> tuple[Value | None, Value | None]:
        first = self._simplified(reduce(maximum, self.firsts), 0) if self.firsts else None
        return first, self._simplified(reduce(minimum, self.ends), self.lens[-1]) if self.ends else None

    def sees_any(self) -> Value:
        first = reduce(maximum, self.firsts, scalar(0, I64))
        seen = less(first, reduce(minimum, self.ends, scalar(self.lens[-1], I64)))
        data = _contents(seen)
        return seen if data is None else literal(True) if data.all() else literal(data)

    def _simplified(self, limit: Value, neutral: int) -> Value | None:
        """Folds a constant limit. One that moves on by a key for each query takes no memory."""
        if (data := _contents(limit)) is None or not is_fixed(*self.lens[-2:]):
            return limit
        (queries, keys), data = self.lens[-2:], data.clip(0, self.lens[-1])
        if (data == neutral).all():
            return None
        rows = data.reshape(-1, data.shape[-2] if data.ndim > 1 else 1)
        row = int(np.argmax((rows[0] > 0) & (rows[0] < keys)))
        start = int(rows[0, row]) - row
        if rows.shape[1] == queries and (rows == (np.arange(queries) + start).clip(0, keys)).all():
            return along(ops.Iota(start, queries)(), -2, len(self.lens))
        return literal(data)

    def _spend(self) -> bool:
        """Counts a step. A graph that uses values twice would otherwise take exponential time."""
        self.budget -= 1
        return self.budget > 0 and bool(self.key.terms)

    def unmasked(self, value: Value, point: Point) -> Value:
        """Gives scores or a bias that agrees with `value` within the limits, which it notes."""
        source, point = through_views(value, point)
        rest = self._unmasked(source, point) if self._spend() and source.type.is_float else source
        return value if rest is source else under_views(value, lambda _: rest)

    def _unmasked(self, x: Value, point: Point) -> Value:
        condition, *sides = _two_valued(x) or (x, 0.0, 0.0)
        for truth, (shown, hidden) in ((True, sides), (False, sides[::-1])):
            if hidden <= self.threshold < shown and (hidden == -inf or shown == 0):
                return self._select(x, condition, point, truth, shown, hidden)
        match x:
            case Value(ops.Literal(data)):
                return self._table(x, point, data)
            case Value(ops.Where(), [condition, a, b]):
                for truth, inner, penalty in ((True, a, splat(b)), (False, b, splat(a))):
                    if penalty is not None and penalty <= self.threshold:
                        return self._select(x, condition, point, truth, self.unmasked(inner, point), penalty)
            case Value(ops.Add(), inputs):
                a, b = (self.unmasked(operand, point) for operand in inputs)
                return b if splat(a) == 0 else a if splat(b) == 0 else with_inputs(x, (a, b))
            case Value(ops.Convert(), [inner]) if inner.type.is_float and min(x.type.size, inner.type.size) > 1:
                if self.threshold == -inf or x.type.size >= 4:  # A narrower type might make the penalty infinite.
                    inner = self.unmasked(inner, point)
                    return x.filled(0) if splat(inner) == 0 else with_inputs(x, [inner])
            case _ if self.threshold == -inf and (split := split_factor(x))[0] is not x and split[1] > 0:
                return with_inputs(x, (self.unmasked(y, point) if y is split[0] else y for y in x.inputs))
        return x

    def _select(
        self, x: Value, condition: Value, point: Point, truth: bool, shown: Value | float, penalty: float
    ) -> Value:
        """Simplifies an `x` that is `shown` where the condition is `truth`, and `penalty` elsewhere."""
        count = len(self.firsts) + len(self.ends)
        rest = self._unproved(condition, point, truth)
        if count < len(self.firsts) + len(self.ends):
            self.penalties.append(penalty)
        elif isinstance(shown, float) or shown in x.inputs:
            return x
        shown = shown if isinstance(shown, Value) else x.filled(shown)
        return ops.Where()(*broadcast(rest, *((shown, penalty) if truth else (penalty, shown)))) if rest else shown

    def _table(self, x: Value, point: Point, data: Array) -> Value:
        penalties = data[is_hidden := data <= np.float32(self.threshold)]
        if not penalties.size or (penalties != penalties[0]).any():
            return x
        if (is_exact := self._rows_of_table(~is_hidden, point)) is None:
            return x
        self.penalties.append(float(penalties[0]))
        return x.filled(0) if is_exact and not data[~is_hidden].any() else x

    def _rows_of_table(self, shown: Array, point: Point) -> bool | None:
        """Notes the range in each row of a table, and says whether those have no holes. None if there are no rows."""
        if not point or (shift := point[-1] - self.key).terms:
            return None
        first = shown.argmax(-1, keepdims=True)
        end = np.where(shown.any(-1, keepdims=True), shown.shape[-1] - shown[..., ::-1].argmax(-1, keepdims=True), 0)
        limits = [self._aligned(literal(x, I64), (*point[:-1], Index())) for x in (first, end)]
        if not (limits[0] and limits[1]):
            return None
        self.firsts.append(_minus(limits[0], scalar(shift.constant, I64)))
        self.ends.append(_minus(limits[1], scalar(shift.constant, I64)))
        return bool((shown.sum(-1, keepdims=True) == end - first).all())

    def _unproved(self, condition: Value, point: Point, truth: bool) -> Value | None:
        """Notes limits outside which `condition` is not `truth`. Gives what must still be tested within them."""
        x, point = through_views(condition, point)
        if not self._spend():
            return condition
        rest: Value | None = x
        match x:
            case Value(ops.Literal(data)):
                rest = None if self._rows_of_table(data.astype(bool) == truth, point) else x
            case Value(ops.Less() | ops.Greater(), [a, b]) if a.type in (I64, ElementType.I32):
                rest = (
                    None if self._comparison(*((a, b) if isinstance(x.op, ops.Less) else (b, a)), point, truth) else x
                )
            case Value(ops.LogicalAnd() | ops.LogicalOr(), inputs) if truth == isinstance(x.op, ops.LogicalAnd):
                parts = list(filter(None, (self._unproved(operand, point, truth) for operand in inputs)))
                rest = with_inputs(x, parts) if len(parts) == 2 else parts[0] if parts else None
            case _ if (found := _two_valued(x)) and found[0] is not x and bool(found[1]) != bool(found[2]):
                inner = self._unproved(found[0], point, truth == bool(found[1]))
                sides = x.filled(found[1]), x.filled(found[2])
                rest = inner and (x if inner is found[0] else ops.Where()(inner, *sides))
        return rest and (condition if rest is x else under_views(condition, lambda _: rest))

    def _comparison(self, a: Value, b: Value, point: Point, truth: bool) -> bool:
        """Notes the limit within which `a < b` is `truth`, if one side counts the keys."""
        left, right = self._linear(a, point), self._linear(b, point)
        if not (left and right) or abs(slope := left[0] - right[0]) != 1:
            return False
        # `key + x < y` holds below `y - x`, and `x < key + y` from `x - y + 1` on.
        limit = _minus(right[1], left[1]) if slope == 1 else minimum(_minus(left[1], right[1]), NO_END - 1) + 1
        (self.ends if truth == (slope == 1) else self.firsts).append(limit)
        return True

    def _linear(self, value: Value, point: Point) -> tuple[int, Value] | None:
        """Writes an integer as `slope * key + rest`, where `rest` is an i64 that broadcasts over the keys."""
        x, point = through_views(value, point)
        if not any(self.key.variables & index.variables for index in point):
            return (0, rest.convert(I64)) if (rest := self._aligned(x, point)) else None
        if not self._spend():
            return None
        match x:
            case Value(ops.Iota(start)) if not (shift := point[0] - self.key).terms:
                return 1, scalar(start + shift.constant, I64)
            case Value(ops.Literal(data)) if x.lens[-1] > 1 and not (shift := point[-1] - self.key).terms:
                slope = int(data.flat[1]) - int(data.flat[0])
                starts = data.astype(np.int64) - slope * np.arange(data.shape[-1])
                rest = self._aligned(literal(starts[..., :1]), (*point[:-1], Index()))
                if rest and (starts == starts[..., :1]).all():
                    return slope, _minus(rest, scalar(-slope * shift.constant, I64))
            case Value(ops.Convert(), [inner]) if {x.type, inner.type} <= {I64, ElementType.I32}:
                return self._linear(inner, point)
            case Value(ops.Add() | ops.Sub() as op, inputs):
                a, b = (self._linear(operand, point) for operand in inputs)
                if a and b:
                    return (a[0] + b[0], a[1] + b[1]) if isinstance(op, ops.Add) else (a[0] - b[0], _minus(a[1], b[1]))
        return None

    def _aligned(self, x: Value, point: Point) -> Value | None:
        """Views `x` so that it broadcasts to the mask, if each index of `point` follows one axis, and in order."""
        lens, last = [1] * len(self.lens), -1
        for axis, index in enumerate(point):
            follows = [i for i, own in enumerate(self.point[:-1]) if own.terms and own.terms == index.terms]
            if index.terms and not (follows and follows[0] > last):
                return None
            if follows:
                last = follows[0]
                lens[last] = self.lens[last]
            x = x.slice(axis, index.constant, index.constant + (lens[last] if follows else 1))
        return x.reshape(lens)


def _minus(a: Value, b: Value) -> Value:
    return a if splat(b) == 0 else a - b


def _two_valued(x: Value, reach: int = MOST_DEPTH) -> tuple[Value, float, float] | None:
    """Reads `x` as `where(condition, a, b)` for two numbers. The condition has the lengths of `x`."""
    varying = [operand for operand in dict.fromkeys(x.inputs) if splat(operand) is None]
    is_truth = x.type is ElementType.BOOL or isinstance(x.op, ops.Less | ops.Greater)
    match x:
        case Value(ops.View() as view, [inner]) if reach and (found := _two_valued(inner, reach - 1)):
            return x if found[0] is inner else view(found[0]), *found[1:]
        case Value(ops.Elementwise()) if reach and len(varying) == 1 and (found := _two_valued(varying[0], reach - 1)):
            sides = [literal(np.array(found[1:] if y in varying else [splat(y)] * 2), y.type) for y in x.inputs]
            [(a, b)] = reference.evaluate([x.op(*sides)])
            return found[0], float(a), float(b)
    return (x, 1.0, 0.0) if is_truth else None


def _contents(x: Value) -> Array | None:
    is_constant = not any(y.symbols or isinstance(y.op, ops.Parameter) for y in in_order([x]))
    return reference.evaluate([x])[0] if is_constant else None
