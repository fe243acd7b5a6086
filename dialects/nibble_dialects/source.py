"""MLIR source text at the level of brackets and strings, and rewritten text that remembers where it came from."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property

from nibble_dialects.diagnostics import SourceLocation

STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
COMMENT = r"//[^\n]*"
_PUNCTUATION = re.compile(rf"{STRING}|{COMMENT}|->|[<>]=|(?P<open>[(\[{{<])|(?P<close>[)\]}}>])|(?P<comma>,)")


def punctuation(text: str, start: int) -> Iterator[tuple[re.Match[str], int]]:
    """Each bracket and comma from `start` on, with the number of brackets that are open after it."""
    depth = 0
    for match in _PUNCTUATION.finditer(text, start):
        if match.lastgroup:
            depth = max(0, depth + (match.lastgroup == "open") - (match.lastgroup == "close"))
            yield match, depth


def closing(text: str, start: int) -> int | None:
    """The offset just past the bracket that closes the one at `start`."""
    return next((match.end() for match, depth in punctuation(text, start) if not depth), None)


def split_list(text: str) -> list[str]:
    """The items between the commas that are outside all brackets and strings."""
    commas = [match.start() for match, depth in punctuation(text, 0) if not depth and match.lastgroup == "comma"]
    items = [text[start + 1 : end].strip() for start, end in zip([-1, *commas], [*commas, len(text)], strict=True)]
    return list(filter(None, items))


class SourceText:
    def __init__(self, text: str, filename: str) -> None:
        self.text, self.filename = text, filename

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def place(self, offset: int) -> SourceLocation:
        line = bisect_right(self.line_starts, offset)
        return SourceLocation(self.filename, line, offset - self.line_starts[line - 1] + 1)


class Rewritten:
    """Text put together from pieces, each of which stands for some offset in a source."""

    def __init__(self, source: SourceText) -> None:
        self.source = source
        self._pieces: list[str] = []
        self._starts: list[int] = []
        self._origins: list[tuple[int, bool]] = []
        self._length = 0

    def copy(self, start: int, end: int) -> None:
        self._append(self.source.text[start:end], start, copied=True)

    def write(self, text: str, origin: int) -> None:
        self._append(text, origin, copied=False)

    def _append(self, text: str, origin: int, copied: bool) -> None:
        self._pieces.append(text)
        self._starts.append(self._length)
        self._origins.append((origin, copied))
        self._length += len(text)

    @cached_property
    def result(self) -> SourceText:
        return SourceText("".join(self._pieces), self.source.filename)

    def original(self, line: int, column: int) -> SourceLocation:
        """Maps a line and column of the result to their location in the source. MLIR counts columns in bytes."""
        starts = self.result.line_starts
        start, size = starts[min(max(line, 1), len(starts)) - 1], max(column - 1, 0)
        offset = start + len(self.result.text[start : start + size].encode()[:size].decode(errors="ignore"))
        piece = bisect_right(self._starts, offset) - 1
        origin, copied = self._origins[piece]
        return self.source.place(origin + copied * min(offset - self._starts[piece], len(self._pieces[piece])))
