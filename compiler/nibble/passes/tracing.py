"""Watches passes as they run: prints the IR around them and keeps their times. Graph passes and MLIR's share it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from nibble import text
from nibble.graph import Module
from nibble.passes.regions import everywhere

ALL = "*"
"""Stands for every pass, among the names of those before or after which to print."""

Subject = TypeVar("Subject")


def dashed(name: str) -> str:
    """Spells a pass's name with dashes.

    Graph passes have underscores and MLIR's have dashes; users may write either.
    """
    return name.replace("_", "-")


@dataclass(frozen=True)
class Watch:
    """What to print. The names of passes are `dashed`."""

    before: frozenset[str] = frozenset()
    after: frozenset[str] = frozenset()
    generic: bool = False
    debug: bool = False


@dataclass(frozen=True)
class Dump:
    text: str


@dataclass(frozen=True)
class Elapsed:
    path: tuple[str, ...]
    """The pass, after those that it runs inside."""
    seconds: float


@dataclass(frozen=True)
class Checkpoint:
    """The pass that is about to run, and its input. Both are empty once it has run."""

    pipeline: str = ""
    text: str = ""


Event = Dump | Elapsed | Checkpoint


@dataclass
class Trace:
    watch: Watch
    send: Callable[[Event], None]
    checkpoints: bool = False
    path: tuple[str, ...] = ()


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)

current = _current.get


@contextmanager
def recording(trace: Trace | None) -> Iterator[None]:
    """The passes that the calling thread runs inside the block report to `trace`, from worker processes too."""
    token = _current.set(trace)
    try:
        yield
    finally:
        _current.reset(token)


def run(
    name: str, transform: Callable[[Subject], Subject], subject: Subject, show: Callable[[Subject], str]
) -> Subject:
    """Runs `transform(subject)` as the pass `name`."""
    if not (trace := current()):
        return transform(subject)
    if trace.watch.before & {ALL, dashed(name)}:
        trace.send(_dump("Before", name, show(subject)))
    with timed(name):
        subject = transform(subject)
    if trace.watch.after & {ALL, dashed(name)}:
        trace.send(_dump("After", name, show(subject)))
    return subject


def _dump(when: str, name: str, text: str) -> Dump:
    return Dump(f"// -----// IR Dump {when} {name} //----- //\n{text}")


@contextmanager
def timed(name: str) -> Iterator[None]:
    if not (trace := current()):
        yield
        return
    outer, trace.path = trace.path, (*trace.path, name)
    trace.send(Elapsed(trace.path, 0))  # So that a pass is listed ahead of those inside it.
    start = time.perf_counter()
    try:
        yield
    finally:
        trace.send(Elapsed(trace.path, time.perf_counter() - start))
        trace.path = outer


def run_graph_pass(transform: Callable[[Module], Module], module: Module) -> Module:
    """Runs a graph pass, which is a function or a `partial` of one, under the function's name.

    It runs on the bodies of loops and branches too.
    """
    return run(getattr(transform, "func", transform).__name__, partial(everywhere, transform), module, _show_graph)


def _show_graph(module: Module) -> str:
    return text.show(text.Listing(module)).partition("\n")[2]


@dataclass
class TraceLog:
    """Receives the events of a trace: writes its dumps as they come, and adds up the times of each pass."""

    write: Callable[[str], None]
    times: dict[tuple[str, ...], float] = field(default_factory=dict)

    def __call__(self, event: Event) -> None:
        match event:
            case Dump(text):
                self.write(text)
            case Elapsed(path, seconds):
                self.times[path] = self.times.get(path, 0) + seconds

    @property
    def passes(self) -> set[str]:
        """The names of the passes that have run, `dashed`."""
        return {dashed(path[-1]) for path in self.times}

    def report_times(self) -> None:
        order = {path: place for place, path in enumerate(self.times)}
        paths = sorted(order, key=lambda path: [order[path[: depth + 1]] for depth in range(len(path))])
        total = sum(seconds for path, seconds in self.times.items() if len(path) == 1)
        rows = [("  " * (len(path) - 1) + path[-1], self.times[path]) for path in paths]
        self.write("===--- Execution time report ---===\n  ----Wall Time----  ----Name----")
        for name, seconds in [*rows, ("Total", total)]:
            self.write(f"  {seconds:8.4f} ({seconds / (total or 1):6.1%})  {name}")
