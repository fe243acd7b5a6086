"""Reads the words of one line, and knows which names need quotes."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from nibble_runtime.errors import Error
from nibble_runtime.sizes import Length, Symbol, parse_length

T = TypeVar("T")

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r'(?:(?!->)[^\s,()\[\]{}="#])+')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_PLAIN_NAME = re.compile(r"\w+(?:(?:[./-]|::?)\w+)*|(?:/[\w.-]+)+", re.ASCII)


class TextError(Error):
    """An error whose message starts with the file, the line and the column."""


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def quote(name: str) -> str:
    """`name`, as a JSON string if it could be mistaken for anything else."""
    return name if _PLAIN_NAME.fullmatch(name) else string(name)


def abridged(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


class Scanner:
    """A cursor on one line. It always rests on something other than white space."""

    def __init__(self, text: str, place: str) -> None:
        self.text, self.place = text, place
        self.symbols: tuple[Symbol, ...] = ()
        self._move(0)

    def error(self, message: str, column: int | None = None) -> TextError:
        return TextError(f"{self.place}:{1 + (self.column if column is None else column)}: {message}")

    @contextmanager
    def blaming(self, column: int) -> Iterator[None]:
        """Gives a place to the errors that have none."""
        try:
            yield
        except TextError:
            raise
        except Error as error:
            raise self.error(str(error), column) from None

    def at_end(self) -> bool:
        return self.column == len(self.text) or self.sees("//")

    def sees(self, mark: str) -> bool:
        return self.text.startswith(mark, self.column)

    def accept(self, mark: str) -> bool:
        if seen := self.sees(mark):
            self._move(self.column + len(mark))
        return seen

    def expect(self, mark: str) -> None:
        if not self.accept(mark):
            raise self._expected(repr(mark))

    def expect_end(self) -> None:
        if not self.at_end():
            raise self._expected("the end of the line")

    def word(self, what: str) -> str:
        return self._take(_WORD, what)

    def name(self, what: str) -> str:
        """A word, or the contents of a JSON string."""
        if not self.sees('"'):
            return self.word(what)
        start = self.column
        try:
            return json.loads(self._take(_STRING, "a string with a closing quote"))
        except json.JSONDecodeError as error:
            raise self.error(f"malformed string: {error.msg.removesuffix(' at')}", start + error.pos) from None

    def integer(self) -> int:
        start = self.column
        if not re.fullmatch(r"[-+]?[0-9]{1,20}", word := self.word("a whole number")):
            raise self.error(f"expected a whole number of up to 20 digits, not {abridged(word)}", start)
        return int(word)

    def expression(self, what: str) -> str:
        """All up to the next comma or closing bracket that no parenthesis encloses."""
        depth, end = 0, self.column
        while end < len(self.text) and (depth or self.text[end] not in ",)]}"):
            depth += (self.text[end] == "(") - (self.text[end] == ")")
            end += 1
        if not (found := self.text[self.column : end].strip()):
            raise self._expected(what)
        self._move(end)
        return found

    def length(self) -> Length:
        """A whole number, or an expression of the text's symbols."""
        if not self.symbols:
            return self.integer()
        with self.blaming(self.column):
            return parse_length(self.expression("a length"), self.symbols)

    def rest(self) -> str:
        rest = self.text[self.column :].rstrip()
        self._move(len(self.text))
        return rest

    def list(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """Items between a pair of `brackets`, separated by commas."""
        opening, closing = brackets[0], brackets[1]
        self.expect(opening)
        items = []
        while not self.accept(closing):
            items.append(item())
            if not self.sees(closing) and not self.accept(","):
                raise self._expected(f"',' or {closing!r}")
        return items

    def _take(self, pattern: re.Pattern[str], what: str) -> str:
        if not (found := pattern.match(self.text, self.column)):
            raise self._expected(what)
        self._move(found.end())
        return found[0]

    def _move(self, column: int) -> None:
        space = _SPACE.match(self.text, column)
        assert space
        self.column = space.end()

    def _expected(self, what: str) -> TextError:
        rest = self.text[self.column :]
        return self.error(f"expected {what}, not {abridged(rest) if rest else 'the end of the line'}")
