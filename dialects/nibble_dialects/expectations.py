"""Checks diagnostics against comments such as `// expected-error @+1 {{both scales}}`, as `mlir-opt` does."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nibble_dialects.diagnostics import Diagnostic, Message, SourceLocation

_EXPECTED = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class _Expectation:
    written: Message
    line: int
    """The line on which the diagnostic is expected; 0 for one without a position."""
    pattern: re.Pattern[str]

    def matches(self, message: Message) -> bool:
        due = (message.severity, message.place.line) == (self.written.severity, self.line)
        return due and bool(self.pattern.search(message.text))


def mismatches(text: str, filename: str, messages: Sequence[Message]) -> list[Message]:
    """An error for each message that `text` does not expect, and for each expectation that no message meets."""
    expectations = list(_expectations(text.split("\n"), filename))
    unexpected = [message for message in messages if not any(e.matches(message) for e in expectations)]
    unmet = [e.written for e in expectations if not any(map(e.matches, messages))]
    return [
        *(Message(message.place, f"unexpected {message.severity}: {message.text}") for message in unexpected),
        *(Message(due.place, f'expected {due.severity} "{due.text}" was not produced') for due in unmet),
    ]


def _expectations(lines: Sequence[str], filename: str) -> Iterator[_Expectation]:
    found = {number: match for number, line in enumerate(lines, 1) if (match := _EXPECTED.search(line))}
    for number, match in found.items():
        written = Message(SourceLocation(filename, number, match.start() + 1), match["text"], match["severity"])
        line = number
        if match["where"] in ("above", "below"):
            while line in found:
                line += 1 if match["where"] == "below" else -1
        elif match["where"]:
            line = 0 if match["where"] == "unknown" else number + int(match["where"])
        yield _Expectation(written, line, _pattern(written, bool(match["regex"])))


def _pattern(written: Message, has_regexes: bool) -> re.Pattern[str]:
    """Compiles expected text. In an `expected-error-re`, parts in a further `{{...}}` are regular expressions."""
    parts = re.split(r"\{\{(.*?)\}\}", written.text) if has_regexes else [written.text]
    try:
        return re.compile("".join(f"(?:{part})" if index % 2 else re.escape(part) for index, part in enumerate(parts)))
    except re.error as error:
        raise Diagnostic(written.place, f"invalid regular expression: {error.msg}") from None
