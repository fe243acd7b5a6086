"""The folder for symbolic lengths: it follows them through shape arithmetic, and measures what data decides."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count as count_from
from typing import Any

import numpy as np

from nibble.builders.basic import flattened, holding
from nibble.builders.folding import SHAPE_SIZED, Folder
from nibble.builders.following import Unknown, as_ratio, follow, is_number, unknown
from nibble.builders.unifying import Unifier
from nibble.graph import Array, ElementType, Op, Value, ops, originating
from nibble.graph.module import in_order
from nibble.graph.shape import LengthsDiffer
from nibble.graph.value import literal
from nibble_runtime.errors import Error
from nibble_runtime.sizes import (
    LONGEST,
    Condition,
    Length,
    NeedsValue,
    Size,
    Symbol,
    assume,
    is_fixed,
    lower_bound,
    recording_assumptions,
    upper_bound,
)

MOST_UNIFIED = 12
"""How many pairs of lengths one node may unify. A length that the node itself makes could differ anew without end."""

_SIZES = "\0sizes"
"""Stands among a value's inputs for the symbols that it depends on."""


def _is_small(x: Value) -> bool:
    return is_fixed(*x.lens) and x.shape.elements <= SHAPE_SIZED


class SymbolicFolder(Folder):
    is_symbolic = True

    def __init__(self, symbols: Iterable[Symbol] = ()) -> None:
        """`symbols` are those of the inputs' shapes."""
        super().__init__({})
        self.unifier = Unifier(symbols)
        taken = {symbol.name for symbol in self.unifier.symbols}
        self._names = (name for number in count_from() if (name := f"measured_{number}") not in taken)
        self._followed: dict[Value, Array] = {}
        self._measured: dict[tuple[Value, int, int, int], Length] = {}
        self._twins: dict[Value, Value] = {}
        self._definitions: dict[tuple[Op, tuple[Value, ...]], Value] = {}

    def contents(self, x: Value, progress: Sequence[Value] = ()) -> Array:
        if self.is_constant(x):
            return super().contents(x)
        if _is_small(x) and all(map(is_number, (held := self._follow(x)).flat)):
            return np.array(held.tolist(), x.type.dtype).reshape(x.lens)
        if inputs := sorted(self._inputs_of(x) - {_SIZES}):
            raise NeedsValue(f"needs the values of input {', '.join(map(repr, inputs))}")
        raise NeedsValue("needs a value that depends on the inputs' lengths")

    def followed(self, x: Value) -> tuple[Length | None, ...]:
        if self.is_constant(x):
            return super().followed(x)
        if not _is_small(x):
            raise NeedsValue(f"needs the values of a tensor of lengths {list(x.lens)}")
        ratios = map(as_ratio, self._follow(x).flat)
        return tuple(self.unifier.unified(n.numerator) if n and n.denominator == 1 else None for n in ratios)

    def lengths(self, x: Value, least: Length = 0, most: Length = LONGEST) -> tuple[Length, ...]:
        if self.is_constant(x):
            return super().lengths(x)
        bounds = max(lower_bound(least), -LONGEST), min(upper_bound(most), LONGEST)
        pairs = zip(self.followed(x), self._follow(x.convert(ElementType.I64)).flat, strict=True)
        return tuple(self._measure(held, *bounds) if n is None else n for n, held in pairs)

    def _measure(self, element: Unknown | Length, least: int, most: int) -> Length:
        if not isinstance(element, Unknown):
            return element
        if (key := (self._first_twin(element.value), element.index, least, most)) not in self._measured:
            size = Symbol(next(self._names), least, max(most, least + 1)).size  # Bounds that meet leave no symbol.
            self.guards.append(ops.Measure(size)(flattened(element.value).slice(0, element.index, element.index + 1)))
            self.unifier.add_measured(size)
            self._measured[key] = size
            assume(size <= most)
        return self.unifier.unified(self._measured[key])

    def new_length(self, most: int = LONGEST) -> Length:
        self.unifier.add_measured(size := Symbol(next(self._names), 0, min(max(most, 1), LONGEST)).size)
        return size

    def _first_twin(self, x: Value) -> Value:
        """The first value met that is computed just as `x` is. Exporters repeat a NonZero for each use of its mask."""
        for value in in_order([x], stop=self._twins.__contains__):
            if value not in self._twins:
                definition = value.op, tuple(self._twins[operand] for operand in value.inputs)
                self._twins[value] = self._definitions.setdefault(definition, value)
        return self._twins[x]

    def built(self, build: Callable[[list[Any]], list[Any]], inputs: list[Any], place: str) -> list[Any]:
        try:
            with self.requiring(place):
                return [self._simplified(y) if isinstance(y, Value) else y for y in self._unifying(build, inputs)]
        except Error as error:  # A list of lengths in a message shows their symbols' bounds, which only clutter it.
            for length in {self.unifier.unified(n) for x in inputs if isinstance(x, Value) for n in x.lens}:
                error.args = (str(error.args[0]).replace(repr(length), str(length)), *error.args[1:])
            raise

    def _unifying(self, build: Callable[[list[Any]], list[Any]], inputs: list[Any], unified: int = 0) -> list[Any]:
        aligned = [self.unifier.aligned(x) if isinstance(x, Value) else x for x in inputs]
        try:
            return build(aligned)
        except LengthsDiffer as error:
            held = {n for x in aligned if isinstance(x, Value) for n in x.lens}
            if unified == MOST_UNIFIED or not self.unifier.unify(error, held):
                raise
        except (TypeError, AttributeError) as error:  # A parser that was written for numbers alone.
            raise NeedsValue(f"needs fixed lengths ({error})") from error
        return self._unifying(build, inputs, unified + 1)

    @contextmanager
    def requiring(self, place: str) -> Iterator[None]:
        """Has a run check what is assumed inside the block, and blame `place`."""
        with recording_assumptions() as assumed:
            yield
        for condition in assumed:
            if Condition(-condition.slack) in assumed:
                self.unifier.note_zero(condition.slack)
                self.require(condition, f"{place} needs {_as_equation(condition)}")
            else:
                self.require(condition, f"{place} needs {condition}")

    def require(self, condition: Condition, message: str) -> None:
        if not any(isinstance(x.op, ops.Require) and x.op.slack == condition.slack for x in self.guards):
            with originating(""):
                self.guards.append(ops.Require(condition.slack, message)())

    @contextmanager
    def scope(self) -> Iterator[list[Value]]:
        outer = self.guards, self.unifier, self._measured, self._followed
        self.guards, self.unifier = [], self.unifier.copy()
        self._measured, self._followed = dict(self._measured), dict(self._followed)
        try:
            yield self.guards
        finally:
            self.guards, self.unifier, self._measured, self._followed = outer

    def _simplified(self, x: Value) -> Value:
        """`x`, made straight from the lengths that it holds, so that no kernel repeats the arithmetic."""
        if x.type.is_float or not _is_small(x) or _SIZES not in self._inputs_of(x):
            return x
        held = self._follow(x)
        if all(map(is_number, held.flat)):
            return literal(self.contents(x), x.type)
        if not all(isinstance(n, int | Size) for n in held.flat):
            return x
        self._followed[plain := holding(list(held.flat)).convert(x.type).reshape(x.lens)] = held
        return plain

    def _own_inputs(self, x: Value) -> list[str]:
        return super()._own_inputs(x) + [_SIZES] * bool(x.symbols)

    def _follow(self, x: Value) -> Array:
        def is_leaf(value: Value) -> bool:
            return value in self._followed or self.is_constant(value) or not all(map(_is_small, value.inputs))

        for value in in_order([x], stop=is_leaf):
            if value in self._followed:
                continue
            if self.is_constant(value):
                self._followed[value] = np.array(super().contents(value).tolist(), object).reshape(value.lens)
            elif is_leaf(value):
                self._followed[value] = unknown(value)
            else:
                self._followed[value] = follow(value, [self._followed[operand] for operand in value.inputs])
        return self._followed[x]


def _as_equation(condition: Condition) -> str:
    return " == ".join(sorted(str(condition).split(" >= "), key=lambda side: (side.isdecimal(), side)))
