"""Linear quantisation, with scales that are given or found in the data, and Quark's MX operator."""

from typing import Literal

from onnx import TensorProto

from nibble.builders import quantization
from nibble.builders.arguments import require
from nibble.builders.basic import clamp, equal, maximum, minimum, where
from nibble.builders.integer import per_tensor
from nibble.builders.quantization import mx_round_trip
from nibble.builders.reductions import reduce_max, reduce_min
from nibble.frontends.onnx.parser import parses, parses_contrib
from nibble.frontends.onnx.types import CARRIERS, as_data_type, data_type, element_type, limits, type_name
from nibble.graph import ElementType, Value, mx

_MX_ELEMENTS = {"fp4_e2m1": ElementType.FP4X2, "fp8_e4m3": ElementType.E4M3FN, "fp8_e5m2": ElementType.E5M2}


@parses("QuantizeLinear")
@parses_contrib("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Value:
    """Quantises `x`, dividing in the type `precision`, which is the scale's unless it is given."""
    code = data_type(zero_point) if zero_point else output_dtype or TensorProto.UINT8
    require(output_dtype in (0, code), f"output_dtype {type_name(output_dtype)} is not the zero point's type")
    type = element_type(code)
    require(type.is_integer or (type.is_float and type.size == 1), f"cannot quantise to {type_name(code)}")
    scale = scale.convert(element_type(precision)) if precision else scale
    type = ElementType.FP4X2 if code == TensorProto.FLOAT4E2M1 else type
    y = quantization.quantize(x, scale, zero_point, type=type, axis=axis, block_size=block_size, saturate=saturate)
    return as_data_type(clamp(y, *limits(code)) if code in CARRIERS and type.is_integer else y, code)


@parses("DequantizeLinear")
@parses_contrib("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    type = element_type(output_dtype) if output_dtype else None
    return quantization.dequantize(x, scale, zero_point, axis=axis, block_size=block_size, type=type)


def real(codes: Value, scale: Value, zero_point: Value | None) -> Value:
    """The real numbers that `codes` stand for, with one scale and zero point for the whole tensor."""
    return dequantize(codes, per_tensor(scale), zero_point)


@parses("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    """Quantises to uint8 over the range of `x` and 0. If that holds only 0, the scale is 1."""
    axes = tuple(range(x.rank))
    low, high = minimum(reduce_min(x, axes).reshape(()), 0), maximum(reduce_max(x, axes).reshape(()), 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero_point = quantize(-low, scale)
    return quantize(x, scale, zero_point), scale, zero_point


@parses("DynamicScale")
@parses("DynamicScale", domain="onnx.brevitas")
def dynamic_scale(
    x: Value,
    *,
    group_dim: int,
    group_size: Literal[32],
    output_dtype: Literal[17, 19, 23],
    scale_selection_method: Literal["floor"],
    zero_point_selection_method: Literal["None"] = "None",
) -> Value:
    """Brevitas's MX scales for elements of FLOAT8E4M3FN, FLOAT8E5M2 or FLOAT4E2M1."""
    require(x.type.is_float, f"takes floats, not {x.type}")
    element = ElementType.FP4X2 if output_dtype == TensorProto.FLOAT4E2M1 else element_type(output_dtype)
    return mx.block_scales(x.convert(ElementType.F32), group_dim, element).convert(ElementType.F32)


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
    return mx_round_trip(x, x.shape.axis(axis), _MX_ELEMENTS[element_dtype])
