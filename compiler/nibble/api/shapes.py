"""`nibble.shape`, with its element types and dynamic dimensions."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from itertools import islice, product, starmap
from math import prod
from typing import Self

from nibble.frontends.onnx.options import Range
from nibble.graph import ElementType, Shape, ops
from nibble_runtime.errors import Error
from nibble_runtime.sizes import (
    Length,
    Symbol,
    evaluate,
    identifier_for,
    lower_bound,
    parse_length,
    symbols_in,
    upper_bound,
)

_MOST_OPTIMALS = 64

type_t = IntEnum("type_t", {type.spelling: type.value for type in ElementType})  # type: ignore[misc]
type_t.__str__ = Enum.__str__  # type: ignore[method-assign]


def whole_numbers(name: str, items: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, items))
    except TypeError:
        raise Error(f"{name} must be a list of whole numbers, not {items!r}") from None


@dataclass(frozen=True, eq=False, init=False)
class dynamic_dimension:
    """A length between `min` and `max`, or an expression of such: `dynamic_dimension("n * 3", {"n": ...})`."""

    min: int
    max: int
    optimals: Iterable[int]

    def __init__(
        self,
        min: int | str = 0,
        max: int | Mapping[str, dynamic_dimension] = 0,
        optimals: Iterable[int] = frozenset(),
    ) -> None:
        self._length: Length | None
        self.__dict__.update(min=min, max=max, optimals=optimals, _length=None)
        if isinstance(min, str):
            if not isinstance(max, Mapping):
                raise Error(f"the dimension {min[:200]!r} needs a dict from its symbols to their ranges, not {max!r}")
            self.__dict__.update(vars(self._of(parse_length(min, starmap(_symbol, max.items())))))

    @classmethod
    def _of(cls, length: Length | Range) -> Self:
        if isinstance(length, Range):
            made = cls(length.min, length.max, frozenset(length.optimals))
            return made if length.length is None else cls._of(length.length)
        least, most = builtins.max(lower_bound(length), 0), upper_bound(length)
        symbols = sorted(symbols_in(length), key=str)
        choices = islice(product(*(x.optimals for x in symbols)), _MOST_OPTIMALS if symbols else 0)
        optimals = (evaluate(length, {x.name: n for x, n in zip(symbols, each, strict=True)}) for each in choices)
        made = cls(least, most, frozenset(n for n in optimals if n >= 0))
        made.__dict__["_length"] = length if symbols else None
        return made

    def is_fixed(self) -> bool:
        return self.min == self.max

    def is_symbolic(self) -> bool:
        return self._length is not None

    def __eq__(self, other: object) -> bool:
        """Whether the ranges are the same, and the expressions too if both have one."""
        if not isinstance(other, dynamic_dimension):
            return NotImplemented
        same_range = (self.min, self.max, set(self.optimals)) == (other.min, other.max, set(other.optimals))
        return same_range and (self._length is None or other._length is None or self._length == other._length)

    def __hash__(self) -> int:
        return hash((self.min, self.max))

    def __str__(self) -> str:
        return str(self._length) if self.is_symbolic() else repr(self)


def _symbol(name: str, dimension: dynamic_dimension) -> Symbol:
    span = length_or_range(f"symbol {name!r}", dimension)
    if not isinstance(name, str) or (isinstance(span, Range) and span.length is not None):
        raise Error(f"a symbol is a name with a plain range, not {name!r} with {dimension}")
    if not isinstance(span, Range):
        return Symbol(name, span, span)
    return span.symbol(name)


def length_or_range(option: str, dimension: dynamic_dimension | int) -> int | Range:
    if not isinstance(dimension, dynamic_dimension):
        return whole_numbers(option, [dimension])[0]
    least, most = whole_numbers(option, [dimension.min, dimension.max])
    optimals = tuple(sorted(set(whole_numbers(f"{option}: optimals", dimension.optimals))))
    if not 0 <= least <= most:
        raise Error(f"{option}: a range must rise from 0 or more, not from {least} to {most}")
    if outside := [n for n in optimals if not least <= n <= most]:
        raise Error(f"{option}: optimal length {outside[0]} is outside the range {least} to {most}")
    return least if least == most else Range(least, most, optimals, length=dimension._length)


def _stand_in(dimension: int | Range, name: str) -> Length:
    """The dimension as a length. A plain range becomes a symbol called `name`."""
    if not isinstance(dimension, Range):
        return dimension
    return dimension.symbol(name).size if dimension.length is None else dimension.length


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
        if dyn_dims is None:
            lens = whole_numbers("lens", lens)
        else:
            lens = [_stand_in(n, f"d{axis}") for axis, n in enumerate(self._dims)]
        if strides is not None and permutation is not None:
            raise Error("a shape takes strides or a permutation, not both")
        strides = None if strides is None else whole_numbers("strides", strides)
        self._shape = Shape(ElementType.parse(type), lens, strides)
        if permutation is not None:
            self._shape = ops.Layout(whole_numbers("permutation", permutation)).shape(self._shape)

    @classmethod
    def _of(cls, inner: Shape) -> Self:
        if not inner.is_fixed:
            return cls._spanning(inner.type, inner.lens)
        return cls(type=inner.type.value, lens=inner.lens, strides=inner.strides)

    @classmethod
    def _spanning(cls, type: ElementType, dims: Iterable[Length | Range]) -> Self:
        return cls(type=type.value, dyn_dims=list(map(dynamic_dimension._of, dims)))

    def type(self) -> IntEnum:
        return type_t(self._shape.type.value)

    def type_string(self) -> str:
        return self._shape.type.spelling

    def type_size(self) -> int:
        return self._shape.type.size

    def lens(self) -> list[int]:
        return [n.max if isinstance(n, Range) else n for n in self._dims] or list(self._shape.lens)

    def strides(self) -> list[int]:
        return list(map(upper_bound, self._shape.strides))

    def ndim(self) -> int:
        return self._shape.rank

    def elements(self) -> int:
        return prod(self.lens())

    def bytes(self) -> int:
        return upper_bound(self._shape.span) * self._shape.type.size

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
        return list(map(dynamic_dimension._of, self._dims)) if self.dynamic() else []

    def _moving_strides(self) -> list[int]:
        return [stride for length, stride in zip(self.lens(), self.strides(), strict=True) if length > 1]

    def sub_shapes(self) -> list[shape]:
        """The shapes of a tuple's members, or an empty list for a tensor's shape."""
        return []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and self._key() == other._key()

    def _key(self) -> object:
        return self._shape.type, self.dyn_dims() or self._shape, self.sub_shapes()

    def __hash__(self) -> int:
        return hash((self._shape.type, *self.lens()))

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


def unwrap_shape(given: shape, parameter: str | None = None) -> Shape:
    """Only a `parameter` may be dynamic. Each of its plain ranges becomes a symbol that is named after it."""
    if not isinstance(given, shape) or isinstance(given, TupleShape):
        raise Error(f"expected a nibble.shape, not {given!r}")
    if not given.dynamic():
        return given._shape
    if parameter is None:
        raise Error(f"expected fixed lengths, not {given}; only a parameter can be dynamic")
    lens = [_stand_in(n, identifier_for(f"{parameter}_d{axis}")) for axis, n in enumerate(given._dims)]
    return Shape(given._shape.type, lens)
