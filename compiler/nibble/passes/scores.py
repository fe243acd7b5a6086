"""Holds attention's scores in f32 where no attention kernel takes them.

A raw score passes 65504 in ordinary language models, and an error of one in a score changes its weight e-fold. So
neither f16 nor bf16 may carry a score from the first product to the softmax.
"""

from functools import cache

from nibble.graph import ElementType, Module, Value, ops
from nibble.graph.access import under_views
from nibble.graph.module import with_inputs

LONGEST_CHAIN = 12
"""The most operators that are looked through between the first product and the softmax."""

_SIXTEEN_BITS = (ElementType.F16, ElementType.BF16)
_SCORE_OPERATORS = (ops.View, ops.Concat, ops.Convert, ops.Where, ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Tanh, ops.Max)
"""What scales, masks, soft caps and sinks are spelt with."""


def widen_scores(module: Module) -> Module:
    """Computes in f32 every step of a 16-bit attention from its first product to its softmax."""
    scores = attention_scores(module)
    wide: dict[Value, Value] = {}

    def change(old: Value, value: Value) -> Value:
        if old not in scores:
            return value
        inputs = [wide.get(x) or in_f32(new) for x, new in zip(old.inputs, value.inputs, strict=True)]
        wide[old] = inputs[0] if isinstance(old.op, ops.Convert) else with_inputs(old, inputs)
        return wide[old].convert(old.type)

    return module.mapped(change)


def in_f32(x: Value) -> Value:
    """A 16-bit float converted to f32 beneath its views; any other value as it is."""
    return under_views(x, lambda source: source.convert(ElementType.F32)) if x.type in _SIXTEEN_BITS else x


def attention_scores(module: Module) -> set[Value]:
    """Each softmax between two products, the first product, and the values on the way from that to the softmax."""
    scores: set[Value] = set()

    @cache
    def follows_product(value: Value, reach: int) -> bool:
        if not reach or value.type not in (*_SIXTEEN_BITS, ElementType.F32):
            return False
        inputs = value.inputs if isinstance(value.op, _SCORE_OPERATORS) else ()
        found = [x for x in inputs if follows_product(x, reach - 1)]
        if is_score := bool(found) or isinstance(value.op, ops.Dot):
            scores.add(value)
        return is_score

    for weights in (value.inputs[0] for value in module.values if isinstance(value.op, ops.Dot)):
        while isinstance(weights.op, ops.View | ops.Convert):
            [weights] = weights.inputs
        if isinstance(weights.op, ops.Softmax) and follows_product(weights.inputs[0], LONGEST_CHAIN):
            scores.add(weights)
    return scores
