"""Operators that read at indices given by data. Each becomes one gather."""

from typing import Literal

from nibble.builders.arguments import require
from nibble.builders.basic import along, as_matrix, less, positions, take, where
from nibble.builders.indexing import gather_elements, gather_nd, offsets, one_hot
from nibble.frontends.onnx.parser import parses
from nibble.graph import ElementType, Value, ops

parses("GatherElements")(gather_elements)
parses("GatherND")(gather_nd)
parses("OneHot")(one_hot)


@parses("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return take(x, indices, axis)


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
