"""FileCheck directives that match one output, whatever its values are called."""

import re
from collections.abc import Iterator

_VALUE = r"%[A-Za-z0-9_$.-]+|@[0-9]+"
_DEFINED = re.compile(r"(?::\d+)?(?:, %[\w$.-]+(?::\d+)?)* = |: ")
"""What follows the name of a result or an argument, and no other mention of a value."""

_SPECIAL = r"\{\{+|\[\[+|-----|(?:RUN|XFAIL|REQUIRES|UNSUPPORTED|DEFINE|ALLOW_RETRIES):|END\.|expected-"
"""Text that means something to FileCheck, to lit, or to the tool that reads the test."""


def directives(output: str, paths: list[str]) -> Iterator[tuple[str, str]]:
    """Yields each directive's suffix and pattern. `paths`, with any line and column, vary with the test's folder."""
    defined = {found[0] for found in re.finditer(_VALUE, output) if _DEFINED.match(output, found.end())}
    locations = "|".join(rf"{re.escape(path)}(?::\d+)*|\"{re.escape(path)}\"(?::\d+)+" for path in paths)
    pieces = re.compile(rf"(?P<path>{locations}|<stdin>(?::\d+)+)|(?P<value>{_VALUE})|(?P<special>{_SPECIAL})")
    variables = _Variables()

    def pattern(found: re.Match[str]) -> str:
        if found["path"]:
            return "{{.+}}"
        if found["special"]:
            return "{{" + "".join(f"[{character}]" for character in found[0]) + "}}"
        if found[0] not in defined:  # A register, say.
            return found[0]
        return variables.mention(found[0], defining=bool(_DEFINED.match(found.string, found.end())))

    for number, line in enumerate(output.strip("\n").split("\n") if output.strip("\n") else []):
        text = pieces.sub(pattern, line.rstrip(" \t")) + _end(line)
        yield "-EMPTY" if not line else "-NEXT" if number else "", text.replace("{{{", "{{[{]}}{{")
    yield "-NOT", "{{.}}"


def _end(line: str) -> str:
    """The pattern that anchors a line's end. FileCheck ignores trailing spaces, and lets a word or a number go on."""
    return "{{ +$}}" if line.endswith((" ", "\t")) else "{{$}}" if line[-1:].isalnum() else ""


class _Variables:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}

    def mention(self, value: str, defining: bool) -> str:
        """The pattern for a value. Names restart in each function and region, so every definition captures again."""
        sigil = value[0]
        if value in self.names and not defining:
            return f"{sigil}[[{self.names[value]}]]"
        if value not in self.names:
            name = re.sub(r"\W", "_", value[1:]).upper()
            name = f"V{name}" if name[0].isdigit() else name
            while name in self.names.values():
                name += "_"
            self.names[value] = name
        return f"{sigil}[[{self.names[value]}:{'[0-9]+' if value[1:].isdigit() else '[[:alnum:]_$.-]+'}]]"
