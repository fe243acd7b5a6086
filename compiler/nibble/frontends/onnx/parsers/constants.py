"""Operators that make a tensor from attributes or from lengths."""

from onnx import TensorProto

from nibble.builders.arguments import Floats, Ints, Lens, Strings, require
from nibble.builders.basic import equal, full, holding, positions
from nibble.builders.indexing import arange
from nibble.frontends.onnx.parser import Node, parses, parses_contrib
from nibble.frontends.onnx.types import UnsupportedType, as_data_type, data_type, element_type
from nibble.graph import ElementType, Value
from nibble.graph.value import literal, scalar


@parses("Constant")
def constant(
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_string: str | None = None,
    value_strings: Strings | None = None,
) -> Value:
    if value_string is not None or value_strings is not None:
        raise UnsupportedType("STRING")
    given = [tensor for tensor in (value, sparse_value) if tensor]
    given += [literal(numbers, ElementType.I64) for numbers in (value_int, value_ints) if numbers is not None]
    given += [literal(numbers, ElementType.F32) for numbers in (value_float, value_floats) if numbers is not None]
    require(len(given) == 1, f"exactly one attribute must give the value, not {len(given)}")
    return given[0]


@parses("ConstantOfShape")
def constant_of_shape(lens: Lens, *, value: Value | None = None) -> Value:
    if value is None:
        return full(lens, 0, ElementType.F32)
    require(value.shape.elements == 1, f"value must hold one number, not {value.shape.elements}")
    return as_data_type(value.reshape(()).broadcast_to(lens), data_type(value))


@parses("ConstantFill")
def constant_fill(
    x: Value | None = None,
    *,
    node: Node,
    dtype: int = TensorProto.FLOAT,
    value: float = 0.0,
    shape: Ints = (),
    extra_shape: Ints = (),
    input_as_shape: bool = False,
) -> Value:
    if x:
        shape = node.folder.lengths(x) if input_as_shape else x.lens
    return full(shape + extra_shape, value, element_type(dtype))


@parses("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return holding(x.lens[start:end])


@parses("Size")
def size_of(x: Value) -> Value:
    return scalar(x.shape.elements, ElementType.I64)


@parses_contrib("Range")
def contrib_arange(start: Value, limit: Value, delta: Value | None = None, *, node: Node) -> Value:
    return arange(start, limit, delta or start.filled(1), node.folder)


@parses("Range")
def standard_arange(
    start: Value, limit: Value, delta: Value, *, node: Node, stash_type: int = TensorProto.FLOAT
) -> Value:
    return arange(start, limit, delta, node.folder, element_type(stash_type))


@parses("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.rank == 2, f"the input must be a matrix, not of lengths {list(x.lens)}")
    diagonal = equal(positions(x.lens, 1) - positions(x.lens, 0), k)
    return diagonal.convert(x.type if dtype is None else element_type(dtype))
