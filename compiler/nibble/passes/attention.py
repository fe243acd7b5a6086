"""Finds attention among products and softmaxes, so that the scores need never be stored."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nibble.builders.reductions import log_sum_exp
from nibble.graph import ElementType, Module, Value, ops
from nibble.graph.access import beneath_views, splat, under_views
from nibble.graph.value import broadcast, literal
from nibble.passes.log_sum_exp import Element, join_log_sum_exp, scores_element
from nibble.passes.rewriting import rewrite
from nibble.passes.scores import LONGEST_CHAIN, in_f32
from nibble_runtime.sizes import is_fixed, proved

WIDEST_HEAD = 128
"""The widest head that the attention kernel takes, as a head must fit in a wave's registers."""


class Scores(NamedTuple):
    """Attention's scores: `q · k * scale + bias` where `keep` holds, and `bias` elsewhere."""

    q: Value
    k: Value
    scale: float
    bias: Value
    keep: Value


def fuse_attention(module: Module, types: tuple[ElementType, ...] = (ElementType.F16, ElementType.F32)) -> Module:
    """Fuses attention on operands of `types`. Scales are gathered and scores stay in f32, which needs `fast_math`."""
    attentions: dict[Element, Value] = {}
    module = rewrite(module, join_softmax, partial(join_attention, types, attentions), partial(split_attention, types))
    return rewrite(module, partial(join_log_sum_exp, attentions)) if attentions else module


def split_attention(types: tuple[ElementType, ...], value: Value) -> Value | None:
    """Spells out attention that was fused for another target, if this one has no kernel for it."""
    match value:
        case Value(ops.Attention(scale), [q, k, v, bias, keep]) if v.type not in types:
            scores = ops.Where()(keep, ops.Dot()(in_f32(q), in_f32(k)).convert(bias.type) * scale + bias, bias)
            if isinstance(value.op, ops.AttentionLse):
                return log_sum_exp(scores, (scores.rank - 1,))
            return ops.Dot()(ops.Softmax(-1)(scores).convert(v.type), v)
    return None


def join_softmax(value: Value) -> Value | None:
    """Makes one softmax of its steps, as MIGraphX hands them to rocMLIR: a division, or a product with a reciprocal."""
    match value:
        case Value(ops.Div() | ops.Mul(), [Value(ops.Exp(), [Value(ops.Sub(), [x, largest])]) as weights, total]):
            total = _unbroadcast(total)
            if isinstance(value.op, ops.Mul):
                if not isinstance(total.op, ops.Recip):
                    return None
                total = _unbroadcast(total.inputs[0])
            match _unbroadcast(largest), total:
                case Value(ops.ReduceMax([axis]), [a]), Value(ops.ReduceSum(axes), [b]) if axes == (axis,):
                    return ops.Softmax(axis)(x) if (a, b) == (x, weights) else None
    return None


def _unbroadcast(value: Value) -> Value:
    return value.inputs[0] if isinstance(value.op, ops.Multibroadcast) else value


def _unconverted(value: Value) -> Value:
    """Looks through conversions among floats of 16 bits or more. They only round, which the kernel does less often."""
    while isinstance(value.op, ops.Convert) and all(
        x.type.is_float and x.type.size > 1 for x in (value, *value.inputs)
    ):
        [value] = value.inputs
    return value


def join_attention(types: tuple[ElementType, ...], attentions: dict[Element, Value], value: Value) -> Value | None:
    """Makes a `masked_attention` of a product with a softmax, and notes it in `attentions` under its scores."""
    if not isinstance(value.op, ops.Dot) or value.type not in types:
        return None
    weights, v = value.inputs
    match _unconverted(weights):
        case Value(ops.Softmax(axis), [x]) if axis == x.rank - 1 and (scores := _scores(x, LONGEST_CHAIN)):
            q, k = _narrowed(scores.q, v.type), _narrowed(scores.k, v.type)
            if q and k and _suits_kernel(q, v):
                attention = ops.Attention(scores.scale)(q, k, v, scores.bias, scores.keep)
                attentions[scores_element(x)] = attention
                return attention
    return None


def _suits_kernel(q: Value, v: Value) -> bool:
    """Whether the heads are fixed and narrow enough, and there is a key wherever there is a query."""
    (queries, depth), (keys, width) = q.lens[-2:], v.lens[-2:]
    has_keys = proved(keys > 0) or proved(keys >= queries)
    return is_fixed(depth, width) and max(depth, width) <= WIDEST_HEAD and has_keys and bool(q.shape.elements)


def _narrowed(x: Value, type: ElementType) -> Value | None:
    """Gives `x` in `type`, if it has that type or was widened from it, as operands are to keep the scores in f32."""
    match beneath_views(x):
        case _ if x.type is type:
            return x
        case Value(ops.Convert(ElementType.F32), [source]) if source.type is type:
            return under_views(x, lambda _: source)
        case Value(ops.Literal(data, ElementType.F32)):  # Constant folding has done the widening.
            with np.errstate(over="ignore"):
                narrow = data.astype(type.dtype)
            return under_views(x, lambda _: literal(narrow, type)) if np.array_equal(narrow, data) else None
    return None


def _factor(value: Value) -> tuple[Value, float]:
    """Splits `value` into another value and a constant factor that is neither tiny nor huge."""
    match value:
        case Value(ops.Mul() | ops.Div(), [x, y]) if 1e-6 < abs(number := splat(y) or 0) < 1e6:
            return x, number if isinstance(value.op, ops.Mul) else 1 / number
        case Value(ops.Mul(), [y, x]) if 1e-6 < abs(number := splat(y) or 0) < 1e6:
            return x, number
    return value, 1.0


def _scores(value: Value, reach: int) -> Scores | None:
    def wide(x: Value) -> Value:
        return under_views(x, lambda source: source.convert(ElementType.F32))

    if not reach:
        return None
    x, factor = _factor(value := _unconverted(value))
    if x is not value:
        found = _scores(x, reach - 1)
        return found and found._replace(
            scale=found.scale * factor, bias=found.bias if splat(found.bias) == 0 else found.bias * factor
        )
    match value:
        case Value(ops.Dot(), [a, b]):
            (q, scale_q), (k, scale_k) = _factor(a), _factor(b)
            nothing, everywhere = literal(-0.0, ElementType.F32), literal(True)  # Adding -0 changes no number.
            return Scores(q, k, scale_q * scale_k, *(x.broadcast_to(value.lens) for x in (nothing, everywhere)))
        case Value(ops.Add(), [a, b]):
            for inner, addend in ((a, b), (b, a)):
                if found := _scores(inner, reach - 1):
                    return found._replace(bias=wide(addend) if splat(found.bias) == 0 else found.bias + wide(addend))
        case Value(ops.Where(), [condition, a, b]):
            truth = condition.convert(ElementType.BOOL)
            for inner, other, keep in ((a, b, truth), (b, a, ops.Not()(truth))):
                if found := _scores(inner, reach - 1):
                    bias = ops.Where()(*broadcast(keep, found.bias, wide(other)))
                    return found._replace(bias=bias, keep=ops.LogicalAnd()(found.keep, keep))
    return None
