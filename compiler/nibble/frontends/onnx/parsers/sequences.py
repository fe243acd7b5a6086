"""Sequences and optionals. Lengths and positions are settled at import, so only tensors reach the graph."""

from collections.abc import Iterable

from nibble.builders.arguments import as_tensor, require
from nibble.builders.basic import concat, pick, split, stack
from nibble.builders.limits import check_steps
from nibble.frontends.onnx.parser import Graph, Node, parses
from nibble.frontends.onnx.types import Item, TensorSequence
from nibble.graph import Array, ElementType, Value
from nibble.graph.value import literal


def sequence_of(items: Iterable[Item]) -> TensorSequence:
    return TensorSequence(tuple(map(as_tensor, items)))


def _position(position: int, length: int, last: int) -> int:
    require(-length <= position <= last, f"position {position} is outside a sequence of {length} tensors")
    return position + length if position < 0 else position


@parses("SequenceEmpty")
def empty(*, dtype: int = 1) -> TensorSequence:
    return TensorSequence(())


@parses("SequenceConstruct")
def construct(*tensors: Value) -> TensorSequence:
    return TensorSequence(tensors)


@parses("SequenceLength")
def length(sequence: TensorSequence) -> Value:
    return literal(len(sequence.tensors), ElementType.I64)


@parses("SequenceAt")
def at(sequence: TensorSequence, position: int) -> Value:
    count = len(sequence.tensors)
    return sequence.tensors[_position(position, count, count - 1)]


@parses("SequenceInsert")
def insert(sequence: TensorSequence, x: Value, position: int | None = None) -> TensorSequence:
    count = len(sequence.tensors)
    index = count if position is None else _position(position, count, count)
    return TensorSequence((*sequence.tensors[:index], x, *sequence.tensors[index:]))


@parses("SequenceErase")
def erase(sequence: TensorSequence, position: int = -1) -> TensorSequence:
    count = len(sequence.tensors)
    index = _position(position, count, count - 1)
    return TensorSequence(sequence.tensors[:index] + sequence.tensors[index + 1 :])


@parses("SequenceMap")
def sequence_map(sequence: TensorSequence, *others: Item, node: Node, body: Graph) -> list[TensorSequence]:
    count = len(sequence.tensors)
    columns = [other.tensors if isinstance(other, TensorSequence) else (other,) * count for other in others]
    results = [body(*row) for row in zip(sequence.tensors, *columns, strict=True)]
    return [sequence_of(result[i] for result in results) for i in range(len(node.outputs))]


@parses("ConcatFromSequence")
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: bool = False) -> Value:
    require(sequence.tensors, "the sequence is empty")
    return (stack if new_axis else concat)(sequence.tensors, axis)


@parses("SplitToSequence")
def split_to_sequence(
    x: Value, lengths: Array | None = None, *, axis: int = 0, keepdims: bool = True
) -> TensorSequence:
    total = x.lens[x.shape.axis(axis)]
    check_steps(total)
    if lengths is None:
        return sequence_of(x.slice(axis, i, i + 1) if keepdims else pick(x, axis, i) for i in range(total))
    require(lengths.dtype.kind in "iu", f"the lengths must be integers, not {lengths.dtype}")
    if lengths.ndim == 0:
        require((size := int(lengths)) > 0, f"the length of a part must be positive, not {lengths}")
        return sequence_of(x.slice(axis, start, min(start + size, total)) for start in range(0, total, size))
    require(lengths.sum() == total and all(lengths >= 0), f"{lengths.tolist()} does not split a length of {total}")
    return sequence_of(split(x, axis, lengths.tolist()))


@parses("Optional")
def optional(contents: Item = None, **ignored: object) -> Item:
    return contents


@parses("OptionalHasElement")
def has_element(optional: Item = None) -> Value:
    return literal(optional is not None)


@parses("OptionalGetElement")
def get_element(optional: Item) -> Item:
    require(optional is not None, "the optional is empty")
    return optional
