"""Reads lengths as `str` writes them: `2 * batch * (length // 4) + min(past, 512)`."""

import ast
import keyword
import operator
import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from nibble_runtime.errors import Error
from nibble_runtime.sizes.algebra import Length, Size, Symbol, maximum, minimum

MOST_CHARACTERS = 4096
MOST_TERMS = 64
MOST_DEGREE = 8

_OPERATORS: dict[type, Callable[[Length, Length], Length]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.floordiv,  # As MIGraphX spells it.
    ast.Mod: operator.mod,
}


def identifier_for(name: str) -> str:
    """A name that a symbol may have, as close to `name` as can be."""
    word = re.sub(r"\W+", "_", name[:64], flags=re.ASCII).strip("_")
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"n_{word}".rstrip("_")


def parse_length(text: str, symbols: Iterable[Symbol]) -> Length:
    """Parses an expression of `symbols`, or raises `Error`."""
    return _parse(text, tuple(symbols))


@lru_cache(maxsize=1 << 12)
def _parse(text: str, symbols: tuple[Symbol, ...]) -> Length:
    if len(text) > MOST_CHARACTERS:
        raise Error(f"a length of {len(text)} characters is past the limit of {MOST_CHARACTERS}")
    try:
        return _length(ast.parse(text.strip(), mode="eval").body, {symbol.name: symbol for symbol in symbols})
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise Error(f"{text[:200]!r} is not a length made of symbols, integers, + - * // %, min and max") from None
    except (Error, ZeroDivisionError) as error:
        raise Error(f"the length {text[:200]!r}: {error}") from None


def _length(node: ast.expr, symbols: dict[str, Symbol]) -> Length:
    match node:
        case ast.Constant(number) if type(number) is int:
            return number
        case ast.Name(name):
            if name not in symbols:
                raise Error(f"there is no symbol {name!r}; the symbols are {', '.join(symbols) or 'none'}")
            return symbols[name].size
        case ast.UnaryOp(ast.USub(), operand):
            return -_length(operand, symbols)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _within_limits(_OPERATORS[type(op)](_length(left, symbols), _length(right, symbols)))
        case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as operands, []):
            return (minimum if name == "min" else maximum)(*(_length(x, symbols) for x in operands))
    raise ValueError(node)


def _within_limits(length: Length) -> Length:
    if isinstance(length, Size) and (len(length.terms) > MOST_TERMS or len(length.terms[0][0]) > MOST_DEGREE):
        raise Error(f"it is past the limit of {MOST_TERMS} terms, each of up to {MOST_DEGREE} factors")
    return length
