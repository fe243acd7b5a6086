"""Operators that read or write at indices given by data."""

from math import prod
from typing import Literal

from nibble.builders import indexing
from nibble.builders.arguments import Ints, Lens, require, require_equal
from nibble.builders.basic import along, as_matrix, full, iota, less, positions, take, where
from nibble.builders.indexing import offsets, scatter_reduce
from nibble.frontends.onnx.parser import parses
from nibble.graph import ElementType, Value, ops

parses("GatherElements")(indexing.gather_elements)
parses("GatherND")(indexing.gather_nd)
parses("OneHot")(indexing.one_hot)
parses("Scatter", "ScatterElements")(indexing.scatter_elements)
parses("ScatterND")(indexing.scatter_nd)
parses("TensorScatter")(indexing.tensor_scatter)


@parses("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return take(x, indices, axis)


@parses("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0) -> Value:
    require(x.rank >= 2 and batch_axis != time_axis, "the input must have a batch axis and a separate time axis")
    batch = x.lens[batch_axis]
    require_equal(lengths.lens, [batch], f"sequence_lens {list(lengths.lens)} must have one length for each of {batch}")
    times, ends = positions(x.lens[:2], time_axis), along(lengths.convert(ElementType.I64), batch_axis, 2)
    source, sequences = where(less(times, ends), ends - 1 - times, times), positions(x.lens[:2], batch_axis)
    rows = offsets((sequences, source) if time_axis else (source, sequences), (x.lens[1], 1))
    return take(as_matrix(x, 2), rows).reshape(x.lens)


@parses("ATen")
@parses("ATen", domain="org.pytorch.aten")
def embedding_bag(
    weights: Value,
    indices: Value,
    offsets: Value | None = None,
    *,
    operator: Literal["embedding_bag"],
    mode: Literal[0, 1, 2] = 0,
) -> Value:
    """The sum, mean or maximum of the rows in one bag."""
    require(offsets is None or offsets.shape.elements == 1, "only a single bag is supported")
    return (ops.ReduceSum, ops.ReduceMean, ops.ReduceMax)[mode]((0,))(take(weights, indices))


@parses("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, output_shape: Lens = (), *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Value:
    rank = len(kernel_shape)
    require(x.rank == rank + 2, rule := f"the input and indices must both be [N, C] and {rank} more")
    require_equal(indices.lens, x.lens, rule)
    pads = pads or (0,) * 2 * rank
    sizes = zip(x.lens[2:], strides or (1,) * rank, kernel_shape, pads[:rank], pads[rank:], strict=True)
    lens = output_shape or (*x.lens[:2], *((n - 1) * step + k - before - after for n, step, k, before, after in sizes))
    return scatter_reduce(full((prod(lens), 1), 0, x.type), indices, x, "none").reshape(lens)


@parses("Col2Im")
def columns_to_image(
    x: Value, image_shape: Ints, block_shape: Ints, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Value:
    """Adds each block back where a sliding window over the padded image would have read it."""
    rank, ones = len(image_shape), (1,) * len(image_shape)
    pixels, block = prod(image_shape), prod(block_shape)
    numbered = ops.Pad(pads=pads or (0,) * 2 * rank, value=pixels)(iota(pixels).reshape(image_shape))
    indices = as_matrix(ops.Windows(block_shape, strides or ones, dilations or ones)(numbered), rank)
    fits = x.rank == 3 and x.lens[1] % block == 0 and x.lens[2] == indices.lens[0]
    require(fits, f"{list(x.lens)} must be [N, C × {block}, {indices.lens[0]}]")
    batch, channels = x.lens[0], x.lens[1] // block
    updates = x.reshape((batch * channels, block, x.lens[2])).transpose((2, 1, 0))
    image = scatter_reduce(full((pixels + 1, batch * channels), 0, x.type), indices, updates, "add")
    return image.slice(0, 0, pixels).transpose((1, 0)).reshape((batch, channels, *image_shape))
