"""MIGraphX's syntax for dynamic dimensions: `{min:1,max:8,optimals:[4]}`, or a list of those and plain lengths."""

import json
import re
from argparse import ArgumentTypeError
from typing import Any

from nibble.api.shapes import dynamic_dimension
from nibble_tools.options.word_lists import at_least, named_words

Dimension = dynamic_dimension | int


def dimension(word: str) -> Dimension:
    return _dimension(_decoded(word), word) if word.lstrip().startswith("{") else at_least(0)(word)


def named_dimensions(item: str) -> tuple[str, list[Dimension]]:
    """Parses an input's dimensions: `@x "[{min:1,max:8},3]"`, or the same as separate words."""
    name, words = named_words(item)
    if len(words) == 1 and words[0].lstrip().startswith("["):
        return name, [_dimension(value, words[0]) for value in _decoded(words[0])]
    return name, list(map(dimension, words))


def _decoded(word: str) -> Any:
    try:
        return json.loads(re.sub(r"""["']?\b([a-z]+)\b["']?""", r'"\1"', word))
    except (ValueError, RecursionError):
        raise _malformed(word) from None


def _dimension(value: object, word: str) -> Dimension:
    match value:
        case int() if value >= 0:
            return value
        case {"min": int(least), "max": int(most), **rest} if not rest:
            return dynamic_dimension(least, most)
        case {"min": int(least), "max": int(most), "optimals": list(optimals), **rest} if not rest:
            return dynamic_dimension(least, most, optimals)
    raise _malformed(word)


def _malformed(word: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"a dimension is a length, or a range such as {{min:1,max:8,optimals:[4]}}, not {word!r}")
