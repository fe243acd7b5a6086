"""`simplify_qdq`: turns quantise-dequantise pairs around a product into a product of quantised values."""

from math import frexp

import numpy as np

from nibble.graph import ElementType, Module, Value, ops
from nibble.graph.access import beneath_views, splat, under_views, viewed
from nibble.graph.module import with_inputs
from nibble.graph.mx import data_and_scale
from nibble.passes.integer_qdq import multiply_integers
from nibble.passes.rewriting import Rule, rewrite

MOST_SCALE_STEPS = 6
"""How many elementwise operators are followed back from a scale."""


def simplify_qdq(module: Module, remove_qdq_only: bool = False, use_mx_quant: bool = False) -> Module:
    """Simplifies QDQ pairs and keeps every rounding; or with `remove_qdq_only` strips them, to give the float model."""
    if remove_qdq_only:
        return rewrite(module, remove_pair)
    rules: list[Rule] = [narrow_scales, multiply_mx] if use_mx_quant else [narrow_scales]
    return rewrite(module, *rules, multiply_integers)


def remove_pair(value: Value) -> Value | None:
    if not isinstance(value.op, ops.DequantizeLinear):
        return None
    data, *parameters = value.inputs
    while isinstance(data.op, ops.PackFp4 | ops.UnpackFp4 | ops.Reshape) or _only_changes_the_end(data):
        [data] = data.inputs
    match data:
        case Value(ops.QuantizeLinear(), [x, *others]) if others == parameters:
            return x
    return None


def _only_changes_the_end(value: Value) -> bool:
    """Whether `value` pads or slices only at the end, as is done round the packing of an odd length."""
    match value.op:
        case ops.Slice(starts=starts):
            return not any(starts)
        case ops.Pad(pads=pads):
            return not any(pads[: value.rank])
    return False


def is_power_of_two(value: Value) -> bool:
    """Whether every element is provably a power of two, as is MIGraphX's scale `pow(2, floor(log2(largest))) / 4`."""
    match beneath_views(value):
        case Value(ops.Literal(data)):
            fraction, exponent = np.frexp(data.astype(np.float64))
            return bool(((fraction == 0.5) & (np.abs(exponent - 1) <= 127)).all())
        case Value(ops.Pow(), [base, exponent]):
            return splat(base) == 2 and isinstance(beneath_views(exponent).op, ops.Floor | ops.Ceil | ops.Nearbyint)
        case Value(ops.Mul() | ops.Div(), [x, factor]):
            return frexp(splat(factor) or 0)[0] == 0.5 and is_power_of_two(x)
        case Value(ops.Convert(), [x]):
            return x.type is ElementType.E8M0
    return False


def narrow_scales(value: Value) -> Value | None:
    """Keeps an f32 block scale that is a power of two in E8M0, which takes one byte and says so."""

    def narrowed(scale: Value) -> Value:
        scale = computed_before_repeating(scale)
        if scale.type is not ElementType.F32 or splat(scale) is not None or not is_power_of_two(scale):
            return scale
        return under_views(scale, to_e8m0)

    def to_e8m0(x: Value) -> Value:
        widened = isinstance(x.op, ops.Convert)
        return x.inputs[0] if widened else x.convert(ElementType.E8M0)

    match value:
        case Value(ops.QuantizeLinear(ElementType.F32) | ops.DequantizeLinear(), [x, scale]) if x.type.is_float:
            return with_inputs(value, (x, narrowed(scale)))
        case Value(ops.QuantDot(), [a, b, scale_a, scale_b]):
            return with_inputs(value, (a, b, narrowed(scale_a), narrowed(scale_b)))
    return None


def computed_before_repeating(scale: Value, reach: int = MOST_SCALE_STEPS) -> Value:
    """Rewrites `scale` as views of one value a block, where it is computed elementwise from values already repeated."""
    source = beneath_views(scale)
    if not isinstance(source.op, ops.Elementwise) or not reach:
        return scale
    operands = [computed_before_repeating(x, reach - 1) for x in source.inputs]
    varying = {x: _repetition(x) for x in operands if beneath_views(x).shape.elements not in (0, 1)}
    if len({(views, base.lens) for views, base in varying.values()}) != 1:
        return scale
    views, base = next(iter(varying.values()))
    blocks = [varying[x][1] if x in varying else beneath_views(x).reshape(()).broadcast_to(base.lens) for x in operands]
    repeated = viewed(with_inputs(source, blocks), views)
    return under_views(scale, lambda _: repeated) if views else scale


def _repetition(value: Value) -> tuple[tuple[ops.View, ...], Value]:
    """The views of `value` down to its innermost broadcast, outermost first, and what that broadcast repeats."""
    if not isinstance(value.op, ops.View):
        return (), value
    views, base = _repetition(value.inputs[0])
    return ((value.op, *views), base) if views or isinstance(value.op, ops.Broadcasting) else ((), value)


def multiply_mx(value: Value) -> Value | None:
    """`dot(dequantize(a, sa), dequantize(b, sb))` is `quant_dot(a, b, sa, sb)`, whatever views lie between."""
    match value:
        case Value(ops.Dot(), [x, y]) if (a := data_and_scale(x)) and (b := data_and_scale(y)):
            return ops.QuantDot()(a[0], b[0], a[1], b[1]).convert(value.type)
    return None
