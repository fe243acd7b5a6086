"""Operators that write at places given by data. Each becomes one scatter of rows."""

from math import prod
from typing import Literal

from nibble.builders.basic import (
    along,
    as_matrix,
    at_least_f32,
    both,
    clamp,
    flattened,
    full,
    iota,
    less,
    positions,
    scatter_rows,
    where,
)
from nibble.frontends.onnx.parser import Ints, parses, require
from nibble.frontends.onnx.parsers.indexing import element_offsets, gather_elements, row_offsets
from nibble.graph import ElementType, Value, ops

Reduction = Literal["none", "add", "mul", "min", "max", "mean"]


def _scatter(data: Value, rows: Value, updates: Value, reduction: Reduction) -> Value:
    """`data` is a matrix, and `updates` has a row for each of `rows`."""
    rows = flattened(rows)
    updates = updates.reshape((*rows.lens, data.lens[1]))
    if reduction == "none":
        return scatter_rows(data, rows, updates)
    if reduction != "mean":
        return scatter_rows(at_least_f32(data), rows, at_least_f32(updates), ops.ScatterReduction[reduction]).convert(
            data.type
        )
    wide = at_least_f32(data).type if data.type.is_float else ElementType.I64
    sums = _scatter(data.convert(wide), rows, updates.convert(wide), "add")
    counts = _scatter(full((data.lens[0], 1), 1, wide), rows, full(rows.lens, 1, wide), "add")
    if not wide.is_float:
        sums -= ops.Mod()(sums, counts.broadcast_to(sums.lens))  # A mean of integers rounds down, not towards zero.
    return (sums / counts).convert(data.type)


@parses("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    require(indices.lens == updates.lens, f"updates {list(updates.lens)} must match indices {list(indices.lens)}")
    return _scatter(as_matrix(x, x.rank), element_offsets(x, indices, axis), updates, reduction).reshape(x.lens)


@parses("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    rows, depth = row_offsets(x, indices)
    wanted = rows.lens + x.lens[depth:]
    require(updates.lens == wanted, f"updates must have lengths {list(wanted)}, not {list(updates.lens)}")
    return _scatter(as_matrix(x, depth), rows, updates, reduction).reshape(x.lens)


@parses("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    """The places written are consecutive, so each element of the cache can look up its own update."""
    axis = cache.shape.axis(axis)
    capacity, count = cache.lens[axis], update.lens[axis]
    fits = axis and count <= capacity and cache.shape.with_length(axis, count).lens == update.lens
    require(fits, f"the update {list(update.lens)} does not fit the cache {list(cache.lens)} on axis {axis}")
    if not count:
        return cache
    source = positions(cache.lens, axis) - (along(starts, 0, cache.rank) if starts else 0)
    if mode == "circular":
        source = ops.Mod()(source, source.filled(capacity))
    written = gather_elements(update, clamp(source, 0, count - 1).broadcast_to(cache.lens), axis=axis)
    return where(both(less(-1, source), less(source, count)), written, cache)


@parses("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, output_shape: Ints = (), *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Value:
    rank = len(kernel_shape)
    require(x.rank == rank + 2 and indices.lens == x.lens, f"the input and indices must both be [N, C] and {rank} more")
    pads = pads or (0,) * 2 * rank
    sizes = zip(x.lens[2:], strides or (1,) * rank, kernel_shape, pads[:rank], pads[rank:], strict=True)
    lens = output_shape or (*x.lens[:2], *((n - 1) * step + k - before - after for n, step, k, before, after in sizes))
    return _scatter(full((prod(lens), 1), 0, x.type), indices, x, "none").reshape(lens)


@parses("Col2Im")
def columns_to_image(
    x: Value, image_shape: Ints, block_shape: Ints, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Value:
    """Adds each block back where a sliding window over the padded image would have read it."""
    rank, ones = len(image_shape), (1,) * len(image_shape)
    pixels, block = prod(image_shape), prod(block_shape)
    numbered = ops.Pad(pads=pads or (0,) * 2 * rank, value=pixels)(iota(pixels).reshape(image_shape))
    places = as_matrix(ops.Windows(block_shape, strides or ones, dilations or ones)(numbered), rank)
    fits = x.rank == 3 and x.lens[1] % block == 0 and x.lens[2] == places.lens[0]
    require(fits, f"{list(x.lens)} must be [N, C × {block}, {places.lens[0]}]")
    batch, channels = x.lens[0], x.lens[1] // block
    updates = x.reshape((batch * channels, block, x.lens[2])).transpose((2, 1, 0))
    image = _scatter(full((pixels + 1, batch * channels), 0, x.type), places, updates, "add")
    return image.slice(0, 0, pixels).transpose((1, 0)).reshape((batch, channels, *image_shape))
