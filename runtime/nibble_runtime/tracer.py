"""Follows an executable's control for the sizes of one run, and hands its device the launches in segments.

A segment ends only where the host must read a value. What a device makes of one is kept for sizes that come again.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from operator import itemgetter
from threading import Lock
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from nibble_runtime.control import Assign, Branch, Check, Control, Loop, Measure, Swap, bodies_of, flattened
from nibble_runtime.errors import AssumptionFailed, Error
from nibble_runtime.executable import Buffer, Executable, Kernel, Platform, Space
from nibble_runtime.sizes import Length, Values, evaluate, is_fixed, symbols_in

MOST_KEPT = 32
"""How many segments a tracer keeps."""

MOST_HISTORY = 8
"""A run's later segments are not kept: they are the trips of a loop, and would push out all others."""

MOST_QUEUED = 1 << 13
"""A segment ends after this many launches, so that a long loop takes bounded memory."""

Work = TypeVar("Work")
Work_contra = TypeVar("Work_contra", contravariant=True)
T = TypeVar("T")

Place: TypeAlias = tuple[int, int, int]
"""The number of a storage, an offset in it, and a size."""

ARENA = 0


class Storages:
    """Numbers all the memory that a run touches: the arena, then the inputs, outputs, slots and constants."""

    def __init__(self, executable: Executable) -> None:
        counts = len(executable.inputs), len(executable.outputs), executable.slots, len(executable.constants)
        ends = list(accumulate(counts, initial=ARENA + 1))
        self.inputs, self.outputs, self.slots, self.constants = map(range, ends, ends[1:])
        spaces = Space.INPUT, Space.OUTPUT, Space.SLOT, Space.CONSTANT
        self._firsts = dict(zip(spaces, ends, strict=False))

    def place(self, buffer: Buffer) -> Place:
        """Where a buffer lies before any swap. Its offset and size may be symbolic."""
        if buffer.space is Space.ARENA:
            return ARENA, buffer.place, buffer.size
        return self._firsts[buffer.space] + buffer.place, buffer.start, buffer.size


class Call(NamedTuple):
    """A launch with nothing left open. `kernel` is the variant that suits, and `sizes` are its symbols' values."""

    launch: int
    kernel: Kernel
    grid: int
    sizes: tuple[int, ...]
    places: tuple[Place, ...]


@dataclass(eq=False)
class Segment:
    calls: list[Call] = field(default_factory=list)
    needs: dict[int, int] = field(default_factory=dict)
    """The bytes that each output and slot must have for it, by the number of the storage."""


class Runner(Protocol[Work_contra]):
    """One run on a device."""

    def submit(self, work: Work_contra) -> None: ...

    def read(self, place: Place) -> int:
        """Waits for what was submitted, and gives the i64 at `place`."""


class Recent(Generic[T]):
    """A cache of the items that were used last. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, Lock()
        self._items: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if (item := self._items.get(key)) is not None:
                self._items.move_to_end(key)
            return item

    def put(self, key: Hashable, item: T) -> T:
        with self._lock:
            self._items[key] = item
            if len(self._items) > self._capacity:
                self._items.popitem(last=False)
        return item


class _Block:
    """Launches that follow one another. Each distinct length, buffer and kernel among them is worked out once."""

    def __init__(self, positions: Iterable[int], executable: Executable, storages: Storages) -> None:
        self.platform = executable.platform
        lengths: dict[Length, int] = {}
        places: dict[tuple[int, int, int], int] = {}
        uses: dict[Hashable, int] = {}
        self.uses: list[tuple[Kernel, list[str], dict[str, Length], list[int]]] = []
        self.launches: list[tuple[int, int, Callable[[Sequence[Place]], tuple[Place, ...]]]] = []
        written: set[int] = set()
        for position in positions:
            launch, numbers, sizes = executable.launches[position], [], []
            for storage, *extent in map(storages.place, launch.arguments):
                start, size = (lengths.setdefault(n, len(lengths)) for n in extent)
                numbers.append(places.setdefault((storage, start, size), len(places)))
                sizes.append(size)
            written.update(numbers[-launch.results :])
            kernel, results = launch.kernel, sizes[-launch.results :]
            if (key := (id(kernel), launch.bindings, *results)) not in uses:
                uses[key] = len(self.uses)
                self.uses.append((kernel, [x.name for x in kernel.symbols], dict(launch.bindings), results))
            self.launches.append((position, uses[key], _picker(numbers)))
        self.lengths, self.places = list(lengths), list(places)
        self.growing = [n for n in sorted(written) if self.places[n][0] != ARENA]

    def bind(self, values: Values, swapped: Sequence[int], segment: Segment) -> None:
        """Adds the calls to `segment`, but for those whose results are all empty."""
        numbers = [evaluate(length, values) for length in self.lengths]
        places = [(swapped[storage], numbers[start], numbers[size]) for storage, start, size in self.places]
        needs = segment.needs
        for storage, start, size in map(places.__getitem__, self.growing):
            if start + size > needs.get(storage, 0):
                needs[storage] = start + size
        bound = [
            self._bound(kernel, names, bindings, values) if any(map(numbers.__getitem__, results)) else None
            for kernel, names, bindings, results in self.uses
        ]
        segment.calls += [Call(n, *chosen, pick(places)) for n, use, pick in self.launches if (chosen := bound[use])]

    def _bound(
        self, kernel: Kernel, names: list[str], bindings: dict[str, Length], values: Values
    ) -> tuple[Kernel, int, tuple[int, ...]]:
        if bindings:
            values = {**values, **{name: evaluate(length, values) for name, length in bindings.items()}}
        chosen = kernel.variant(values)
        grid = evaluate(chosen.grid, values)
        if not is_fixed(chosen.grid) and grid > (most := _most_workgroups(self.platform, chosen.block)):
            raise Error(f"kernel {chosen.symbol} needs {grid} workgroups at these sizes; a launch may have {most}")
        return chosen, grid, tuple(map(values.__getitem__, names))


def _picker(numbers: list[int]) -> Callable[[Sequence[Place]], tuple[Place, ...]]:
    return itemgetter(*numbers) if len(numbers) > 1 else lambda places: (places[numbers[0]],)


def _most_workgroups(platform: Platform, block: int) -> int:
    return {Platform.AMD: ((1 << 32) - 1) // block, Platform.NVIDIA: (1 << 31) - 1}.get(platform, (1 << 63) - 1)


class Tracer(Generic[Work]):
    """Runs an executable's control. `prepare` makes a device's own work of a segment."""

    def __init__(self, executable: Executable, prepare: Callable[[Segment], Work]) -> None:
        self.storages, self.prepare = Storages(executable), prepare
        self.control = executable.control or tuple(range(len(executable.launches)))
        self.blocks: dict[int, _Block] = {}  # By the position of the first launch.
        for body in (self.control, *(body for action in flattened(self.control) for body in bodies_of(action))):
            for positions in _runs_of_launches(body):
                self.blocks[positions[0]] = _Block(positions, executable, self.storages)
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
        self.swapped = list(range(tracer.storages.constants.stop))
        self.queue: list[tuple[_Block, Values, list[int]]] = []

    def follow(self, control: Control[Buffer]) -> None:
        values, blocks = self.values, self.tracer.blocks
        for action in control:
            if isinstance(action, int):
                if action in blocks:
                    self._enqueue(blocks[action])
                continue
            match action:
                case Check(slack):
                    if evaluate(slack, values) < 0:
                        raise _failure(action, values)
                case Swap(first, second):
                    a, b = (self.tracer.storages.slots[x.place] for x in (first, second))
                    self.swapped = swapped = self.swapped.copy()  # The queue holds the old list.
                    swapped[a], swapped[b] = swapped[b], swapped[a]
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

    def _enqueue(self, block: _Block) -> None:
        if self.queued > MOST_QUEUED:
            self.flush()
            self._learn(0)
        self.queue.append((block, self.values.copy(), self.swapped))
        self.queued += len(block.launches)

    def _measure(self, measure: Measure[Buffer]) -> None:
        self.flush()
        symbol, (storage, start, size) = measure.symbol, self.tracer.storages.place(measure.buffer)
        number = self.runner.read((self.swapped[storage], evaluate(start, self.values), size))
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
            segment = Segment()
            for block, values, swapped in self.queue:
                block.bind(values, swapped, segment)
            work = self.tracer.prepare(segment)
            if is_kept:
                segments.put(self.history, work)
        self.queue, self.queued = [], 0
        self.runner.submit(work)
        return work


def _failure(check: Check, values: Values) -> Error:
    sizes = ", ".join(f"{name} is {values[name]}" for name in sorted(x.name for x in symbols_in(check.slack)))
    return (Error if check.is_limit else AssumptionFailed)(check.message + (sizes and f", but {sizes}"))


def grown(capacity: int, needed: int) -> int:
    """The next capacity of a slot. It leaves room, or a length that rises by 1 would allocate in every run."""
    return max(needed, capacity + capacity // 2)
