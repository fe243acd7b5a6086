"""Writes at indices that are given by data. Each becomes one scatter of rows, or one gather."""

from typing import Literal

from nibble.builders.arguments import require
from nibble.builders.basic import (
    along,
    as_matrix,
    at_least_f32,
    both,
    clamp,
    flattened,
    full,
    less,
    positions,
    scatter_rows,
    where,
)
from nibble.builders.indexing import element_offsets, gather_elements, row_offsets
from nibble.graph import ElementType, Value, ops

ScatterMode = Literal["none", "add", "mul", "min", "max", "mean"]


def scatter_reduce(data: Value, rows: Value, updates: Value, reduction: ScatterMode) -> Value:
    """Scatters into the matrix `data`, from `updates`, which has a row for each index in `rows`."""
    rows = flattened(rows)
    updates = updates.reshape((*rows.lens, data.lens[1]))
    if reduction == "none":
        return scatter_rows(data, rows, updates)
    if reduction != "mean":
        result = scatter_rows(at_least_f32(data), rows, at_least_f32(updates), ops.ScatterReduction[reduction])
        return result.convert(data.type)
    wide = at_least_f32(data).type if data.type.is_float else ElementType.I64
    sums = scatter_reduce(data.convert(wide), rows, updates.convert(wide), "add")
    counts = scatter_reduce(full((data.lens[0], 1), 1, wide), rows, full(rows.lens, 1, wide), "add")
    if not wide.is_float:
        sums -= ops.Mod()(sums, counts.broadcast_to(sums.lens))  # A mean of integers rounds down, not towards zero.
    return (sums / counts).convert(data.type)


def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: ScatterMode = "none"
) -> Value:
    require(indices.lens == updates.lens, f"updates {list(updates.lens)} must match indices {list(indices.lens)}")
    return scatter_reduce(as_matrix(x, x.rank), element_offsets(x, indices, axis), updates, reduction).reshape(x.lens)


def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: ScatterMode = "none") -> Value:
    rows, depth = row_offsets(x, indices)
    wanted = rows.lens + x.lens[depth:]
    require(updates.lens == wanted, f"updates must have lengths {list(wanted)}, not {list(updates.lens)}")
    return scatter_reduce(as_matrix(x, depth), rows, updates, reduction).reshape(x.lens)


def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    """Writes `update` into a KV cache from `starts` on. Its positions are consecutive, so this is a gather."""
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
