"""Quark's MX operator, and MX scales as standard operators spell them."""

from typing import Literal

from nibble.builders.microscaling import mx_round_trip
from nibble.frontends.onnx.parser import parses
from nibble.graph import ElementType, Value, mx, ops
from nibble.graph.access import splat

_ELEMENTS = {"fp4_e2m1": ElementType.FP4X2, "fp8_e4m3": ElementType.E4M3FN, "fp8_e5m2": ElementType.E5M2}


@parses("MXQuantizeDequantize", "MXFixNeuron", domain="com.amd.quark")
@parses("MXQuantizeDequantize", "MXFixNeuron", domain="com.vai.quantize")
def quantize_dequantize(
    x: Value,
    *,
    element_dtype: Literal["fp4_e2m1", "fp8_e4m3", "fp8_e5m2"],
    axis: int = 1,
    block_size: Literal[32] = 32,
    rounding_mode: Literal[2],
    scale_dtype: Literal["e8m0"] = "e8m0",
) -> Value:
    return mx_round_trip(x, x.shape.axis(axis), _ELEMENTS[element_dtype])


def spelt_scale(x: Value) -> Value | None:
    """`x` rounded down to E8M0, if it is `largest / 2^n + (largest - largest)`, as `nibble quantize` writes a scale."""
    match x:
        case Value(ops.Add(), [Value(ops.Mul(), [largest, factor]), Value(ops.Sub(), [a, b])]) if a is b is largest:
            for element, exponent in mx.MAX_EXPONENTS.items():
                if splat(factor) == 2.0**-exponent and x.type is ElementType.F32:
                    return mx.scale_for(largest, element)
    return None
