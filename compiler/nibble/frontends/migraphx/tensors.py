"""Shapes and tensors as MIGraphX saves them. It has no rank 0: its scalar has lengths {1} and strides {0}."""

from pathlib import Path

import numpy as np

from nibble.builders.limits import check_size
from nibble.frontends.migraphx.encodings import Blob, Tree, binary, field, from_msgpack, items, to_msgpack
from nibble.graph import Array, ElementType, Shape, Value
from nibble.graph.value import literal
from nibble_runtime.atomic import write_atomically
from nibble_runtime.errors import Error

TUPLE_TYPE = "tuple_type"


def scalar_shape(type: ElementType) -> Shape:
    return Shape(type, (1,), (0,))


def is_scalar(x: Value) -> bool:
    return x.shape == scalar_shape(x.type)


def as_scalar(x: Value) -> Value:
    return x.reshape(()).broadcast_to((1,))


def with_rank(x: Value) -> Value:
    return x if x.rank else as_scalar(x)


def check_type(type: ElementType, owner: str) -> None:
    if type is ElementType.E8M0:
        raise Error(f"{owner} holds {type}, which MIGraphX does not have; convert it to float_type")


def constant(data: Array, type: ElementType) -> Value:
    """A literal. Its axes of stride 0 become a broadcast, so they take no memory."""
    if data.shape == (1,) and data.strides == (0,):
        return as_scalar(literal(data, type))
    repeats = [length > 1 and not stride for length, stride in zip(data.shape, data.strides, strict=True)]
    stored = data[tuple(slice(1 if repeated else None) for repeated in repeats)] if any(repeats) else data
    return literal(np.asarray(stored, order="C"), type).broadcast_to(data.shape)


def shape_tree(shape: Shape | tuple[Shape, ...] | None) -> Tree:
    """The saved form of the shape of a tensor, of a tuple, or of nothing."""
    tree: Tree = {"lens": [], "strides": [], "sub_shapes": [], "dynamic_dimensions": None, "dyn_strides": None}
    if isinstance(shape, tuple):
        return {"type": TUPLE_TYPE, **tree, "sub_shapes": list(map(shape_tree, shape))}
    if shape is None:
        return {"type": ElementType.F32.spelling, **tree}
    shape = shape if shape.rank else scalar_shape(shape.type)
    return {"type": shape.type.spelling, **tree, "lens": list(shape.lens), "strides": list(shape.strides)}


def read_shape(tree: Tree) -> Shape:
    """Reads a saved shape. One with no lengths has no elements."""
    if (name := field(tree, "type", str)) == TUPLE_TYPE:
        raise Error("a tuple is not supported here; give its elements one by one")
    if field(tree, "dynamic_dimensions", list):
        raise Error("a dynamic shape is not supported here; save it with fixed lengths, or give the ONNX model")
    shape = Shape(ElementType.parse(name), items(tree, "lens", int) or [0], items(tree, "strides", int) or None)
    check_size(shape)
    return shape


def tensor_tree(x: Value) -> Tree:
    """The saved form of `x`, which was made by `constant`."""
    stored = x
    while stored.inputs:
        [stored] = stored.inputs
    data = np.ascontiguousarray(stored.op.evaluate()).reshape(-1).view(np.uint8)
    return {"shape": shape_tree(x.shape), "data": Blob(data.data)}


def read_tensor(tree: Tree) -> tuple[Array, ElementType]:
    """Reads a saved tensor, as an array that has the strides of the file."""
    shape, data = read_shape(field(tree, "shape", dict)), binary(tree, "data")
    if len(data) != (size := shape.span * shape.type.size):
        raise Error(f"{shape} takes {size} bytes, but its data has {len(data)}")
    moving = [(n, stride if n > 1 else min(stride, 1)) for n, stride in zip(shape.lens, shape.strides, strict=True)]
    if not size:
        return np.empty(shape.lens, shape.type.dtype), shape.type
    if Shape(shape.type, [n for n, stride in moving if stride]).elements > shape.span:
        raise Error(f"the strides of {shape} overlap")
    storage = np.frombuffer(data, np.uint8).copy()  # Aligned, and writable.
    storage = storage != 0 if shape.type is ElementType.BOOL else storage
    strides = [stride * shape.type.size for _, stride in moving]
    return np.ndarray(shape.lens, shape.type.dtype, storage.data, strides=strides), shape.type


def load_argument(path: Path) -> tuple[Array, ElementType]:
    """Reads a file that MIGraphX's `argument.save` wrote."""
    try:
        return read_tensor(from_msgpack(path.read_bytes()))
    except OSError as error:
        raise Error(f"{path}: cannot read: {error.strerror}") from None
    except Error as error:
        raise Error(f"{path}: {error}") from None


def read_argument(path: Path) -> Array:
    return load_argument(path)[0]


def save_argument(data: Array, type: ElementType, path: Path) -> None:
    check_type(type, "the argument")
    write_atomically(path, to_msgpack(tensor_tree(constant(data, type))))
