"""`--log-level` and `--log-file`: how much goes to standard error, and where else."""

import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from io import FileIO
from typing import Any, TextIO

from nibble import Error
from nibble.passes import tracing
from nibble_tools import output
from nibble_tools.output import Level

_LEVELS = {word: level for level in Level for word in (level.name.lower(), str(level.value))}


def add_log_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("logging")
    summary = "none, error, warn, info (the default), debug or trace; or 0 to 5"
    group.add_argument("--log-level", type=_level, default=SUPPRESS, metavar="LEVEL", help=summary)
    summary = "add what goes to standard error to these files too"
    group.add_argument("--log-file", nargs="+", action="extend", default=SUPPRESS, metavar="FILE", help=summary)


def _level(word: str) -> Level:
    if word not in _LEVELS:
        raise ArgumentTypeError(f"must be one of {', '.join(_LEVELS)}, not {word!r}")
    return _LEVELS[word]


@contextmanager
def logging(arguments: Namespace) -> Iterator[None]:
    level = getattr(arguments, "log_level", Level.INFO)
    with ExitStack() as stack:
        stack.enter_context(output.at_level(level))
        if files := [stack.enter_context(_opened(name)) for name in getattr(arguments, "log_file", ())]:
            stack.enter_context(redirect_stderr(_Tee(sys.stderr, files)))
        if level is Level.TRACE:
            stack.enter_context(tracing.recording(tracing.Trace(tracing.Watch(), _log_pass)))
        yield


def _opened(name: str) -> FileIO:
    try:
        return FileIO(name, "a")
    except OSError as error:
        raise Error(f"--log-file: {name}: cannot write: {error.strerror}") from None


def _log_pass(event: tracing.Event) -> None:
    if isinstance(event, tracing.Elapsed) and event.seconds:
        output.detail(f"{' / '.join(event.path)} took {event.seconds * 1e3:.3g} ms", Level.TRACE)


class _Tee:
    """A stream that also writes to log files. It claims not to be a terminal, to keep progress bars out of them."""

    def __init__(self, stream: TextIO, files: list[FileIO]) -> None:
        self.stream, self.files = stream, files

    def write(self, text: str) -> int:
        written = self.stream.write(text)
        for file in list(self.files):
            try:
                file.write(text.encode(errors="backslashreplace"))
            except OSError as error:  # The work goes on without its log.
                self.files.remove(file)
                print(f"\nnote: --log-file: {file.name}: cannot write: {error.strerror}", file=self.stream)
        return written

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
