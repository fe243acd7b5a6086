"""Turns whatever goes wrong in a tool into one message and an exit status."""

import os
import shlex
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from nibble import Error, InternalError, __version__


class Status(IntEnum):
    SUCCESS = 0
    CHECK_FAILED = 1
    BAD_INPUT = 2
    INTERNAL_ERROR = 3
    INTERRUPTED = 130


def guarded(job: Callable[[], int], command: Sequence[str]) -> int:
    try:
        return int(job())
    except Error as error:
        return _report(Status.BAD_INPUT, f"error: {error}")
    except MemoryError as error:
        return _report(Status.BAD_INPUT, f"error: out of memory{f': {error}' if str(error) else ''}")
    except KeyboardInterrupt:
        return _report(Status.INTERRUPTED, "interrupted")
    except Exception as error:
        return _report(Status.INTERNAL_ERROR, f"internal error: {_reproducible(error, command)}")


def _reproducible(error: Exception, command: Sequence[str]) -> InternalError:
    """Gives a fault a reproducer if it has none: a script that repeats the command, under its traceback."""
    if isinstance(error, InternalError) and error.reproducer:
        return error
    message = str(error) if isinstance(error, InternalError) else f"{type(error).__name__}: {error}"
    notes = [f"nibble {__version__}", *"".join(traceback.format_exception(error)).splitlines()]
    try:
        descriptor, name = tempfile.mkstemp(prefix="nibble-", suffix=".sh")
        with os.fdopen(descriptor, "w", errors="surrogateescape") as script:
            script.writelines(f"# {line}\n" for line in notes)
            script.write(f"cd {shlex.quote(str(Path.cwd()))} && {shlex.join(command)}\n")
    except OSError:
        return InternalError(message)
    return InternalError(message, Path(name))


def _report(status: Status, message: str) -> int:
    with suppress(OSError):
        print(message, file=sys.stderr)
    return status.value
