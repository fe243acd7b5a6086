"""`nibble.argument`, and the functions that make one."""

import ctypes
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from nibble.api.shapes import shape as shape_class
from nibble.api.shapes import unwrap_shape
from nibble.frontends.migraphx import tensors
from nibble.graph import Array, ElementType, Shape
from nibble.graph.shape import laid_out, strided_view
from nibble_runtime.errors import Error


class argument(np.ndarray):
    """A tensor's contents. It shares the memory of `buffer`, and `numpy.asarray` gives that memory back.

    It is an array only so as to have the buffer protocol. NumPy's functions make plain arrays of it.
    """

    _is_fp4x2 = False
    _is_pointer = False

    def __new__(cls, buffer: ArrayLike) -> Self:
        if isinstance(buffer, argument):
            return cls._of(np.asarray(buffer), buffer._type)
        try:
            array = np.asarray(memoryview(buffer) if isinstance(buffer, bytes) else buffer)
        except (TypeError, ValueError) as error:
            raise Error(f"an argument must be an array or a buffer: {error}") from None
        type = ElementType.of(array)
        if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
            array = array.astype(type.dtype, order="C")
        # NumPy may give a single element a stride of 0, which here would mark a scalar.
        return cls._of(array.reshape(()).reshape(1) if array.shape == (1,) else array, type)

    @classmethod
    def _of(cls, array: Array, type: ElementType) -> Self:
        made = np.asarray(array).view(cls)
        made._is_fp4x2 = type is ElementType.FP4X2
        return made

    @property
    def _type(self) -> ElementType:
        return ElementType.FP4X2 if self._is_fp4x2 else ElementType.of(self)

    def get_shape(self) -> shape_class:
        strides = [stride // self.itemsize for stride in self.strides] if self.size else None
        return shape_class._of(Shape(self._type, self.shape, strides))

    def tolist(self) -> list[Any]:
        """Returns the elements as one flat list, in row-major order."""
        return np.asarray(self).ravel().tolist()

    def data_ptr(self) -> int:
        return self.ctypes.data

    @staticmethod
    def save(arg: "argument", filename: str | PathLike[str]) -> None:
        """Saves an argument in MIGraphX's form: a msgpack map of the shape and the bytes."""
        contents = argument(arg)
        tensors.save_argument(np.asarray(contents), contents._type, Path(filename))

    @staticmethod
    def load(filename: str | PathLike[str]) -> "argument":
        return argument._of(*tensors.load_argument(Path(filename)))

    def __eq__(self, other: object) -> Any:
        if isinstance(other, argument):
            return self._type is other._type and np.array_equal(self, other)
        return np.asarray(self) == other if isinstance(other, np.ndarray) else False

    def __ne__(self, other: object) -> Any:
        return not equal if isinstance(equal := self == other, bool) else ~equal

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return super().__array_function__(function, types, _plain(args), kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return argument._of, (np.asarray(self), self._type)

    def __deepcopy__(self, memo: object = None) -> "argument":
        return argument._of(np.array(self), self._type)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<argument {self.get_shape()}: {np.asarray(self)}>"

    __str__ = __repr__


def _plain(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_plain, item))
    return np.asarray(item) if isinstance(item, argument) else item


def argument_from_pointer(shape: shape_class, address: int) -> argument:
    """Wraps the memory at `address`, which must stay valid. It is GPU memory for a program without `offload_copy`."""
    layout = unwrap_shape(shape)
    if not isinstance(address, int | np.integer) or not 0 < address < 1 << 64:
        raise Error(f"an address must be a positive whole number, not {address!r}")
    memory = (ctypes.c_uint8 * (layout.span * layout.type.size)).from_address(int(address))
    made = argument._of(strided_view(memory, layout), layout.type)
    made._is_pointer = True
    return made


def create_argument(s: shape_class, values: Sequence[float], /) -> argument:
    """Makes an argument from `values`, which holds one number for each element, in row-major order."""
    layout = unwrap_shape(s)
    array = _elements(values, layout.type)
    if not layout.rank and not array.size:  # How MIGraphX prints an empty literal.
        return argument._of(array, layout.type)
    if array.size != layout.elements:
        raise Error(f"{layout} has {layout.elements} elements, but {array.size} values were given")
    return _argument(array.reshape(layout.lens), layout)


def fill_argument(s: shape_class, value: float) -> argument:
    layout = unwrap_shape(s)
    return _argument(_elements([value], layout.type).reshape(()), layout)


def generate_argument(s: shape_class, seed: int = 0) -> argument:
    """Makes an argument of pseudo-random values. Floats are multiples of 1/16 in [-1, 1), as in MIGraphX."""
    layout = unwrap_shape(s)
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise Error(f"a seed must be a whole number that is not negative, not {seed!r}")
    noise = np.random.default_rng(seed).integers(0, 256, layout.lens, np.uint8)
    match layout.type:
        case ElementType.FP4X2:
            values = noise
        case ElementType.BOOL:
            values = noise % 2
        case ElementType.E8M0:
            values = np.exp2(noise % 8 - 4.0)
        case type if type.is_float:
            values = noise % 32 / np.float32(16) - 1
        case type:
            values = noise % 32 - np.int16(0 if type.is_unsigned else 16)
    return _argument(np.asarray(values).astype(layout.type.dtype), layout)


def _elements(values: Sequence[float], type: ElementType) -> Array:
    try:
        with np.errstate(over="ignore"):
            return np.array(values, np.float64).astype(type.dtype) if type.is_float else np.array(values, type.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise Error(f"the values do not fit {type}: {error}") from None


def _argument(contents: Array, layout: Shape) -> argument:
    return argument._of(laid_out(contents, layout), layout.type)
