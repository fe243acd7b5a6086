"""Runs the jobs of `nibble.compilation.jobs` in other processes.

MLIR and LLVM abort on misuse and llvmlite holds a global lock, so they stay out of the user's process.
`multiprocessing` will not do: it either forks a process that has threads, or imports the user's script again.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from tempfile import TemporaryFile
from typing import Any

from nibble.compilation.reproducers import Reproducer
from nibble.passes import tracing
from nibble_runtime.errors import Error, InternalError

_KILLED = f"the compiler's process ended with status {-signal.SIGKILL}"
"""Such a job may have run out of memory, and is not run again."""


@dataclass(frozen=True)
class Request:
    job: str
    arguments: tuple[object, ...]
    watch: tracing.Watch | None = None
    checkpoints: bool = False


class Worker:
    """Answers each pickled request on its stdin with a trace's events and then a reply, until its stdin closes."""

    def __init__(self) -> None:
        self.log = TemporaryFile()  # noqa: SIM115 - It lives as long as the worker does.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", "nibble.compilation.worker_main"]
        self.process = subprocess.Popen(command, stdin=-1, stdout=-1, stderr=self.log, env=environment)

    def ask(self, request: Request, receive: Callable[[tracing.Event], None] | None) -> tuple[bool, Any]:
        """Whether the job succeeded, and its result, its `Error` or the description of its fault."""
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            while isinstance(reply := pickle.load(self.process.stdout), tracing.Event):
                assert receive
                receive(reply)
            return reply
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self.process.wait()
            self.log.seek(0)
            return (
                False,
                f"the compiler's process ended with status {status}\n{self.log.read(2000).decode(errors='replace')}",
            )

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.log.close()


_idle: defaultdict[int, list[Worker]] = defaultdict(list)  # By process, as a forked child must not use its parent's.


@atexit.register
def _close_idle() -> None:
    for worker in _idle.pop(os.getpid(), []):
        worker.close()


def run(job: str, *arguments: object, reproducer: Callable[[], Reproducer]) -> Any:
    """Runs a job in a worker. Raises its `Error`, or for any other failure an `InternalError` with a reproducer.

    That holds the pass that failed and its input. `reproducer` serves for a fault that is in no pass.
    """
    if missing := [name for name in ("mlir", "llvmlite", "ziglang") if not find_spec(name)]:
        raise Error(f"this needs code that is not in the kernel cache, and compiling it needs {', '.join(missing)}")
    trace = tracing.current()
    watch, receive = (trace.watch, trace.send) if trace else (None, None)
    succeeded, result = _ask(Request(job, arguments, watch), receive)
    if succeeded:
        return result
    if isinstance(result, Error):
        raise result
    if not result.startswith(_KILLED) and (found := _failing_pass(job, arguments)):
        raise InternalError(f"the pass {found.pipeline} failed: {result.strip()}", found.save())
    raise InternalError(result.strip(), reproducer().save())


def _failing_pass(job: str, arguments: tuple[object, ...]) -> Reproducer | None:
    """Runs the job again and keeps the input of each pass, which is too slow to do every time."""
    last = tracing.Checkpoint()

    def keep(event: tracing.Event) -> None:
        nonlocal last
        last = event if isinstance(event, tracing.Checkpoint) else last

    _ask(Request(job, arguments, tracing.Watch(), checkpoints=True), keep)
    return Reproducer(last.pipeline, last.text) if last.pipeline else None


def _ask(request: Request, receive: Callable[[tracing.Event], None] | None) -> tuple[bool, Any]:
    try:
        worker = _idle[os.getpid()].pop()
    except IndexError:
        worker = Worker()
    try:
        succeeded, result = worker.ask(request, receive)
    except BaseException:
        worker.close()
        raise
    if succeeded or isinstance(result, Error):
        _idle[os.getpid()].append(worker)
    else:
        worker.close()
    return succeeded, result
