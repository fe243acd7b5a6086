"""Linear quantisation: per tensor, per axis and in blocks, with scales that are given or found in the data."""

from typing import Literal

from onnx import TensorProto

from nibble.builders.basic import along, at_least_f32, clamp, equal, maximum, minimum, where
from nibble.frontends.onnx.parser import parses, require
from nibble.frontends.onnx.parsers.fused_layers import parses_contrib
from nibble.frontends.onnx.parsers.lengths import require_lens
from nibble.frontends.onnx.parsers.reductions import reduce_max, reduce_min
from nibble.frontends.onnx.types import CARRIERS, as_data_type, data_type, element_type, limits, type_name
from nibble.graph import ElementType, Value, mx, ops, reference
from nibble.graph.module import in_order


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
    """The division is in the type `precision`, which is the scale's unless it is given."""
    code = data_type(zero_point) if zero_point else output_dtype or TensorProto.UINT8
    require(output_dtype in (0, code), f"output_dtype {type_name(output_dtype)} is not the zero point's type")
    type = element_type(code)
    require(type.is_integer or (type.is_float and type.size == 1), f"cannot quantise to {type_name(code)}")
    scale = scale.convert(element_type(precision)) if precision else scale
    x = x.convert(ElementType.F32 if scale.type is ElementType.E8M0 else scale.type)
    scale, *offset = _spread(x, scale, zero_point, axis, block_size)
    if code == TensorProto.FLOAT4E2M1:
        along_blocks = x.shape.axis(axis) if block_size else -1
        return as_data_type(_to_fp4(_quotient(x, scale, *offset), along_blocks), code)
    if type.is_float and not saturate:
        return sum((zero.convert(x.type) for zero in offset), x / scale.convert(x.type)).convert(type)
    y = ops.QuantizeLinear(type)(x, scale, *offset)
    return as_data_type(clamp(y, *limits(code)), code) if code in CARRIERS else y


def _quotient(x: Value, scale: Value, *zero_point: Value) -> Value:
    return ops.QuantizeLinear(ElementType.F32)(x, scale, *(zero.convert(ElementType.F32) for zero in zero_point))


def _to_fp4(x: Value, axis: int) -> Value:
    return mx.round_to_fp4(x, x.shape.axis(axis)) if x.rank else mx.round_to_fp4(x.reshape((1,)), 0).reshape(())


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
    check_zero_point(x, zero_point)
    type = element_type(output_dtype) if output_dtype else None
    if type not in (None, scale.type) and scale.type is not ElementType.E8M0:
        scale = at_least_f32(scale)
    y = ops.DequantizeLinear()(x, *_spread(x, scale, zero_point, axis, block_size))
    return y.convert(type or y.type)


def check_zero_point(x: Value, zero_point: Value | None) -> None:
    if zero_point:
        require(zero_point.type is x.type, f"a zero point of {zero_point.type} does not go with data of {x.type}")


def _spread(x: Value, scale: Value, zero_point: Value | None, axis: int, block_size: int) -> list[Value]:
    """The scale of each element of `x`, and its zero point unless they are all 0."""
    require(scale.type.is_float, f"the scale must be a float, not {scale.type}")
    if zero_point and not zero_point.shape.elements == scale.shape.elements == 1:
        require_lens("like the scale, the zero point", zero_point, scale.lens)
    given = [scale, zero_point] if zero_point and not _is_zero(zero_point) else [scale]
    if scale.shape.elements == 1:
        return [part.reshape(()).broadcast_to(x.lens) for part in given]
    axis = x.shape.axis(axis)
    length = x.lens[axis]
    if scale.rank == 1 and not block_size:
        require_lens(f"a scale along axis {axis}", scale, (length,))
        return [along(part, axis, x.rank).broadcast_to(x.lens) for part in given]
    require_lens("a blocked scale", scale, (*x.lens[:axis], "blocks", *x.lens[axis + 1 :]))
    blocks = scale.lens[axis]
    block_size = block_size or _evident_block_size(length, blocks)
    fit = block_size > 0 and -(-length // block_size) == blocks
    require(fit, f"block_size={block_size} does not cut {length} elements into {blocks} blocks")
    return [mx.repeat_blocks(part, axis, length, min(block_size, length)) for part in given]


def _evident_block_size(length: int, blocks: int) -> int:
    require(blocks and length % blocks == 0, f"block_size is needed to cut {length} elements into {blocks} blocks")
    return length // blocks


def _is_zero(x: Value) -> bool:
    """Whether `x` is a stored tensor of zeros."""
    is_stored = all(isinstance(step.op, ops.Literal | ops.View | ops.UnpackFp4) for step in in_order([x]))
    return is_stored and not reference.evaluate([x])[0].astype(float).any()


@parses("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    """The range always holds 0. If that is all it holds, the scale is 1."""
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
