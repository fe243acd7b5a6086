"""Operators that read at places given by data. Each becomes one gather."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Literal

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
from nibble.frontends.onnx.parser import parses, require
from nibble.graph import ElementType, Value, ops
from nibble.graph.shape import row_major


def from_front(indices: Value, length: int) -> Value:
    """`indices` as i64, with a negative one counted from the end."""
    require(indices.type.is_integer, f"indices must be integers, not {indices.type}")
    indices = indices.convert(ElementType.I64)
    return where(less(indices, 0), indices + length, indices)


def offsets(coordinates: Sequence[Value], strides: Sequence[int]) -> Value:
    terms = (x if stride == 1 else x * stride for x, stride in zip(coordinates, strides, strict=True))
    return reduce(add, terms)


def element_offsets(x: Value, indices: Value, axis: int) -> Value:
    """Places in the flattened `x`: each index replaces its own position on `axis`."""
    axis = x.shape.axis(axis)
    fits = indices.rank == x.rank and all(i == axis or n <= x.lens[i] for i, n in enumerate(indices.lens))
    require(fits, f"indices {list(indices.lens)} must lie within the data {list(x.lens)} on every axis but {axis}")
    chosen = from_front(indices, x.lens[axis])
    return offsets([chosen if i == axis else positions(indices.lens, i) for i in range(x.rank)], row_major(x.lens))


def row_offsets(x: Value, indices: Value, batch_dims: int = 0) -> tuple[Value, int]:
    """Row numbers in `as_matrix(x, depth)` for the coordinates on the last axis of `indices`, and that depth."""
    fits = 0 <= batch_dims < indices.rank and indices.lens[:batch_dims] == x.lens[:batch_dims]
    fits = fits and batch_dims + indices.lens[-1] <= x.rank
    require(fits, f"indices {list(indices.lens)} with {batch_dims} batch axes do not fit the data {list(x.lens)}")
    lens, depth = indices.lens[:-1], batch_dims + indices.lens[-1]
    coordinates = [positions(lens, axis) for axis in range(batch_dims)]
    coordinates += [from_front(pick(indices, -1, i), n) for i, n in enumerate(x.lens[batch_dims:depth])]
    rows = offsets(coordinates, row_major(x.lens[:depth])) if depth else full((), 0, ElementType.I64)
    return rows.broadcast_to(lens), depth


@parses("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return take(x, indices, axis)


@parses("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return take(flattened(x), element_offsets(x, indices, axis))


@parses("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    rows, depth = row_offsets(x, indices, batch_dims)
    return take(as_matrix(x, depth), rows).reshape(rows.lens + x.lens[depth:])


@parses("OneHot")
def one_hot(indices: Value, depth: float, values: Value, *, axis: int = -1) -> Value:
    require(depth >= 0, f"depth must not be negative, not {depth}")
    require(values.lens == (2,), f"values must be [off, on], not of lengths {list(values.lens)}")
    chosen = unsqueeze(from_front(indices.convert(ElementType.I64), int(depth)), axis)
    return where(equal(chosen, along(iota(int(depth)), axis, chosen.rank)), pick(values, 0, 1), pick(values, 0, 0))


@parses("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0) -> Value:
    require(x.rank >= 2 and batch_axis != time_axis, "the input must have a batch axis and a separate time axis")
    batch = x.lens[batch_axis]
    require(lengths.lens == (batch,), f"sequence_lens {list(lengths.lens)} must have one length for each of {batch}")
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
