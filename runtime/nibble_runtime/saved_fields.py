"""Reads JSON values with checks, and writes and reads the parts that a manifest and a plan have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from nibble_runtime.control import MOST_NESTING, Action, Assign, Branch, Check, Control, Loop, Measure, Swap
from nibble_runtime.errors import Error
from nibble_runtime.sizes import LONGEST, Length, Size, Symbol, parse_length

T = TypeVar("T")
B = TypeVar("B")
Choice = TypeVar("Choice", bound=StrEnum)


@dataclass(frozen=True)
class Field:
    """A JSON value that knows its place in the manifest, and refuses to be read as what it is not."""

    value: object
    path: str = "manifest"

    def __getitem__(self, key: str) -> "Field":
        if not isinstance(self.value, dict):
            raise self.error("an object")
        return Field(self.value.get(key), f"{self.path}.{key}")

    def each(self, read: Callable[["Field"], T]) -> tuple[T, ...]:
        if not isinstance(self.value, list):
            raise self.error("a list")
        return tuple(read(Field(item, f"{self.path}[{place}]")) for place, item in enumerate(self.value))

    def optional(self, read: Callable[["Field"], T]) -> T | None:
        return None if self.value is None else read(self)

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error("a string")
        return self.value

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.error("true or false")
        return self.value

    def count(self, below: int = 1 << 63) -> int:
        if type(self.value) is not int or not 0 <= self.value < below:
            raise self.error(f"a whole number from 0 to {below - 1}")
        return self.value

    def integer(self) -> int:
        if type(self.value) is not int or abs(self.value) >= 1 << 63:
            raise self.error("an integer of 64 bits")
        return self.value

    def length(self, symbols: Sequence[Symbol], signed: bool = False) -> Length:
        """A number, or an expression of `symbols`."""
        if not isinstance(self.value, str) or not symbols:
            return self.integer() if signed else self.count()
        try:
            length = parse_length(self.value, symbols)
        except Error as error:
            raise Error(f"{self.path}: {error}") from None
        return length if isinstance(length, Size) else Field(length, self.path).length((), signed)

    def lengths(self, symbols: Sequence[Symbol]) -> tuple[Length, ...]:
        return self.each(lambda item: item.length(symbols))

    def choice(self, options: type[Choice]) -> Choice:
        if self.value not in list(options):
            raise self.error(f"one of {', '.join(options)}")
        return options(self.text())

    def error(self, wanted: str) -> Error:
        return Error(f"{self.path} must be {wanted}, not {self.value!r:.80}")


def plain(value: object) -> object:
    """A length, or a tuple of them, for JSON: an expression is a string."""
    return tuple(map(plain, value)) if isinstance(value, tuple) else str(value) if isinstance(value, Size) else value


def describe_symbol(symbol: Symbol) -> dict[str, object]:
    optimals = {"optimals": symbol.optimals} if symbol.optimals else {}
    return {"name": symbol.name, "min": symbol.min, "max": symbol.max, **optimals}


def read_symbols(field: Field) -> tuple[Symbol, ...]:
    symbols = field.optional(lambda listed: listed.each(read_symbol)) or ()
    if len({x.name for x in symbols}) < len(symbols):
        raise field.error("a list of symbols with different names")
    return symbols


def read_symbol(field: Field) -> Symbol:
    name, least, most = field["name"].text(), field["min"].optional(Field.integer), field["max"].optional(Field.integer)
    optimals = field["optimals"].optional(lambda listed: listed.each(Field.integer)) or ()
    try:
        return Symbol(name, least or 0, LONGEST if most is None else most, optimals)
    except Error as error:
        raise Error(f"{field.path}: {error}") from None


ACTION_KEYS = {
    "measure": ("measure", "reads", "node"),
    "check": ("check", "message", "limit"),
    "assign": ("assign", "lengths"),
    "swap": ("swap",),
    "loop": ("loop", "count", "while", "body"),
    "branch": ("branch", "then", "else"),
}
"""The keys of each kind of action. The first tells the kind."""


def describe_control(
    control: Control[B], launch: Callable[[int], object], buffer: Callable[[B], object]
) -> list[object]:
    def described(action: Action[B]) -> object:
        match action:
            case Measure(symbol, source, node):
                return {"measure": symbol.name, "reads": buffer(source), "node": node or None}
            case Check(slack, message, is_limit):
                return {"check": plain(slack), "message": message, "limit": is_limit or None}
            case Assign(symbols, lengths):
                return {"assign": [x.name for x in symbols], "lengths": plain(lengths)}
            case Swap(first, second):
                return {"swap": [buffer(first), buffer(second)]}
            case Loop(counter, count, body, condition):
                going = None if condition == 1 else plain(condition)
                return {"loop": counter.name, "count": plain(count), "while": going, "body": list(map(described, body))}
            case Branch(condition, then, otherwise):
                arms = {"then": list(map(described, then)), "else": list(map(described, otherwise))}
                return {"branch": plain(condition), **arms}
        return launch(action)

    return list(map(described, control))


def action_kind(field: Field) -> str | None:
    """The kind of an action; None for a launch."""
    return next((kind for kind in ACTION_KEYS if isinstance(field.value, dict) and kind in field.value), None)


def read_action(
    field: Field, symbols: Sequence[Symbol], buffer: Callable[[Field], B], body: Callable[[Field, str], Control[B]]
) -> Action[B]:
    """Reads an action that is no launch. `body(field, key)` reads a list of actions inside it."""

    def symbol(name: Field) -> Symbol:
        if not (found := next((x for x in symbols if x.name == name.value), None)):
            raise name.error("the name of a symbol")
        return found

    def length(value: Field) -> Length:
        return value.length(symbols, signed=True)

    if field.path.count("[") > MOST_NESTING + 2:
        raise Error(f"loops and branches are nested more than {MOST_NESTING} deep")
    match action_kind(field):
        case "measure":
            return Measure(symbol(field["measure"]), buffer(field["reads"]), field["node"].optional(Field.text) or "")
        case "check":
            return Check(length(field["check"]), field["message"].text(), bool(field["limit"].optional(Field.flag)))
        case "assign":
            assigned, lengths = field["assign"].each(symbol), field["lengths"].each(length)
            if len(lengths) != len(assigned):
                raise field["lengths"].error(f"a list of {len(assigned)}")
            return Assign(assigned, lengths)
        case "swap":
            if len(pair := field["swap"].each(buffer)) != 2:
                raise field["swap"].error("a list of 2")
            return Swap(pair[0], pair[1])
        case "loop":
            going = 1 if field["while"].value is None else length(field["while"])
            return Loop(symbol(field["loop"]), length(field["count"]), body(field, "body"), going)
        case "branch":
            return Branch(length(field["branch"]), body(field, "then"), body(field, "else"))
    raise field.error(f"a launch, or have one of the keys {', '.join(ACTION_KEYS)}")


def read_bindings(field: Field, symbols: Sequence[Symbol]) -> tuple[tuple[str, Length], ...]:
    if not isinstance(names := field.value or {}, dict):
        raise field.error("an object")
    return tuple((name, field[name].length(symbols, signed=True)) for name in sorted(names))
