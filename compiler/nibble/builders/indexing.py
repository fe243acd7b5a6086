"""Reads at indices that are given by data. Each becomes one gather."""

from collections.abc import Sequence
from functools import reduce
from math import ceil
from operator import add

from nibble.builders.arguments import require
from nibble.builders.basic import (
    along,
    as_matrix,
    equal,
    flattened,
    full,
    iota,
    less,
    pick,
    positions,
    take,
    unsqueeze,
    where,
)
from nibble.builders.folding import Folder
from nibble.graph import ElementType, Value
from nibble.graph.shape import row_major


def wrap_negative(indices: Value, length: int) -> Value:
    """`indices` as i64, with a negative one counted from the end."""
    require(indices.type.is_integer, f"indices must be integers, not {indices.type}")
    indices = indices.convert(ElementType.I64)
    return where(less(indices, 0), indices + length, indices)


def offsets(coordinates: Sequence[Value], strides: Sequence[int]) -> Value:
    terms = (x if stride == 1 else x * stride for x, stride in zip(coordinates, strides, strict=True))
    return reduce(add, terms)


def element_offsets(x: Value, indices: Value, axis: int) -> Value:
    """Offsets into the flattened `x`, where each index replaces its own position on `axis`."""
    axis = x.shape.axis(axis)
    fits = indices.rank == x.rank and all(i == axis or n <= x.lens[i] for i, n in enumerate(indices.lens))
    require(fits, f"indices {list(indices.lens)} must lie within the data {list(x.lens)} on every axis but {axis}")
    chosen = wrap_negative(indices, x.lens[axis])
    return offsets([chosen if i == axis else positions(indices.lens, i) for i in range(x.rank)], row_major(x.lens))


def row_offsets(x: Value, indices: Value, batch_dims: int = 0) -> tuple[Value, int]:
    """Row numbers in `as_matrix(x, depth)` for the coordinates on the last axis of `indices`, and that depth."""
    fits = 0 <= batch_dims < indices.rank and indices.lens[:batch_dims] == x.lens[:batch_dims]
    fits = fits and batch_dims + indices.lens[-1] <= x.rank
    require(fits, f"indices {list(indices.lens)} with {batch_dims} batch axes do not fit the data {list(x.lens)}")
    lens, depth = indices.lens[:-1], batch_dims + indices.lens[-1]
    coordinates = [positions(lens, axis) for axis in range(batch_dims)]
    coordinates += [wrap_negative(pick(indices, -1, i), n) for i, n in enumerate(x.lens[batch_dims:depth])]
    rows = offsets(coordinates, row_major(x.lens[:depth])) if depth else full((), 0, ElementType.I64)
    return rows.broadcast_to(lens), depth


def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return take(flattened(x), element_offsets(x, indices, axis))


def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    rows, depth = row_offsets(x, indices, batch_dims)
    return take(as_matrix(x, depth), rows).reshape(rows.lens + x.lens[depth:])


def one_hot(indices: Value, depth: float, values: Value, *, axis: int = -1) -> Value:
    require(depth >= 0, f"depth must not be negative, not {depth}")
    require(values.lens == (2,), f"values must be [off, on], not of lengths {list(values.lens)}")
    chosen = unsqueeze(wrap_negative(indices.convert(ElementType.I64), int(depth)), axis)
    return where(equal(chosen, along(iota(int(depth)), axis, chosen.rank)), pick(values, 0, 1), pick(values, 0, 0))


def arange(start: Value, limit: Value, delta: Value, folder: Folder, wide: ElementType = ElementType.F32) -> Value:
    """The numbers from `start` up to `limit`, in steps of `delta`. Floats narrower than f32 are computed in `wide`."""
    require(start.type is limit.type is delta.type, "start, limit and delta must have one type")
    first, last, step = (folder.contents(x).item() for x in (start, limit, delta))
    require(step, "delta must not be 0")
    start, delta = start.reshape(()), delta.reshape(())
    if not start.type.is_float:
        return start + iota(len(range(first, last, step)), start.type) * delta
    wide = start.type if start.type.size >= 4 else wide
    count = max(ceil((last - first) / step), 0)
    return (start.convert(wide) + iota(count, wide) * delta.convert(wide)).convert(start.type)
