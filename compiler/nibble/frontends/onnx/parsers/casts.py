"""Conversions between element types."""

from typing import Literal

from onnx import TensorProto

from nibble.builders.arguments import require
from nibble.builders.basic import at_least_f32, clamp, less, where
from nibble.frontends.onnx.parser import parses
from nibble.frontends.onnx.types import CARRIERS, as_data_type, data_type, element_type, limits
from nibble.graph import ElementType, Value, mx, ops
from nibble.graph.access import splat

RoundMode = Literal["up", "down", "nearest"]

F32_FRACTION_BITS = 23


@parses("Cast")
def cast(x: Value, *, to: int, saturate: bool = True, round_mode: RoundMode = "up") -> Value:
    type = element_type(to)
    if to == data_type(x):
        return x
    if to == TensorProto.FLOAT4E2M1:
        result = mx.round_to_fp4(x.convert(ElementType.F32).reshape((x.shape.elements,)), 0).reshape(x.lens)
    elif to in CARRIERS:
        result = _to_narrow_integer(x, to).convert(type)
    elif type is ElementType.E8M0:
        scale = _spelt_scale(x) if saturate and round_mode == "down" else None
        result = scale or _to_power_of_two(x.convert(ElementType.F32), saturate, round_mode)
    elif type.is_float and type.size == 1 and saturate:
        result = clamp(at_least_f32(x) if x.type.is_float else x.convert(ElementType.F32), *type.limits).convert(type)
    else:
        result = x.convert(type)
    return as_data_type(result, to)


@parses("CastLike")
def cast_like(x: Value, like: Value, *, saturate: bool = True, round_mode: RoundMode = "up") -> Value:
    return cast(x, to=data_type(like), saturate=saturate, round_mode=round_mode)


@parses("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    require(to not in CARRIERS and data_type(x) not in CARRIERS, "types narrower than a byte are not supported")
    if to == TensorProto.BOOL:
        return ops.BitCast(ElementType.U8)(x).convert(ElementType.BOOL)
    return ops.BitCast(element_type(to))(x)


def _to_narrow_integer(x: Value, code: int) -> Value:
    """Casts to a 2-bit or 4-bit integer, wrapping. The standard leaves a float out of range undefined; it wraps too."""
    low, high = limits(code)
    whole = x.convert(ElementType.I64)
    return ops.BitwiseAnd()(whole - low, whole.filled(high - low)) + low


def _to_power_of_two(x: Value, saturate: bool, round_mode: RoundMode) -> Value:
    """Casts to E8M0. It rounds by adding to the fraction bits, which carry into the exponent, the E8M0 code."""
    one = 1 << F32_FRACTION_BITS
    bits = ops.BitCast(ElementType.U32)(ops.Abs()(x))
    nudge = bits.filled({"down": 0, "nearest": one // 2, "up": one - 1}[round_mode])
    code = where(less(one // 2, bits), ops.ShiftRight()(bits + nudge, bits.filled(F32_FRACTION_BITS)), 0)
    code = clamp(code, 0, 0xFE) if saturate else where(less(bits, one // 2), 0xFF, code)
    return ops.BitCast(ElementType.E8M0)(where(ops.IsNan()(x), 0xFF, code).convert(ElementType.U8))


def _spelt_scale(x: Value) -> Value | None:
    """`x` rounded down to E8M0, if it is `largest / 2^n + (largest - largest)`, as `nibble quantize` writes a scale."""
    match x:
        case Value(ops.Add(), [Value(ops.Mul(), [largest, factor]), Value(ops.Sub(), [a, b])]) if a is b is largest:
            for element, exponent in mx.MAX_EXPONENTS.items():
                if splat(factor) == 2.0**-exponent and x.type is ElementType.F32:
                    return mx.scale_for(largest, element)
    return None
