"""The operators that ONNX Runtime's default level of optimisation writes for a CPU, in its NCHWc layout.

A blocked tensor has lengths `[N, C, H, W]`, but its elements are in the order `[N, C / block, H, W, block]`. The
optimiser applies ordinary operators, such as Add and Reshape, to blocked tensors too, so that order is kept here.

The block size is that of the machine that saved the model, and the file does not record it. Filters are stored in an
order that depends on it, so a wrong guess gives wrong values and no error.
"""

from functools import partial
from typing import Literal

from onnx import ModelProto

from nibble.builders.arguments import Ints, require, require_lens
from nibble.builders.basic import move_axis
from nibble.builders.resize import Filter, resize
from nibble.frontends.onnx.parser import Node, parses
from nibble.frontends.onnx.parsers.fused_products import FusedConvAttributes, fused_conv
from nibble.frontends.onnx.parsers.pooling import PoolWindow, average_pool, global_average_pool, global_max_pool
from nibble.frontends.onnx.report import HOW_TO_SAVE, NotPortable
from nibble.frontends.onnx.schedule import nested_nodes
from nibble.graph import Value, ops
from nibble_runtime import processor
from nibble_runtime.devices.choice import announce_fallback

NCHWC_DOMAIN = "com.microsoft.nchwc"
METADATA_KEY = "nchwc_block_size"

parses_nchwc = partial(parses, domain=NCHWC_DOMAIN)


def _block_count(channels: int, block: int) -> int:
    require(channels % block == 0, f"{channels} channels are not a whole number of blocks of {block}")
    return channels // block


def to_blocked(x: Value, block: int) -> Value:
    """Reorders NCHW to NCHWc."""
    batch, channels, height, width = x.lens
    return move_axis(x.reshape((batch, _block_count(channels, block), block, height, width)), 2, -1).reshape(x.lens)


def from_blocked(x: Value, block: int) -> Value:
    """Reorders NCHWc to NCHW."""
    require_lens("a blocked tensor", x, ("N", "C", "H", "W"))
    batch, channels, height, width = x.lens
    return move_axis(x.reshape((batch, _block_count(channels, block), height, width, block)), -1, 2).reshape(x.lens)


def _standard_filters(filters: Value, block: int) -> Value:
    """Reorders `[O / block, I / block, H, W, i, o]` to OIHW. Fewer input channels than a block are not blocked."""
    require_lens("the filters", filters, ("O", "I", "H", "W"))
    outputs, inputs, height, width = filters.lens
    inner = block if inputs >= block else 1
    stored = filters.reshape((_block_count(outputs, block), _block_count(inputs, inner), height, width, inner, block))
    return stored.transpose((0, 5, 1, 4, 2, 3)).reshape(filters.lens)


@parses_nchwc("ReorderInput")
def reorder_input(x: Value, *, node: Node, channels_last: bool = False) -> Value:
    require_lens("the input", x, ("N", "H", "W", "C") if channels_last else ("N", "C", "H", "W"))
    planes, block = move_axis(x, -1, 1) if channels_last else x, block_size(node.model)
    return to_blocked(planes.pad_end(1, -planes.lens[1] % block), block)


@parses_nchwc("ReorderOutput")
def reorder_output(x: Value, *, node: Node, channels: int, channels_last: bool = False) -> Value:
    planes = from_blocked(x, block := block_size(node.model))
    fits = 0 <= x.lens[1] - channels < block
    require(fits, f"channels={channels} does not round up to {x.lens[1]} in blocks of {block}")
    return move_axis(planes.slice(1, 0, channels), 1, -1 if channels_last else 1)


@parses_nchwc("Conv")
def blocked_conv(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    node: Node,
    given: FusedConvAttributes,
) -> Value:
    """An NCHWc convolution. An input with fewer channels than a block, such as an RGB image, is not blocked."""
    require_lens("the input", x, ("N", "C", "H", "W"))
    block = block_size(node.model)
    planes, filters = from_blocked(x, block) if x.lens[1] >= block else x, _standard_filters(filters, block)
    return to_blocked(fused_conv(planes, filters, bias, residual and from_blocked(residual, block), given=given), block)


@parses_nchwc("MaxPool")
def blocked_max_pool(x: Value, *, node: Node, window: PoolWindow, storage_order: bool = False) -> Value:
    """NCHWc max pooling. `storage_order` is for the output of indices, which this operator lacks."""
    op = window.pooling(ops.PoolingMode.max)
    block = block_size(node.model)
    return to_blocked(op(from_blocked(x, block)), block)


@parses_nchwc("AveragePool")
def blocked_average_pool(x: Value, *, node: Node, window: PoolWindow, count_include_pad: bool = False) -> Value:
    planes = from_blocked(x, block := block_size(node.model))
    return to_blocked(average_pool(planes, window=window, count_include_pad=count_include_pad), block)


@parses_nchwc("GlobalAveragePool")
def blocked_global_average_pool(x: Value, *, node: Node) -> Value:
    """NCHWc global pooling. The result has one pixel, so its blocked order is the plain one."""
    return global_average_pool(from_blocked(x, block_size(node.model)))


@parses_nchwc("GlobalMaxPool")
def blocked_global_max_pool(x: Value, *, node: Node) -> Value:
    return global_max_pool(from_blocked(x, block_size(node.model)))


@parses_nchwc("Upsample")
def blocked_upsample(
    x: Value,
    *,
    node: Node,
    scales: Ints,
    coordinate_transformation_mode: Literal["asymmetric", "align_corners", "half_pixel"] = "asymmetric",
    mode: Literal["nearest", "linear"] = "nearest",
) -> Value:
    require(len(scales) == 4 and scales[:2] == (1, 1), f"scales {list(scales)} must be [1, 1, height, width]")
    planes = from_blocked(x, block := block_size(node.model))
    if mode == "nearest":
        return to_blocked(resize(planes, scales, transformation="asymmetric", filter=None), block)
    return to_blocked(resize(planes, scales, transformation=coordinate_transformation_mode, filter=Filter()), block)


def block_size(model: ModelProto) -> int:
    """The block size that the model's metadata states, or the only one that its padding allows, or else this CPU's.

    The last is what ONNX Runtime assumes too; here it is said on standard error. Raises `NotPortable`.
    """
    possible = _possible_sizes(model)
    stated = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    if stated is not None and stated not in map(str, possible):
        allowed = " or ".join(map(str, possible))
        raise NotPortable(f"the metadata {METADATA_KEY} is {stated!r}, but this model's channels need {allowed}")
    if stated is not None or len(possible) == 1:
        return int(stated or possible[0])
    size = 16 if processor.features() & {"avx512f", "aarch64"} else 8
    announce_fallback(
        f"the model's NCHWc filters are read in blocks of {size} channels, as ONNX Runtime reads them on this CPU",
        f"if it was saved on a CPU with other blocks, its results are wrong: {HOW_TO_SAVE}, or set its metadata "
        f"{METADATA_KEY} to 16 if that CPU had AVX-512 or was an Arm, and otherwise to 8",
    )
    return size


def _possible_sizes(model: ModelProto) -> tuple[int, ...]:
    """The block sizes that fit the model: output channels are padded to whole blocks, and by less than one block."""
    nodes = [node for node in nested_nodes(model.graph.node) if node.domain == NCHWC_DOMAIN and node.input]
    filter_counts = {tensor.name: tensor.dims[0] for tensor in model.graph.initializer if tensor.dims}
    padded = {
        output: filter_counts[node.input[1]]
        for node in nodes
        if node.op_type == "Conv" and len(node.input) > 1 and node.input[1] in filter_counts
        for output in node.output
    }
    if any(channels % 16 for channels in padded.values()):
        return (8,)
    paddings = (
        padded[node.input[0]] - attribute.i
        for node in nodes
        if node.op_type == "ReorderOutput" and node.input[0] in padded
        for attribute in node.attribute
        if attribute.name == "channels"
    )
    return (16,) if max(paddings, default=0) >= 8 else (8, 16)
