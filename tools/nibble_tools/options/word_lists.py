"""MIGraphX's syntax for lists on the command line, and for the lengths and ranges in them.

A list ends where its words stop fitting, so that `FILE` may follow. argparse has no such list.
"""

import json
import re
from argparse import ArgumentTypeError
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nibble import Error
from nibble.api.shapes import dynamic_dimension

_NUMBER = re.compile(r"[-+]?[0-9]{1,20}")
_JOINER = "\0"
"""A separator that no word of a command line can hold."""

Dimension = dynamic_dimension | int


def one_item_an_option(words: Sequence[str]) -> Iterator[str]:
    """Rewrites `--input a=1 b=2` as `--input=a=1 --input=b=2`, and likewise each `@name 1 128` of `--input-dim`."""
    remaining = deque(words)
    while remaining:
        word = remaining.popleft()
        items = _LISTS[word](remaining) if word in _LISTS else ()
        yield from [f"{word}={item}" for item in items] or [word]


def _assignments(remaining: deque[str]) -> Iterator[str]:
    while remaining and "=" in remaining[0] and not remaining[0].startswith("-"):
        yield remaining.popleft()


def _names_with_numbers(remaining: deque[str]) -> Iterator[str]:
    while remaining and remaining[0].startswith("@"):
        group = [remaining.popleft()]
        while remaining and (_NUMBER.fullmatch(remaining[0]) or remaining[0].lstrip().startswith(("{", "["))):
            group.append(remaining.popleft())
        yield _JOINER.join(group)


def _names_with_files(remaining: deque[str]) -> Iterator[str]:
    while len(remaining) > 1 and remaining[0].startswith("@") and not remaining[1].startswith("-"):
        yield _JOINER.join([remaining.popleft(), remaining.popleft()])


_LISTS = {
    "--load-arg": _names_with_files,
    "--input": _assignments,
    "--output": _assignments,
    "--input-dim": _names_with_numbers,
    "--dim-param": _names_with_numbers,
    "--dyn-input-dim": _names_with_numbers,
}


def named_lengths(item: str) -> tuple[str, tuple[int, ...]]:
    name, words = named_words(item)
    return name, tuple(map(at_least(0), words))


def named_file(item: str) -> tuple[str, Path]:
    name, _, file = item.partition(_JOINER)
    if not name.startswith("@") or not file:
        raise ArgumentTypeError(f"takes a name that starts with @ and then a file, as in `@x x.msgpack`, not {name!r}")
    return name[1:], Path(file)


def named_words(item: str) -> tuple[str, list[str]]:
    name, *words = item.split(_JOINER)
    if not name.startswith("@"):
        raise ArgumentTypeError(f"takes a name that starts with @, as in `@x 1 128`, not {name!r}")
    return name[1:], words


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(word: str) -> int:
        if not _NUMBER.fullmatch(word) or int(word) < least:
            raise ArgumentTypeError(f"must be a whole number of at least {least}, not {word!r}")
        return int(word)

    return whole_number


def dimension(word: str) -> Dimension:
    """Parses a length, or a range such as `{min:1,max:8,optimals:[4]}`."""
    return _dimension(_decoded(word), word) if word.lstrip().startswith("{") else at_least(0)(word)


def named_dimensions(item: str) -> tuple[str, list[Dimension]]:
    """Parses an input's dimensions: `@x "[{min:1,max:8},3]"`, or the same as separate words."""
    name, words = named_words(item)
    if len(words) == 1 and words[0].lstrip().startswith("["):
        return name, [_dimension(value, words[0]) for value in _decoded(words[0])]
    return name, list(map(dimension, words))


def _decoded(word: str) -> Any:
    try:
        return json.loads(re.sub(r"""["']?\b([A-Za-z_]\w*)\b["']?""", r'"\1"', word))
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
        case {"name": str(name), **rest} if isinstance(span := _dimension(rest, word), dynamic_dimension):
            try:
                return dynamic_dimension(name, {name: span})
            except Error as error:
                raise ArgumentTypeError(str(error)) from None
    raise _malformed(word)


def _malformed(word: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"a dimension is a length, or a range such as {{min:1,max:8,optimals:[4]}}, not {word!r}")
