"""ONNX Runtime's look-ups in quantised tables. The tables stay quantised, and rows are decoded as they are read."""

from typing import Literal

from onnx import TensorProto

from nibble.builders.arguments import require, require_lens
from nibble.builders.basic import both, clamp, less, take, where
from nibble.builders.indexing import wrap_negative
from nibble.frontends.onnx.parser import parses_contrib
from nibble.frontends.onnx.parsers.fused_layers import embed_layer_normalization
from nibble.frontends.onnx.parsers.packed_weights import check_block_size, dequantized, unpack_fields
from nibble.frontends.onnx.parsers.quantization import real
from nibble.frontends.onnx.types import data_type, type_name
from nibble.graph import ElementType, Value, mx

_INTEGER_CODES = (TensorProto.UINT8, TensorProto.UINT4, TensorProto.INT4)
_FLOAT_CODES = (
    TensorProto.FLOAT4E2M1,
    TensorProto.FLOAT8E4M3FN,
    TensorProto.FLOAT8E4M3FNUZ,
    TensorProto.FLOAT8E5M2,
    TensorProto.FLOAT8E5M2FNUZ,
)


@parses_contrib("GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """A gather from a table that is quantised in blocks. An index out of range gives zeros.

    uint8 data packs fields of `bits` along its last axis, and its zero point is by default the middle of their range.
    """
    gather_axis, quantize_axis = data.shape.axis(gather_axis), data.shape.axis(quantize_axis)
    _check_types(data, scales, zero_points, bits)
    is_packed = data_type(data) == TensorProto.UINT8
    fields = 8 // bits if is_packed else 1
    if fields > 1:
        fits = gather_axis != quantize_axis == data.rank - 1
        require(fits, "packed uint8 data must be quantised along its last axis, and gathered along another")
    length = data.lens[quantize_axis] * fields
    if block_size or not data.type.is_float:
        check_block_size(block_size)
    block_size = min(block_size or length, length) or 1
    blocks = -(-length // block_size)
    lens = data.shape.with_length(quantize_axis, blocks).lens
    if data.type.is_float and scales.rank == data.rank:
        shared = (
            n if m == 1 and i != quantize_axis else m for i, (n, m) in enumerate(zip(lens, scales.lens, strict=True))
        )
        scales = scales.broadcast_to(shared)
    require_lens("scales", scales, lens)
    require_lens("zero_points", zero_points, data.shape.with_length(quantize_axis, -(-blocks // fields)).lens)

    rows = data.lens[gather_axis]
    clamped = wrap_negative(indices, rows)
    is_inside, clamped = both(less(-1, clamped), less(clamped, rows)), clamp(clamped, 0, rows - 1)

    def gathered(table: Value, at: Value, packed: bool) -> Value:
        found = take(table, at, gather_axis)
        return unpack_fields(found, bits) if packed and fields > 1 else found.convert(ElementType.F32)

    def per_element(table: Value, packed: bool) -> Value:
        if gather_axis == quantize_axis:
            return gathered(table, clamped / block_size, packed)
        axis = quantize_axis if quantize_axis < gather_axis else quantize_axis + indices.rank - 1
        return mx.repeat_blocks(gathered(table, clamped, packed), axis, length, block_size)

    codes = gathered(data, clamped, is_packed)
    offsets = per_element(zero_points, is_packed) if zero_points else codes.filled(1 << bits - 1 if is_packed else 0)
    y = dequantized(codes, per_element(scales, False), offsets)
    return where(is_inside.reshape(indices.lens + (1,) * (data.rank - gather_axis - 1)), y, 0).convert(scales.type)


def _check_types(data: Value, scales: Value, zero_points: Value | None, bits: int) -> None:
    code, name = data_type(data), type_name(data_type(data))
    require(code in _INTEGER_CODES + _FLOAT_CODES, f"the data must be uint8, int4, uint4, fp8 or fp4, not {name}")
    require(scales.type.is_float, f"the scales must be floats, not {scales.type}")
    if code in _FLOAT_CODES:
        require(zero_points is None, f"data of {name} has no zero points")
        return
    require(bits in ((2, 4, 8) if code == TensorProto.UINT8 else (4,)), f"bits={bits} does not go with data of {name}")
    if zero_points:
        found = type_name(data_type(zero_points))
        require(found == name, f"zero points of {found} do not go with data of {name}")


@parses_contrib("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    position_embedding: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero_point: Value,
    position_zero_point: Value,
    segment_zero_point: Value | None,
    gamma_zero_point: Value,
    beta_zero_point: Value,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Value, ...]:
    require(segment_scale or not segments, "segment_embedding needs its scale")
    return embed_layer_normalization(
        input_ids,
        segment_ids,
        real(words, word_scale, word_zero_point),
        real(position_embedding, position_scale, position_zero_point),
        real(segments, segment_scale, segment_zero_point) if segments and segment_scale else None,
        real(gamma, gamma_scale, gamma_zero_point),
        real(beta, beta_scale, beta_zero_point),
        mask,
        epsilon=epsilon,
    )[:2]
