"""Gives symbols values: those of a run, those that are merely expected, or other expressions."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass, replace
from types import MappingProxyType
from typing import Any, TypeVar

from nibble_runtime.sizes.algebra import Length, Size, Symbol

Values = Mapping[str, int]
"""The value of each symbol, by its name."""

Holder = TypeVar("Holder")

TYPICAL = 128
"""What a symbol with no optimal value is expected to be, as far as its bounds allow."""

_expected: ContextVar[Values] = ContextVar("expected", default=MappingProxyType({}))


def is_fixed(*lengths: Length) -> bool:
    return Size not in map(type, lengths)


def evaluate(length: Length, values: Values) -> int:
    return length.compiled(values) if isinstance(length, Size) else length


def solve(equations: Iterable[tuple[Length, int]], known: Mapping[str, int] = {}) -> dict[str, int]:
    """Finds the symbols from lengths and their numbers, as far as each is a multiple of one unknown, plus a number.

    It does not check that the numbers agree, or that they are within bounds.
    """
    values = dict(known)
    waiting = [
        (n, number) for n, number in equations if isinstance(n, Size) and {x.name for x in n.symbols} - set(known)
    ]
    for _ in waiting:
        before = len(values)
        for length, number in waiting:
            match getattr(substituted(length, values), "terms", ()):
                case [([Symbol(name)], k)]:
                    values[name] = number // k
                case [([Symbol(name)], k), ((), constant)]:
                    values[name] = (number - constant) // k
        if len(values) == before:
            break
    return values


def hint(length: Length) -> int:
    """A likely value, and a positive one for a symbolic length. It may choose a tile, but never decide a result."""
    return max(length.mapped(_likely), 1) if isinstance(length, Size) else length


def _likely(symbol: Symbol) -> int:
    return _expected.get().get(symbol.name, max(symbol.optimals, default=min(max(TYPICAL, symbol.min), symbol.max)))


@contextmanager
def expecting(values: Values) -> Iterator[None]:
    """Inside the block, `hint` goes by these values."""
    token = _expected.set(values)
    try:
        yield
    finally:
        _expected.reset(token)


def symbols_in(holder: object) -> frozenset[Symbol]:
    """The symbols of a length, or of all the lengths in tuples, lists and dataclasses, however deep."""
    if isinstance(holder, Size):
        return holder.symbols
    if is_dataclass(holder):
        holder = [getattr(holder, field.name) for field in fields(holder)]
    return frozenset().union(*map(symbols_in, holder)) if isinstance(holder, tuple | list) else frozenset()


def substituted(holder: Holder, lengths: Mapping[str, Length]) -> Holder:
    """A length, or a tuple or dataclass that holds some, with `lengths` in place of the symbols of those names."""
    item: Any = holder
    if isinstance(item, Size):
        item = item.mapped(lambda symbol: lengths.get(symbol.name, symbol.size))
    elif isinstance(item, tuple):
        item = tuple(substituted(x, lengths) for x in item)
    elif symbols_in(item):
        item = replace(item, **{field.name: substituted(getattr(item, field.name), lengths) for field in fields(item)})
    return item
