"""Reads attention's scores as a product, a function of it, a bias and a mask."""

from dataclasses import replace
from functools import cache
from math import isfinite

from nibble.builders.fused_attention import FusedAttention
from nibble.graph import ElementType, Value, ops
from nibble.graph.access import splat, under_views
from nibble.graph.value import broadcast, literal
from nibble.passes.scores import LONGEST_CHAIN

_TRUTH_VALUED = (ops.Less, ops.Greater, ops.Equal, ops.Not, ops.LogicalAnd, ops.LogicalOr, ops.LogicalXor, ops.Test)


def match_scores(scores: Value, v: Value) -> FusedAttention | None:
    """The attention with these scores, if they follow elementwise from a product. Its queries may have any type."""

    @cache
    def product_under(x: Value, reach: int) -> Value | None:
        if isinstance(x.op, ops.Dot):
            return x if x.type.is_float else None
        inputs = x.inputs if reach and isinstance(x.op, ops.Elementwise) else ()
        return next(filter(None, (product_under(operand, reach - 1) for operand in inputs)), None)

    product = product_under(scores, LONGEST_CHAIN)
    return _Matcher(product, v).attention(scores) if product else None


def unconverted(value: Value) -> Value:
    """Looks through conversions among floats of 16 bits or more. They only round, which the kernel does less often."""
    while isinstance(value.op, ops.Convert) and all(
        x.type.is_float and x.type.size > 1 for x in (value, *value.inputs)
    ):
        [value] = value.inputs
    return value


def split_factor(value: Value) -> tuple[Value, float]:
    """Splits `value` into another value and a constant factor that is neither tiny nor huge."""
    match value:
        case Value(ops.Mul() | ops.Div(), [x, y]) if 1e-6 < abs(number := splat(y) or 0) < 1e6:
            return x, number if isinstance(value.op, ops.Mul) else 1 / number
        case Value(ops.Mul(), [y, x]) if 1e-6 < abs(number := splat(y) or 0) < 1e6:
            return x, number
    return value, 1.0


def _wide(x: Value) -> Value:
    if (number := splat(x)) is not None:
        return literal(number, ElementType.F32).broadcast_to(x.lens)
    return under_views(x, lambda source: source.convert(ElementType.F32))


class _Matcher:
    def __init__(self, product: Value, v: Value) -> None:
        self.product, self.v = product, v
        self.follows, self.formula = cache(self._follows), cache(self._formula)
        self.terms: list[Value] = []

    def _follows(self, x: Value, reach: int = LONGEST_CHAIN) -> bool:
        inputs = x.inputs if reach and isinstance(x.op, ops.Elementwise) else ()
        return x is self.product or any(self.follows(operand, reach - 1) for operand in inputs)

    def attention(self, scores: Value) -> FusedAttention | None:
        """Takes scales, biases and masks off the scores. What is then left is the function."""
        x, factor = split_factor(scores := unconverted(scores))
        if x is not scores:
            return (found := self.attention(x)) and _scaled(found, factor)
        match scores, list(map(self.follows, scores.inputs)):
            case Value(ops.Add(), [inner, addend]), [True, False]:
                return (found := self.attention(inner)) and _biased(found, addend)
            case Value(ops.Add(), [addend, inner]), [False, True]:
                return (found := self.attention(inner)) and _biased(found, addend)
            case Value(ops.Where(), [condition, a, b]), [False, follows, other] if follows != other:
                truth = condition.convert(ElementType.BOOL)
                inner, fill, keep = (a, b, truth) if follows else (b, a, ops.Not()(truth))
                return (found := self.attention(inner)) and _masked(found, keep, fill)
        if not (function := self.formula(scores)):
            return None
        (q, scale_q), (k, scale_k) = map(split_factor, self.product.inputs)
        nothing, everywhere = literal(-0.0, ElementType.F32), literal(True)  # Adding -0 changes no number.
        bias, keep = (x.broadcast_to(scores.lens) for x in (nothing, everywhere))
        op = ops.Attention(scale_q * scale_k, function)
        return FusedAttention(op, q, k, self.v, bias, keep, terms=tuple(self.terms))

    def _formula(self, value: Value) -> str | None:
        """Spells `value` as `Attention.function` does, unless it is too long or has too many terms."""
        if not self.follows(value):
            if (number := splat(value)) is not None and isfinite(number):
                return repr(float(number))
            self.terms.append(_wide(value))
            return ops.SCORE_ARGUMENTS[len(self.terms)] if len(self.terms) < len(ops.SCORE_ARGUMENTS) else None
        x, factor = unconverted(value), 1.0
        while (split := split_factor(x))[0] is not x:
            x, factor = unconverted(split[0]), factor * split[1]
        if x is not value:
            return (inner := self.formula(x)) and (inner if factor == 1 else f"mul({inner}, {factor!r})")
        if value is self.product:
            return ops.SCORE_ARGUMENTS[0]
        if isinstance(value.op, ops.Convert) and _is_truth(value.inputs[0]):
            return self.formula(value.inputs[0])
        is_float = value.type.is_float and value.type.size > 1
        if isinstance(value.op, ops.Convert | ops.BitCast) or not (is_float or isinstance(value.op, _TRUTH_VALUED)):
            return None
        operands = [self.formula(x) or "" for x in value.inputs]
        attributes = [f"{name}={number!r}" for name, number in value.op.attributes().items()]
        text = f"{value.op.name}({', '.join([*operands, *attributes])})"
        return text if all(operands) and len(text) < ops.LONGEST_SCORE_FUNCTION // 2 else None


def _is_truth(x: Value) -> bool:
    return x.type is ElementType.BOOL or isinstance(x.op, _TRUTH_VALUED)


def _scaled(found: FusedAttention, factor: float) -> FusedAttention:
    op = found.op
    is_plain = op.function == ops.SCORE_ARGUMENTS[0]
    op = op.replace(scale=op.scale * factor) if is_plain else op.replace(function=f"mul({op.function}, {factor!r})")
    return replace(found, op=op, bias=found.bias if splat(found.bias) == 0 else found.bias * factor)


def _biased(found: FusedAttention, addend: Value) -> FusedAttention:
    return replace(found, bias=_wide(addend) if splat(found.bias) == 0 else found.bias + _wide(addend))


def _masked(found: FusedAttention, keep: Value, fill: Value) -> FusedAttention:
    bias = ops.Where()(*broadcast(keep, found.bias, _wide(fill)))
    return replace(found, bias=bias, keep=keep if splat(found.keep) else ops.LogicalAnd()(found.keep, keep))
