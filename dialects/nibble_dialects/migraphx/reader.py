"""Rewrites rocMLIR's syntax into the generic form, since IRDL gives a dialect no syntax of its own.

Only the dialect's operations and types are touched. All else is copied, and left for MLIR's parser to judge.
"""

import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import cache
from typing import NamedTuple

from nibble_dialects.diagnostics import Diagnostic
from nibble_dialects.migraphx.operators import OPERATORS, SEGMENT_SIZES, Operator
from nibble_dialects.migraphx.shaped import MAX_DIGITS, PREFIX, Shaped, numbers
from nibble_dialects.source import COMMENT, STRING, Rewritten, SourceText, closing

_BLANK = rf"(?:\s|{COMMENT})*+"
_VALUE = r"%[\w$.-]+(?:#\d+)?"
_ALIAS = r"![\w$-]+(?![\w$.<-])"
_NAME = r"migraphx\.(?P<name>[\w.]+)"
_DIMENSION = r"(?:\d+|\?)"
_ELEMENT = r"[su]?i\d+|(?:b|t)?f\d+\w*|index"
_SHAPED = (
    rf"(?:{re.escape(PREFIX)})?<\s*(?P<lens>(?:{_DIMENSION}\s*x\s*)*+)(?P<element>[a-z]\w*)\s*"
    rf"(?:,\s*(?P<strides>{_DIMENSION}(?:\s*x\s*{_DIMENSION})*+)\s*)?>"
)
_IN_ATTRIBUTES = re.compile(rf"(?P<type>{re.escape(PREFIX)}<)(?!\s*tensor<)|{STRING}|{COMMENT}")
_ANYWHERE = re.compile(
    r'(?P<generic>"migraphx\.\w+"\s*\([^()]*\)\s*(?=<\{))'
    rf'|(?P<attention>"migraphx\.(?:masked_attention|attention_lse)"\([^()]*\) \{{)(?=scale = [^{{}},]*\}})'
    rf"|[{{,]{_BLANK}migraphx\.[\w.]++(?=\s*[=,}}])"  # The name of an attribute, which is passed over.
    r"|(?P<custom>(?<![\w$.@%#!^-])migraphx\.[\w.]++)"
    rf"|{_IN_ATTRIBUTES.pattern}",
    re.ASCII,
)


class _Word(NamedTuple):
    """Generic text, and the offset in the source that it stands for."""

    text: str
    origin: int


class _Entries(NamedTuple):
    """Attributes for a dictionary: `prefix`, followed by the source between two offsets."""

    prefix: str
    start: int
    end: int


def to_generic(source: SourceText) -> Rewritten:
    reader = _Reader(source)
    reader.convert(_ANYWHERE, 0, len(source.text))
    return reader.output


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


class _Reader:
    def __init__(self, source: SourceText) -> None:
        self.source, self.text = source, source.text
        self.output = Rewritten(source)
        self.at = 0

    def convert(self, ours: re.Pattern[str], start: int, end: int) -> None:
        """Rewrites what the named groups of `ours` find between two offsets, and copies the rest."""
        self.at = copied = start
        while match := ours.search(self.text, self.at, end):
            self.at = match.start() if match.lastgroup in ("custom", "type") else match.end()
            if match.lastgroup:
                self.output.copy(copied, self.at)
                rewrites = {"generic": self.properties, "custom": self.operation, "type": self.lone_type}
                (rewrites | {"attention": self.attention_segments})[match.lastgroup]()
                copied = self.at
        self.output.copy(copied, end)

    def lone_type(self) -> None:
        self.output.write(*self.type())

    def attention_segments(self) -> None:
        """Says which operands a generic attention has, as the first release, which knew only five, did not."""
        self.output.write(f"{SEGMENT_SIZES} = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>, ", self.at)

    def properties(self) -> None:
        """Merges `<{...}>` into the attribute dictionary, since IRDL's operations have no properties."""
        self.expect("<", "'<'")
        entries = self.dictionary()
        self.expect(">", "'>' after the properties")
        self.write_dictionary(entries + self.dictionary())

    def operation(self) -> None:
        start = self.at
        operator = self.operator()
        entries = [self.bracketed("(", "value = ")] if operator.name == "literal" else []
        operands = self.operands(operator, self.value)
        if operator.has_segments:
            entries.append(_Entries(f"{SEGMENT_SIZES} = array<i32: {str(_present(operands))[1:-1]}>", start, start))
        entries += self.dictionary()
        self.expect(":", f"':' and the types of 'migraphx.{operator.name}'")
        types = self.operands(operator, self.type)
        if _present(types) != _present(operands):
            raise self.error(f"'migraphx.{operator.name}' needs one type for each of its operands", start)
        if operands:
            self.expect(operator.arrow, f"'{operator.arrow}' and the result type")
        result = self.type()

        self.output.write(f'"migraphx.{operator.name}"', start)
        self.write_list(operands, start)
        self.write_dictionary(entries)
        self.output.write(" : ", start)
        self.write_list(types, start)
        self.output.write(f" -> {result.text}", result.origin)

    def operator(self) -> Operator:
        match = self.expect(_NAME, "the name of an operation")
        if match["name"] not in OPERATORS:
            similar = get_close_matches(match["name"][:100], OPERATORS, n=1)
            hint = f"; did you mean 'migraphx.{similar[0]}'?" if similar else ""
            raise self.error(f"unknown operation '{match[0]}'{hint}", match.start())
        return OPERATORS[match["name"]]

    def operands(self, operator: Operator, item: Callable[[], _Word]) -> list[_Word | None]:
        """Parses one value or type for each of the operator's operands, the optional ones last."""
        required: list[_Word | None] = []
        optional: list[_Word | None] = []
        for name in operator.operands:
            if required:
                self.expect(",", f"',' and the operand {name} of 'migraphx.{operator.name}'")
            required.append(item())
            if operator.is_scaled:
                optional.append(item() if self.accept(r"scaled\s+by\b") else None)
        if not operator.is_scaled:
            optional = [item() if self.accept(",") else None for _ in operator.optional]
        return required + optional

    def value(self) -> _Word:
        match = self.expect(_VALUE, "an operand")
        return _Word(match[0], match.start())

    def type(self) -> _Word:
        if alias := self.accept(_ALIAS):
            return _Word(alias[0], alias.start())
        match = self.expect(_SHAPED, "a shaped type such as <3x7xf16, 7x1>")
        dimensions = f"{match['lens']} {match['strides'] or ''}"
        if re.search(rf"\d{{{MAX_DIGITS + 1}}}", dimensions):
            raise self.error(f"a length or stride is past the limit of {MAX_DIGITS} digits", match.start())
        if not re.fullmatch(_ELEMENT, match["element"]):
            raise self.error(f"unknown element type {match['element']!r}", match.start("element"))
        shaped = Shaped(match["element"], numbers(match["lens"]), numbers(match["strides"] or ""))
        if len(shaped.strides) != shaped.rank:
            raise self.error(f"{match[0]} has {shaped.rank} lengths but {len(shaped.strides)} strides", match.start())
        return _Word(shaped.generic, match.start())

    def dictionary(self) -> list[_Entries]:
        if self.accept(rf"\{{{_BLANK}\}}") or not self.accept(r"(?=\{)"):
            return []
        return [self.bracketed("{")]

    def bracketed(self, bracket: str, prefix: str = "") -> _Entries:
        start = self.expect(re.escape(bracket), f"'{bracket}'").start()
        end = closing(self.text, start)
        if end is None or bracket + self.text[end - 1] not in ("()", "{}"):
            raise self.error(f"this '{bracket}' is never closed", start)
        self.at = end
        return _Entries(prefix, start + 1, end - 1)

    def write_list(self, words: Sequence[_Word | None], origin: int) -> None:
        self.output.write("(", origin)
        for index, word in enumerate(filter(None, words)):
            self.output.write(f", {word.text}" if index else word.text, word.origin)
        self.output.write(")", origin)

    def write_dictionary(self, entries: Sequence[_Entries]) -> None:
        resume = self.at
        self.output.write(" {", resume)
        for index, (prefix, start, end) in enumerate(entries):
            self.output.write(f", {prefix}" if index else prefix, start)
            self.convert(_IN_ATTRIBUTES, start, end)
        self.output.write("}", entries[-1].end if entries else resume)
        self.at = resume

    def accept(self, pattern: str) -> re.Match[str] | None:
        if match := _compiled(pattern).match(self.text, self.next_token()):
            self.at = match.end()
        return match

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        if match := self.accept(pattern):
            return match
        start = self.next_token()
        found = self.text[start : start + 32].partition("\n")[0].rstrip()
        raise self.error(f"expected {what}, not {repr(found) if found else 'the end of the text'}", start)

    def next_token(self) -> int:
        blank = _compiled(_BLANK).match(self.text, self.at)
        return blank.end() if blank else self.at

    def error(self, text: str, offset: int) -> Diagnostic:
        return Diagnostic(self.source.place(offset), text)


def _present(words: Sequence[_Word | None]) -> list[int]:
    return [int(word is not None) for word in words]
