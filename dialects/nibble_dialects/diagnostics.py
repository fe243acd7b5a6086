"""Errors that point at a location in the IR. They hold no MLIR object, so they can be pickled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mlir import ir

from nibble_runtime.errors import Error


@dataclass(frozen=True)
class SourceLocation:
    """A source location as plain data. Lines and columns count from 1; whatever is unknown is empty or 0."""

    filename: str = ""
    line: int = 0
    column: int = 0
    node: str = ""

    @staticmethod
    def of(location: ir.Location) -> SourceLocation:
        if location.is_a_file():
            return SourceLocation(location.filename, location.start_line, location.start_col)
        if location.is_a_name():
            return replace(SourceLocation.of(location.child_loc), node=location.name_str)
        if location.is_a_callsite():
            return SourceLocation.of(location.callee)
        is_fused = location.is_a_fused() and location.locations
        return SourceLocation.of(location.locations[0]) if is_fused else SourceLocation()

    def __str__(self) -> str:
        position = f"{self.filename}:{self.line}:{self.column}" if self.line else self.filename
        return ": ".join(filter(None, [position, self.node and f'node "{self.node}"']))


@dataclass(frozen=True)
class Message:
    place: SourceLocation
    text: str
    severity: str = "error"

    def __str__(self) -> str:
        return ": ".join(filter(None, [str(self.place), self.text]))


class Diagnostic(Error):
    """An error at an operation, a location or a place: `raise Diagnostic(op, "needs an even K, not 7")`.

    It reads as that one error. `messages` also holds the notes and the further errors that were found with it.
    """

    def __init__(
        self, where: ir.Operation | ir.OpView | ir.Location | SourceLocation, text: str, *further: Message
    ) -> None:
        if isinstance(where, ir.Operation | ir.OpView):
            where, text = where.location, f"'{where.operation.name}' op {text}"
        place = where if isinstance(where, SourceLocation) else SourceLocation.of(where)
        super().__init__(place, text, *further)
        self.messages = (Message(place, text), *further)

    def __str__(self) -> str:
        return str(self.messages[0])

    @staticmethod
    def joining(messages: Sequence[Message]) -> Diagnostic:
        first, *further = messages
        return Diagnostic(first.place, first.text, *further)

    @staticmethod
    def of(error: ir.MLIRError) -> Diagnostic:
        """Converts what MLIR's own parser, verifier or pass manager reported."""
        messages = [message for reported in error.error_diagnostics for message in _messages(reported)]
        return Diagnostic.joining(messages or [Message(SourceLocation(), error.message)])

    def in_file(self, filename: str) -> Diagnostic:
        """Copies the diagnostic, with `filename` wherever a location named no file."""
        named = [replace(m, place=replace(m.place, filename=m.place.filename or filename)) for m in self.messages]
        return Diagnostic.joining(named)


@contextmanager
def collecting(context: ir.Context) -> Iterator[list[Message]]:
    """Gathers what MLIR reports without raising: warnings and remarks."""

    def keep(diagnostic: ir.Diagnostic) -> bool:
        messages.extend(_messages(diagnostic))
        return True

    messages: list[Message] = []
    with context.attach_diagnostic_handler(keep):
        yield messages


def _messages(diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> Iterator[Message]:
    if not diagnostic.message.startswith("see current operation"):
        yield Message(SourceLocation.of(diagnostic.location), diagnostic.message, diagnostic.severity.name.lower())
    for note in diagnostic.notes:
        yield from _messages(note)
