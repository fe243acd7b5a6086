"""The two kinds of failure: the user's input, and a fault of ours."""

from pathlib import Path


class Error(RuntimeError):
    """Bad or unsupported input. The message names the place, the rule and the value."""


class AssumptionFailed(Error):
    """The sizes of a run are in range, but break what the program was compiled to assume of them.

    A program that is compiled for just these sizes may still serve.
    """


class InternalError(Exception):
    """A fault in Nibble. `reproducer`, when there is one, is a file that triggers it again."""

    def __init__(self, message: str, reproducer: Path | None = None) -> None:
        super().__init__(message, reproducer)
        self.message = message
        self.reproducer = reproducer

    def __str__(self) -> str:
        return f"{self.message}\nreproducer: {self.reproducer}" if self.reproducer else self.message
