"""Operators that write at indices given by data."""

from math import prod

from nibble.builders.arguments import Ints, require
from nibble.builders.basic import as_matrix, full, iota
from nibble.builders.scatter import scatter_elements, scatter_nd, scatter_reduce, tensor_scatter
from nibble.frontends.onnx.parser import parses
from nibble.graph import Value, ops

parses("Scatter", "ScatterElements")(scatter_elements)
parses("ScatterND")(scatter_nd)
parses("TensorScatter")(tensor_scatter)


@parses("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, output_shape: Ints = (), *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Value:
    rank = len(kernel_shape)
    require(x.rank == rank + 2 and indices.lens == x.lens, f"the input and indices must both be [N, C] and {rank} more")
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
