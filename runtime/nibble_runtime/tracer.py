"""Follows an executable's control for the sizes of one run, and hands its device the launches in segments.

A segment ends only where the host must read a value. What a device makes of one is kept for sizes that come again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Generic, Protocol, TypeVar

from nibble_runtime.control import Assign, Branch, Check, Control, Loop, Measure, Swap, bodies_of, flattened
from nibble_runtime.errors import AssumptionFailed, Error
from nibble_runtime.executable import Buffer, Executable, Space
from nibble_runtime.recent import Recent
from nibble_runtime.segments import Block, Place, Segment, Storages, Visit, segment_of
from nibble_runtime.sizes import Values, evaluate, symbols_in

MOST_KEPT = 32
"""How many segments a tracer keeps."""

MOST_HISTORY = 8
"""A run's later segments are not kept: they are the trips of a loop, and would push out all others."""

MOST_QUEUED = 1 << 13
"""A segment ends after this many launches, so that a long loop takes bounded memory."""

Work = TypeVar("Work")
Work_contra = TypeVar("Work_contra", contravariant=True)


class Runner(Protocol[Work_contra]):
    """One run on a device."""

    def submit(self, work: Work_contra) -> None: ...

    def read(self, place: Place) -> int:
        """Waits for what was submitted, and gives the i64 at `place`."""


class Tracer(Generic[Work]):
    """Runs an executable's control. `prepare` makes a device's own work of a segment."""

    def __init__(self, executable: Executable, prepare: Callable[[Segment], Work]) -> None:
        self.executable, self.storages, self.prepare = executable, Storages(executable), prepare
        self.control = executable.control or tuple(range(len(executable.launches)))
        self.blocks: dict[int, Block] = {}  # By the position of the first launch.
        for body in (self.control, *(body for action in flattened(self.control) for body in bodies_of(action))):
            for positions in _runs_of_launches(body):
                self.blocks[positions[0]] = Block(positions, executable, self.storages)
        self.segments: Recent[Work] = Recent(MOST_KEPT)
        self._whole_runs: Recent[tuple[Work, Values]] = Recent(MOST_KEPT)

    def run(self, values: Values, runner: Runner[Work]) -> Values:
        """Runs with the values that the inputs give. Returns those of all symbols, as they are at the end."""
        key = tuple(values.values())
        if whole := self._whole_runs.get(key):
            runner.submit(whole[0])
            return whole[1]
        trace = _Trace(self, dict(values), runner, key)
        trace.follow(self.control)
        is_whole = trace.history == key
        if (work := trace.flush()) is not None and is_whole:
            self._whole_runs.put(key, (work, trace.values))
        return trace.values


def _runs_of_launches(control: Control[Buffer]) -> Iterator[list[int]]:
    for _, actions in groupby(control, type):
        if positions := [x for x in actions if isinstance(x, int)]:
            yield positions


class _Trace(Generic[Work]):
    """The state of one run."""

    def __init__(self, tracer: Tracer[Work], values: dict[str, int], runner: Runner[Work], key: tuple[int, ...]):
        self.tracer, self.values, self.runner = tracer, values, runner
        self.history: tuple[int, ...] = key
        """All that the run has learnt so far, which decides the next segment."""
        self.flushes = self.queued = 0
        self.slots = list(tracer.storages.slots)
        self.queue: defaultdict[Block, list[Visit]] = defaultdict(list)

    def follow(self, control: Control[Buffer]) -> None:
        values, slots, blocks = self.values, self.slots, self.tracer.blocks
        for action in control:
            if isinstance(action, int):
                if action in blocks:
                    self._enqueue(blocks[action])
                continue
            match action:
                case Check():
                    if evaluate(action.slack, values) < 0:
                        raise _failure(action, values)
                case Swap():
                    a, b = action.first.place, action.second.place
                    slots[a], slots[b] = slots[b], slots[a]
                case Measure():
                    self._measure(action)
                case Assign(symbols, lengths):
                    values.update({x.name: evaluate(n, values) for x, n in zip(symbols, lengths, strict=True)})
                case Branch(condition, then, otherwise):
                    self.follow(then if evaluate(condition, values) else otherwise)
                case Loop(counter, count, body, condition):
                    values[counter.name], most = 0, evaluate(count, values)
                    while values[counter.name] < most and evaluate(condition, values):
                        self.follow(body)
                        values[counter.name] += 1

    def _enqueue(self, block: Block) -> None:
        if self.queued > MOST_QUEUED:
            self.flush()
            self._learn(0)
        self.queue[block].append(Visit(self.queued, self.values.copy(), tuple(self.slots)))
        self.queued += len(block.positions)

    def _measure(self, measure: Measure[Buffer]) -> None:
        self.flush()
        symbol, (storage, start, size) = measure.symbol, self.tracer.storages.place(measure.buffer)
        storage = self.slots[measure.buffer.place] if measure.buffer.space is Space.SLOT else storage
        number = self.runner.read((storage, evaluate(start, self.values), size))
        if not symbol.min <= number <= symbol.max:
            node = f'node "{measure.node}": ' if measure.node else ""
            raise AssumptionFailed(f"{node}a computed length must be from {symbol.min} to {symbol.max}, not {number}")
        self.values[symbol.name] = number
        self._learn(number)

    def _learn(self, number: int) -> None:
        if self.flushes <= MOST_HISTORY:
            self.history += (number,)

    def flush(self) -> Work | None:
        if not self.queue:
            return None
        self.flushes += 1
        segments, is_kept = self.tracer.segments, self.flushes <= MOST_HISTORY
        if not is_kept or (work := segments.get(self.history)) is None:
            work = self.tracer.prepare(segment_of(self.queue, self.tracer.executable, self.tracer.storages))
            if is_kept:
                segments.put(self.history, work)
        self.queue, self.queued = defaultdict(list), 0
        self.runner.submit(work)
        return work


def _failure(check: Check, values: Values) -> Error:
    sizes = ", ".join(f"{name} is {values[name]}" for name in sorted(x.name for x in symbols_in(check.slack)))
    return (Error if check.is_limit else AssumptionFailed)(check.message + (sizes and f", but {sizes}"))
