"""What the host does between launches. A plan and an executable both list these, and differ in how they name buffers.

In such a list, an integer is the position of a launch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from nibble_runtime.errors import Error
from nibble_runtime.sizes import Length, Symbol, symbols_in

B = TypeVar("B")
C = TypeVar("C")

MOST_NESTING = 32


@dataclass(frozen=True)
class Measure(Generic[B]):
    """Waits for the launches so far, and gives `symbol` the i64 at the start of `buffer`."""

    symbol: Symbol
    buffer: B
    node: str = ""


@dataclass(frozen=True)
class Check:
    """Fails the run with `message` if `slack` is negative."""

    slack: Length
    message: str
    is_limit: bool = False
    """Whether it is a limit of the machine, which no other compilation would lift."""


@dataclass(frozen=True)
class Assign:
    """Gives all the symbols their lengths at once."""

    symbols: tuple[Symbol, ...]
    lengths: tuple[Length, ...]


@dataclass(frozen=True)
class Swap(Generic[B]):
    """`first` takes the contents of `second`, which loses them: the two exchange their storage."""

    first: B
    second: B


@dataclass(frozen=True)
class Loop(Generic[B]):
    """Runs `body` up to `count` times, while `condition` is not 0. `counter` is the number of trips made so far."""

    counter: Symbol
    count: Length
    body: Control[B]
    condition: Length = 1


@dataclass(frozen=True)
class Branch(Generic[B]):
    """Runs `then` unless `condition` is 0, and `otherwise` if it is."""

    condition: Length
    then: Control[B]
    otherwise: Control[B]


Action: TypeAlias = int | Measure[B] | Check | Assign | Swap[B] | Loop[B] | Branch[B]
Control: TypeAlias = tuple[Action[B], ...]


def bodies_of(action: Action[B]) -> tuple[Control[B], ...]:
    match action:
        case Loop():
            return (action.body,)
        case Branch():
            return action.then, action.otherwise
    return ()


def buffers_of(action: Action[B]) -> tuple[B, ...]:
    """The buffers that the host itself touches."""
    match action:
        case Measure():
            return (action.buffer,)
        case Swap():
            return action.first, action.second
    return ()


def flattened(control: Control[B]) -> Iterator[Action[B]]:
    """Every action, each followed by those inside it."""
    for action in control:
        yield action
        for body in bodies_of(action):
            yield from flattened(body)


def with_buffers(control: Control[B], change: Callable[[B], C]) -> Control[C]:
    def changed(action: Action[B]) -> Action[C]:
        match action:
            case Measure(symbol, buffer, node):
                return Measure(symbol, change(buffer), node)
            case Swap(first, second):
                return Swap(change(first), change(second))
            case Loop(counter, count, body, condition):
                return Loop(counter, count, with_buffers(body, change), condition)
            case Branch(condition, then, otherwise):
                return Branch(condition, with_buffers(then, change), with_buffers(otherwise, change))
        return action

    return tuple(map(changed, control))


def check_symbols(control: Control[B], known: Set[str], needed_by: Callable[[int], Iterable[str]]) -> set[str]:
    """Raises `Error` if a symbol is used before it has a value. Gives the names that have one at the end."""
    known = set(known)
    for action in control:
        if isinstance(action, int):
            require_known(needed_by(action), known, f"launch {action + 1}")
            continue
        lengths = [getattr(action, name, 0) for name in ("slack", "lengths", "count", "condition")]
        require_known((x.name for x in symbols_in(lengths)), known, f"a {type(action).__name__.lower()} step")
        match action:
            case Measure(symbol):
                known.add(symbol.name)
            case Assign(symbols):
                known.update(x.name for x in symbols)
            case Loop(counter, _, body):
                known.add(counter.name)
                check_symbols(body, known, needed_by)
            case Branch(_, then, otherwise):
                known = check_symbols(then, known, needed_by) & check_symbols(otherwise, known, needed_by)
    return known


def require_known(needed: Iterable[str], known: Set[str], user: str) -> None:
    if unknown := sorted(set(needed) - known):
        raise Error(f"{user} uses the symbol {unknown[0]}, which no input's shape gives and no earlier step sets")
