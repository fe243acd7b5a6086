"""Writes dataclasses as dictionary attributes, and reads them back with every field checked against its type."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from enum import StrEnum
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from mlir import ir

from nibble_dialects.attributes import from_attribute, to_attribute
from nibble_runtime.errors import Error
from nibble_runtime.sizes import LONGEST, Length, Symbol, parse_length, proved

_LARGEST = (1 << 63) - 1

SYMBOLS = "nibble.symbols"
"""On a function, the symbols of its lengths. From the `tiled` stage on it takes their values, after its buffers."""


class SymbolRef(str):
    """The name of a function, which is written as `@name`."""


_KINDS: dict[type, tuple[Any, str]] = {
    SymbolRef: (ir.FlatSymbolRefAttr, "the symbol of a function"),
    str: (ir.StringAttr, "a string"),
    bool: (ir.BoolAttr, "true or false"),
}

field_types = cache(get_type_hints)


def write(value: Any) -> ir.Attribute:
    """Converts a dataclass, a tuple or a plain value to an attribute."""
    if is_dataclass(value):
        return ir.DictAttr.get(write_fields(value))
    if isinstance(value, tuple):
        return ir.ArrayAttr.get([write(item) for item in value])
    return ir.FlatSymbolRefAttr.get(value) if isinstance(value, SymbolRef) else to_attribute(value)


def write_fields(record: Any) -> dict[str, ir.Attribute]:
    """Converts each field, but for those that are marked `optional` and have their default."""
    shown = (x for x in fields(record) if not x.metadata.get("optional") or getattr(record, x.name) != x.default)
    return {field.name: write(getattr(record, field.name)) for field in shown}


def references_in(value: Any) -> list[str]:
    """Lists every `SymbolRef` in a dataclass or a tuple, however deep."""
    if isinstance(value, SymbolRef):
        return [value]
    items = vars(value).values() if is_dataclass(value) else value if isinstance(value, tuple) else ()
    return [symbol for item in items for symbol in references_in(item)]


def entries(dictionary: ir.DictAttr | ir.OpAttributeMap) -> dict[str, ir.Attribute]:
    named = (dictionary[position] for position in range(len(dictionary)))
    return {entry.name: entry.attr for entry in named}


def declare_symbols(function: ir.OpView, symbols: Iterable[Symbol]) -> None:
    if listed := tuple(sorted(symbols, key=str)):
        function.attributes[SYMBOLS] = write(listed)


def declared_symbols(function: ir.OpView | ir.Operation) -> tuple[Symbol, ...]:
    """The symbols that a function declares, in the order of its arguments. Raises `Error`."""
    if SYMBOLS not in function.attributes:
        return ()
    symbols = read(function.attributes[SYMBOLS], tuple[Symbol, ...], SYMBOLS, least=-LONGEST)
    if len({symbol.name for symbol in symbols}) < len(symbols):
        raise Error(f"attribute {SYMBOLS} names a symbol twice")
    return symbols


def read(attribute: ir.Attribute, wanted: Any, name: str, least: int = 1, symbols: Sequence[Symbol] = ()) -> Any:
    """Converts an attribute to the type `wanted`, or raises an `Error` about `name`. No integer is below `least`.

    A `Length` may also be a string that holds an expression of `symbols`.
    """
    if wanted == Length:
        if not isinstance(attribute, ir.StringAttr):
            return read(attribute, int, name, least)
        try:
            if not proved((length := parse_length(from_attribute(attribute), symbols)) < least):
                return length
        except Error as error:
            raise Error(f"attribute {name}: {error}") from None
        rule = f"at least {least}"
    elif get_origin(wanted) is tuple:
        if isinstance(attribute, ir.ArrayAttr):
            items = enumerate(attribute)
            return tuple(read(item, get_args(wanted)[0], f"{name}[{i}]", least, symbols) for i, item in items)
        rule = "an array"
    elif is_dataclass(wanted):
        if isinstance(attribute, ir.DictAttr):
            return read_fields(entries(attribute), wanted, f"{name}.", least, symbols)
        rule = "a dictionary"
    elif wanted is int:
        if type(number := from_attribute(attribute)) is int and least <= number <= _LARGEST:
            return number
        rule = f"a 64-bit integer of at least {least}"
    elif issubclass(wanted, StrEnum):
        if (word := from_attribute(attribute)) in list(wanted):
            return wanted(word)
        rule = "one of " + ", ".join(f'"{member}"' for member in wanted)
    else:
        kind, rule = _KINDS[wanted]
        if isinstance(attribute, kind):
            return wanted(attribute.value if wanted is SymbolRef else from_attribute(attribute))
    raise Error(f"attribute {name} must be {rule}, not {str(attribute)[:200]}")


def read_fields(
    attributes: Mapping[str, ir.Attribute],
    record: Any,
    prefix: str = "",
    least: int = 1,
    symbols: Sequence[Symbol] = (),
) -> Any:
    """Makes the dataclass `record` from an attribute for each field. One that has a default may be left out."""
    types = field_types(record)
    if unknown := [name for name in attributes if name not in types]:
        raise Error(f"attribute {prefix}{unknown[0]} is unknown; the attributes here are {', '.join(types)}")
    if missing := [x.name for x in fields(record) if x.name not in attributes and x.default is MISSING]:
        raise Error(f"attribute {prefix}{missing[0]} is missing")
    return record(**{name: read(x, types[name], prefix + name, least, symbols) for name, x in attributes.items()})
