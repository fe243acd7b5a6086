"""`nibble.shape`, with its element types and dynamic dimensions."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Self

from nibble.frontends.onnx.options import Range
from nibble.graph import ElementType, Shape, ops
from nibble_runtime.errors import Error

type_t = IntEnum("type_t", {type.spelling: type.value for type in ElementType})  # type: ignore[misc]
type_t.__str__ = Enum.__str__  # type: ignore[method-assign]


def whole_numbers(name: str, items: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, items))
    except TypeError:
        raise Error(f"{name} must be a list of whole numbers, not {items!r}") from None


@dataclass(frozen=True)
class dynamic_dimension:
    """A length that lies between `min` and `max`."""

    min: int = 0
    max: int = 0
    optimals: Iterable[int] = frozenset()

    def is_fixed(self) -> bool:
        return self.min == self.max


def length_or_range(option: str, dimension: dynamic_dimension | int) -> int | Range:
    if not isinstance(dimension, dynamic_dimension):
        return whole_numbers(option, [dimension])[0]
    least, most = whole_numbers(option, [dimension.min, dimension.max])
    optimals = tuple(sorted(set(whole_numbers(f"{option}: optimals", dimension.optimals))))
    if not 0 <= least <= most:
        raise Error(f"{option}: a range must rise from 0 or more, not from {least} to {most}")
    if outside := [n for n in optimals if not least <= n <= most]:
        raise Error(f"{option}: optimal length {outside[0]} is outside the range {least} to {most}")
    return least if least == most else Range(least, most, optimals)


class shape:
    """An element type with lengths and strides. `permutation` lists the axes in memory, outermost first."""

    def __init__(
        self,
        *,
        type: str | int = "float",
        lens: Sequence[int] = (1,),
        strides: Sequence[int] | None = None,
        permutation: Sequence[int] | None = None,
        dyn_dims: Sequence[dynamic_dimension] | None = None,
    ) -> None:
        self._dims = tuple(length_or_range("dyn_dims", dimension) for dimension in dyn_dims or ())
        if dyn_dims is not None:
            lens = [n.max if isinstance(n, Range) else n for n in self._dims]
        if strides is not None and permutation is not None:
            raise Error("a shape takes strides or a permutation, not both")
        strides = None if strides is None else whole_numbers("strides", strides)
        self._shape = Shape(ElementType.parse(type), whole_numbers("lens", lens), strides)
        if permutation is not None:
            self._shape = ops.Layout(whole_numbers("permutation", permutation)).shape(self._shape)

    @classmethod
    def _of(cls, inner: Shape) -> Self:
        return cls(type=inner.type.value, lens=inner.lens, strides=inner.strides)

    @classmethod
    def _spanning(cls, type: ElementType, dims: Iterable[int | Range]) -> Self:
        ranges = [n if isinstance(n, Range) else Range(n, n) for n in dims]
        return cls(type=type.value, dyn_dims=[dynamic_dimension(n.min, n.max, n.optimals) for n in ranges])

    def type(self) -> IntEnum:
        return type_t(self._shape.type.value)

    def type_string(self) -> str:
        return self._shape.type.spelling

    def type_size(self) -> int:
        return self._shape.type.size

    def lens(self) -> list[int]:
        return list(self._shape.lens)

    def strides(self) -> list[int]:
        return list(self._shape.strides)

    def ndim(self) -> int:
        return self._shape.rank

    def elements(self) -> int:
        return self._shape.elements

    def bytes(self) -> int:
        return self._shape.span * self._shape.type.size

    def standard(self) -> bool:
        return self._shape.is_standard

    def packed(self) -> bool:
        return self._shape.span == self._shape.elements and not self.broadcasted()

    def transposed(self) -> bool:
        strides = [stride for stride in self._moving_strides() if stride]
        return strides != sorted(strides, reverse=True)

    def broadcasted(self) -> bool:
        return 0 in self._moving_strides()

    def scalar(self) -> bool:
        return not any(self._shape.strides)

    def dynamic(self) -> bool:
        """Whether an axis has a range of lengths. `lens` then gives the largest."""
        return any(isinstance(n, Range) for n in self._dims)

    def dyn_dims(self) -> list[dynamic_dimension]:
        """The range of each axis, or an empty list if the shape is not dynamic."""
        ranges = [n if isinstance(n, Range) else Range(n, n) for n in self._dims] if self.dynamic() else []
        return [dynamic_dimension(n.min, n.max, frozenset(n.optimals)) for n in ranges]

    def _moving_strides(self) -> list[int]:
        return [stride for length, stride in zip(self._shape.lens, self._shape.strides, strict=True) if length > 1]

    def sub_shapes(self) -> list[shape]:
        """The shapes of a tuple's members, or an empty list for a tensor's shape."""
        return []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and self._key() == other._key()

    def _key(self) -> object:
        return self._shape, self.dyn_dims(), self.sub_shapes()

    def __hash__(self) -> int:
        return hash(self._shape)

    def __repr__(self) -> str:
        if self.dynamic():
            return f"dynamic, {self._shape.type}, {{{', '.join(map(str, self._dims))}}}"
        return str(self._shape)

    type_t = type_t
    dynamic_dimension = dynamic_dimension


class TupleShape(shape):
    """The shape of an instruction with several results. It has no lengths of its own."""

    def __init__(self, parts: Iterable[Shape]) -> None:
        super().__init__(lens=())
        self._parts = list(map(shape._of, parts))

    def type(self) -> IntEnum:
        raise Error(f"a tuple has no element type; take one of {self} with get_tuple_elem")

    def type_string(self) -> str:
        return "tuple_type"

    def bytes(self) -> int:
        return sum(part.bytes() for part in self._parts)

    def sub_shapes(self) -> list[shape]:
        return list(self._parts)

    def __repr__(self) -> str:
        return str(self._parts)


def unwrap_shape(given: shape) -> Shape:
    if not isinstance(given, shape) or isinstance(given, TupleShape):
        raise Error(f"expected a nibble.shape, not {given!r}")
    if given.dynamic():
        raise Error(f"expected fixed lengths, not {given}; only a model read from ONNX can be dynamic")
    return given._shape
