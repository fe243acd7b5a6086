"""Turns a product of two dequantised 8-bit tensors into an integer product."""

from math import prod

from nibble.builders.integer import BYTE_TYPES, Codes, integer_convolution, integer_dot, per_filter
from nibble.graph import ElementType, Value, ops
from nibble.graph.access import through_views
from nibble.graph.index import variables
from nibble_runtime.sizes import proved

MAX_EXACT_DEPTH = (1 << 31) // 255**2
"""The most products of bytes whose sum cannot overflow i32."""


def multiply_integers(value: Value) -> Value | None:
    """A product of two dequantised 8-bit values is an integer product, scaled once, if no scale varies along a sum."""
    match value:
        case Value(ops.Dot(), [x, y]) if proved(x.lens[-1] <= MAX_EXACT_DEPTH):
            if (a := _quantized(x, x.rank - 1)) and (b := _quantized(y, y.rank - 2)):
                return (integer_dot(a[0], b[0]).convert(ElementType.F32) * (a[1] * b[1])).convert(value.type)
        case Value(ops.Convolution() as op, [x, y]) if proved(prod(y.lens[1:]) <= MAX_EXACT_DEPTH):
            if (a := _quantized(x, *range(x.rank))) and (b := _quantized(y, *range(1, y.rank))):
                total = integer_convolution(op, a[0], b[0]).convert(ElementType.F32)
                return (total * (a[1] * per_filter(b[1], total))).convert(value.type)
    return None


def _quantized(operand: Value, *axes: int) -> tuple[Codes, Value] | None:
    """The codes and the f32 scale behind `operand`, if its scale and zero point stay the same along `axes`."""
    if operand.type is ElementType.F64 or not (inputs := _dequantization_inputs(operand)):
        return None
    data, scale, *zero_point = inputs[0], *map(_without_repeats, inputs[1:])
    if any(x.lens[axis] != 1 for x in (scale, *zero_point) for axis in axes):
        return None
    return Codes.of(data, *zero_point), scale.convert(ElementType.F32)


def _dequantization_inputs(operand: Value) -> list[Value]:
    """The inputs of the dequantisation of bytes beneath the views of `operand`, each under those same views."""
    match operand:
        case Value(ops.View() as view, [x]):
            return [view(part) for part in _dequantization_inputs(x)]
        case Value(ops.DequantizeLinear(), [data, *_]) if data.type in BYTE_TYPES:
            return list(operand.inputs)
    return []


def _without_repeats(x: Value) -> Value:
    """`x`, cut to length 1 on each axis along which its views only repeat it."""
    point = variables("i", x.lens)
    _, source = through_views(x, point)
    for axis, index in enumerate(point):
        if not any(index.variables & coordinate.variables for coordinate in source):
            x = x.slice(axis, 0, 1)
    return x
