"""Refuses text on which MLIR or its bindings would overflow the stack, abort or take for ever."""

import re
from math import prod

from mlir import ir

from nibble_dialects.diagnostics import Diagnostic
from nibble_dialects.source import COMMENT, STRING, SourceText, punctuation

MAX_NESTING = 200
MAX_DIGITS = 1000
MAX_ELEMENTS = (1 << 63) - 1

_BLANK = rf"(?:\s|{COMMENT})*+"
_SUSPECTS = re.compile(
    rf"(?<!@)(?P<operation>{STRING})(?={_BLANK}\({_BLANK}[%)])|(?P<string>{STRING})|{COMMENT}"
    rf"|(?P<signs>(?:-\s*+){{{MAX_NESTING}}})"
    rf"|(?P<digits>(?<!\d)\d{{{MAX_DIGITS + 1}}})"
    rf"|(?P<lengths>(?<=<)(?:\d{{1,{MAX_DIGITS}}}x){{2,}})"
    rf"|(?P<complex>dense<[\s\[]*+\()"
)


def check_limits(source: SourceText) -> None:
    if binary := re.search("[\0\ud800-\udfff]", source.text):
        raise Diagnostic(source.place(binary.start()), "this is not UTF-8 text")
    for match, depth in punctuation(source.text, 0):
        if depth > MAX_NESTING:
            raise Diagnostic(source.place(match.start()), f"brackets nest past the limit of {MAX_NESTING} levels")
    for match in _SUSPECTS.finditer(source.text):
        if complaint := _complaint(match.lastgroup, match[0]):
            raise Diagnostic(source.place(match.start()), complaint)


def _complaint(kind: str | None, text: str) -> str | None:
    match kind:
        case "string" | "operation" if not _is_utf8(text):
            return "the escapes in this string are not UTF-8"
        case "operation" if _is_a_dialect(text) and not ir.Context.current.allow_unregistered_dialects:
            return "an operation's name must be its dialect's, a dot, and its own"
        case "signs":
            return f"signs nest past the limit of {MAX_NESTING} levels"
        case "digits":
            return f"this number is past the limit of {MAX_DIGITS} digits"
        case "lengths" if prod(int(length) or 1 for length in text.split("x")[:-1]) > MAX_ELEMENTS:
            return f"these lengths are past the limit of {MAX_ELEMENTS} elements"
        case "complex":
            return "complex constants are not supported"
    return None


def _is_a_dialect(name: str) -> bool:
    return bool(re.fullmatch(rb'"[^.]*\.?"', _unescaped(name)))


def _is_utf8(string: str) -> bool:
    content = _unescaped(string)
    return content.decode(errors="ignore").encode() == content


def _unescaped(string: str) -> bytes:
    return re.sub(rb"\\([0-9A-Fa-f]{2})|\\.", lambda match: bytes([int(match[1] or b"0", 16)]), string.encode())
