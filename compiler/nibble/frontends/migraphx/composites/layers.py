"""Operators on images, on packed integers, and of grouped-query attention."""

from dataclasses import dataclass
from typing import Any, get_args

from nibble.builders.arguments import AttributeGroup, Floats, Ints, require, require_lens
from nibble.builders.attention import apply_rotary, cos_sin_at
from nibble.builders.basic import as_matrix, concat, flattened, iota, unsqueeze
from nibble.builders.convolution import ConvWindow, conv_transpose
from nibble.builders.indexing import tensor_scatter
from nibble.builders.normalization import local_response_normalization
from nibble.builders.resize import Filter, Rounding, Transformation, resize
from nibble.builders.sampling import RoiPooling, roi_align
from nibble.frontends.migraphx.operators import BuildContext, composite
from nibble.graph import ElementType, Value, int4, ops


def one_of(name: str, given: str, choices: tuple[str, ...]) -> Any:
    require(given in choices, f"{name}={given!r} is not supported; it must be {' or '.join(map(repr, choices))}")
    return given


def both_ends(padding: Ints, rank: int) -> Ints:
    """`padding` with a count for each end of each axis. MIGraphX may give one count for both."""
    return padding * 2 if len(padding) == rank else padding


@dataclass(frozen=True, kw_only=True)
class MigraphxWindow(AttributeGroup):
    padding: Ints = (0, 0)
    stride: Ints = (1, 1)
    dilation: Ints = (1, 1)
    padding_mode: ops.PaddingMode = ops.PaddingMode.explicit


@composite("convolution_backwards")
def convolution_backwards(x: Value, filters: Value, *, given: MigraphxWindow, group: int = 1) -> Value:
    """A transposed convolution. As in MIGraphX, `padding_mode` has no effect."""
    pads = both_ends(given.padding, x.rank - 2)
    window = ConvWindow(dilations=given.dilation, group=group, pads=pads, strides=given.stride)
    return conv_transpose(x, filters, window=window)


@composite("im2col")
def image_to_columns(x: Value, filters: Value, *, given: MigraphxWindow) -> Value:
    """The image as a matrix with a row for each window."""
    require_lens("the image", x, (1, "C", "H", "W"))
    windows = ops.Windows(filters.lens[2:], given.stride, given.dilation)
    padded = ops.spatial_pad(ops.window_padding(x.shape, windows, given.padding, given.padding_mode))(x)
    return as_matrix(windows(padded).transpose((0, 2, 3, 1, 4, 5)), 3)


@composite("lrn")
def lrn(x: Value, *, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0, size: int = 1) -> Value:
    return local_response_normalization(x, size=size, alpha=alpha, beta=beta, bias=bias)


@composite("resize")
def resize_operator(
    x: Value,
    amounts: Value | None = None,
    *,
    context: BuildContext,
    scales: Floats = (),
    sizes: Ints = (),
    nearest_mode: str = "floor",
    mode: str = "nearest",
    coordinate_transformation_mode: str = "",
    cubic_coeff_a: float = -0.75,
) -> Value:
    """Resizes `x`. `amounts` holds sizes if it holds integers, and otherwise scales."""
    if amounts:
        given = tuple(context.folder.contents(amounts).ravel().tolist())
        scales, sizes = ((), given) if amounts.type.is_integer else (given, ())
    transformation = one_of("coordinate_transformation_mode", coordinate_transformation_mode, get_args(Transformation))
    filters = {"nearest": None, "linear": Filter(), "cubic": Filter(cubic_coeff_a)}
    filter = filters[one_of("mode", mode, tuple(filters))]
    rounding = one_of("nearest_mode", nearest_mode, get_args(Rounding))
    return resize(x, scales, sizes, transformation=transformation, filter=filter, rounding=rounding)


@composite("roialign", has_fixed_shape=True)
def roialign(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    context: BuildContext,
    coordinate_transformation_mode: str = "half_pixel",
    mode: ops.PoolingMode = ops.PoolingMode.average,
    pooling: RoiPooling,
) -> Value:
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    one_of("mode", mode.name, ("average", "max"))
    centred = coordinate_transformation_mode == "half_pixel"
    return roi_align(x, rois, batch_indices, pooling, context.folder, centred=centred, takes_max=mode.name == "max")


def _byte_axis(x: Value, axis: int) -> int:
    require(x.type in (ElementType.I8, ElementType.U8), f"takes int8_type or uint8_type, not {x.type}")
    return x.shape.axis(axis)


@composite("pack_int4")
def pack_int4(x: Value, *, axis: int = -1) -> Value:
    axis = _byte_axis(x, axis)
    require(x.lens[axis] % 2 == 0, f"axis {axis} of {list(x.lens)} must have an even length")
    return int4.pack(x, axis)


@composite("unpack_int4")
def unpack_int4(x: Value, *, axis: int = -1) -> Value:
    return int4.unpack(x, _byte_axis(x, axis))


def _past_lengths(x: Value, lengths: Value) -> Value | None:
    """The past length of each sequence of `[batch, heads, sequence, size]`. Only a single token has a past."""
    require_lens("the input", x, ("batch", "heads", "sequence", "head size"))
    return flattened(lengths).convert(ElementType.I64) if x.lens[2] == 1 else None


@composite("gqa_rotary_embedding")
def gqa_rotary_embedding(
    qkv: Value,
    lengths: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    num_heads: int = 1,
    kv_num_heads: int = 1,
    interleaved: bool = False,
) -> Value:
    """Rotates the heads of the queries and the keys, and leaves those of the values."""
    past, rotated = _past_lengths(qkv, lengths), num_heads + kv_num_heads
    require(qkv.lens[1] == rotated + kv_num_heads, f"{list(qkv.lens)} must have {rotated + kv_num_heads} heads")
    position_ids = unsqueeze(past, 1) if past else unsqueeze(iota(qkv.lens[2]), 0)
    cos, sin = cos_sin_at(cos_cache, sin_cache, position_ids)
    heads = apply_rotary(qkv.slice(1, 0, rotated), cos, sin, interleaved=interleaved)
    return concat([heads, qkv.slice(1, rotated, qkv.lens[1])], 1)


@composite("concat_past_present")
def concat_past_present(present: Value, lengths: Value, past: Value, *, kv_num_heads: int = 0) -> Value:
    """The KV cache with the new tokens in it. Unlike MIGraphX's, it leaves `past` as it was."""
    return tensor_scatter(past, present, _past_lengths(present, lengths))
