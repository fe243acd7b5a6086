"""Rewrites what MLIR prints into rocMLIR's syntax. MLIR puts each of the dialect's operations on a line of its own."""

import re
from collections.abc import Sequence

from nibble_dialects.migraphx.operators import OPERATORS, SEGMENT_SIZES, Operator
from nibble_dialects.migraphx.shaped import GENERIC, PREFIX, Shaped
from nibble_dialects.source import STRING, closing, split_list

_TYPE = re.compile(f"{STRING}|{GENERIC.pattern}")
_OPERATION = re.compile(r'^( *%\S+ = )"migraphx\.(\w+)"\(([^)]*)\) (.*)$', re.MULTILINE)
_SIGNATURE = re.compile(r" ?: \((.*?)\) -> (.*?>)( loc\(.*)?")


def to_custom(text: str) -> str:
    return _OPERATION.sub(_operation, _TYPE.sub(_type, text)) if PREFIX in text else text


def _type(match: re.Match[str]) -> str:
    shaped = Shaped.from_generic(match[0])
    return f"{PREFIX}{shaped}" if shaped else match[0]


def _operation(match: re.Match[str]) -> str:
    """Prints an operation in the custom form, or leaves it generic if it is too malformed to have one."""
    lead, name, operands, rest = match.groups()
    dictionary = rest[: closing(rest, 0)] if rest.startswith("{") else ""
    signature = _SIGNATURE.fullmatch(rest, len(dictionary))
    if not signature or name not in OPERATORS:
        return match[0]
    operator = OPERATORS[name]
    attributes = {entry.partition(" = ")[0]: entry for entry in split_list(dictionary[1:-1])}
    values, types = split_list(operands), split_list(signature[1])
    result = signature[2].removeprefix(PREFIX)

    if operator.has_segments:
        attributes.pop(SEGMENT_SIZES, None)
    if name == "literal":
        head, tail = f"({attributes.pop('value', '').removeprefix('value = ')})", result
    elif not operator.operands:
        head, tail = "", result
    else:
        # As in rocMLIR, the type of an optional operand keeps its prefix.
        types = [type.removeprefix(PREFIX) if i < len(operator.operands) else type for i, type in enumerate(types)]
        head, tail = f" {_operands(operator, values)}", f"{_operands(operator, types)} {operator.arrow} {result}"
    shown = f" {{{', '.join(attributes.values())}}}" if attributes else ""
    return f"{lead}migraphx.{name}{head}{shown} : {tail}{signature[3] or ''}"


def _operands(operator: Operator, items: Sequence[str]) -> str:
    if operator.is_scaled and len(items) == 4:
        return f"{items[0]} scaled by {items[2]}, {items[1]} scaled by {items[3]}"
    return ", ".join(items)
