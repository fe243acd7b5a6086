"""Finds the log-sum-exp of an attention's scores, which the attention kernel gives as a second result."""

from collections.abc import Mapping
from math import nan, prod

from nibble.graph import Value, ops
from nibble.graph.access import operand_points, splat, through_views
from nibble.graph.index import Index, Point, unravel

Element = tuple[Value, Point]
"""A value at a point, in terms of the variables `row` and `column`."""


def scores_element(scores: Value) -> Element:
    """What a reduction along the last axis of `scores` reads."""
    *rows, columns = scores.lens
    return _bare(scores, (*unravel(Index.below("row", prod(rows)), rows), Index.below("column", columns)))


def join_log_sum_exp(attentions: Mapping[Element, Value], value: Value) -> Value | None:
    """Makes an `attention_lse` of `log(sum(exp(scores - shift))) + shift`, where the shift is the largest score.

    ONNX's form shifts by 0 if that is infinite. Without this guard such a row gives NaN, and still does here.
    """
    if not isinstance(value.op, ops.Add) or not value.type.is_float or not value.shape.elements:
        return None
    terms = _operands((value, unravel(Index.below("row", value.shape.elements), value.lens)))
    for logarithm, shift in (terms, terms[::-1]):
        scores, subtracted = _under(logarithm, ops.Log, ops.ReduceSum, ops.Exp, ops.Sub) or (None, None)
        largest = _guarded(shift) or shift
        if scores and scores in attentions and subtracted == shift and _under(largest, ops.ReduceMax) == [scores]:
            attention = attentions[scores]
            lse = ops.AttentionLse(**attention.op.attributes())(*attention.inputs)
            if lse.shape.elements == value.shape.elements:
                lse = lse if _guarded(shift) else ops.Where()(ops.IsInf()(lse), lse.filled(nan), lse)
                return lse.convert(value.type).reshape(value.lens)
    return None


def _guarded(shift: Element) -> Element | None:
    """The `x` of `where(isinf(x), 0, x)`."""
    match _under(shift, ops.Where):
        case [condition, (zero, _), x] if splat(zero) == 0 and _under(condition, ops.IsInf) == [x]:
            return x
    return None


def _under(element: Element, *kinds: type) -> list[Element]:
    """The operands of the last of a chain of operators, each the first operand of the one before; or none."""
    operands = [element]
    for kind in kinds:
        if not isinstance(operands[0][0].op, kind):
            return []
        operands = _operands(operands[0])
    return operands


def _operands(element: Element) -> list[Element]:
    return [_bare(*operand) for operand in operand_points(*element)]


def _bare(value: Value, point: Point) -> Element:
    """The same element beneath views, and beneath conversions that at most round it to 16 bits."""
    value, point = through_views(value, point)
    while isinstance(value.op, ops.Convert) and _only_rounds(value, *value.inputs):
        value, point = through_views(value.inputs[0], point)
    return value, point


def _only_rounds(converted: Value, x: Value) -> bool:
    return isinstance(x.op, ops.IsInf) or all(y.type.is_float and y.type.size > 1 for y in (converted, x))
