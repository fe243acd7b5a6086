"""The schedule `heap`: one work item keeps the least entries so far in a heap, which lies in the result itself.

Once the heap is full, few entries precede its top, and a vector of them is turned away by one comparison.
"""

from dataclasses import dataclass

from nibble.graph import ElementType
from nibble.graph.index import Index
from nibble.lowering.emit.entries import Entry, Slots, Source, pick, precedes, sentinel
from nibble.lowering.emit.frame import Frame
from nibble.lowering.emit.padding import load_padded
from nibble.lowering.emit.ssa import Val, constant, intrinsic, lane_bits, maximum, minimum, type_of
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble.lowering.schedules.sort import Run, SortCandidate, SortProblem, runs_in_row
from nibble.lowering.schedules.threads import ThreadMapping
from nibble_dialects.kernel import forms

MOST_LANES = 32
"""The lanes that pass a comparison are the bits of one word."""


@dataclass
class HeapSchedule(Schedule):
    mapping: ThreadMapping

    name = "heap"
    form = forms.Sort
    is_fallback = True

    def candidates(self, problem: SortProblem) -> list[SortCandidate]:
        lanes = min(self.mapping.lanes(problem.run, ElementType.I32), MOST_LANES)
        return [SortCandidate(self.name, self.mapping.cycles(problem.runs, problem.run), 1, lanes)]

    def verify(self, form: forms.Sort, functions: Functions) -> None:
        require(form.threads == 1, "1 thread for a run", form.threads)
        require(form.lanes <= MOST_LANES, f"at most {MOST_LANES} lanes", form.lanes)

    def write(self, frame: Frame, form: forms.Sort, functions: Inliners) -> None:
        runs = runs_in_row(form)
        for item in frame.items(form.rows * runs, form.run + 32 * form.keep):
            run = Run(frame, form, functions, item // runs, item % runs)
            Heap(frame, run, form.keep).select(run.entry, run.start, run.stop, form.lanes)


@dataclass
class Heap:
    """A binary heap of up to `capacity` entries in `slots`, with the greatest at the top."""

    frame: Frame
    slots: Slots
    capacity: int

    def select(self, source: Source, start: Index, stop: Index, lanes: int) -> Val:
        """Leaves the least entries of these columns in the slots, in order, and counts them. It skips sentinels."""
        frame, none = self.frame, sentinel(self.slots.words)

        def filter_vector(number: Index, heap: list[Val]) -> list[Val]:
            first = start + number * lanes
            entries = load_padded(frame, source, first, lanes, stop, none)

            def offer_lane(state: list[Val]) -> list[Val]:
                bits, size, *_ = state
                offset = intrinsic("llvm.cttz", bits, constant(1, "i1"), result=type_of("i32")).cast("index")
                entry = source(frame.variable(frame.emit(first) + offset, stop.high))
                size, *bound = self._add(entry, size)
                return [bits & bits - 1 & lane_bits(precedes(entries, bound)), size, *bound]

            passed = lane_bits(precedes(entries, heap[1:]))
            return frame.repeat([passed, *heap], lambda state: state[0].compare("ne", 0), offer_lane)[1:]

        size, *_ = frame.fold((stop - start + lanes - 1) // lanes, [constant(0, "index"), *none], filter_vector)
        frame.repeat([size - 1], lambda state: state[0] > 0, self._pop)
        return size

    def _add(self, entry: Entry, size: Val) -> list[Val]:
        """Adds an entry, in place of the top if need be. Gives the new size, and what the next one must precede."""
        frame, capacity = self.frame, self.frame.emit(Index.of(self.capacity))
        for has_room in frame.either(size < capacity):
            if has_room:
                self._sift_up(entry, size)
            else:
                self._sift_down(entry, size)
        size = minimum(size + 1, capacity)
        return [size, *pick(size < capacity, sentinel(self.slots.words), self.slots.load(size.like(0)))]

    def _pop(self, state: list[Val]) -> list[Val]:
        """Moves the top to the slot `last`, which leaves the heap."""
        [last] = state
        entry = self.slots.load(last)
        self.slots.store(last, self.slots.load(last.like(0)))
        self._sift_down(entry, last)
        return [last - 1]

    def _sift_up(self, entry: Entry, slot: Val) -> None:
        def step(state: list[Val]) -> list[Val]:
            parent = maximum(state[1] - 1, 0) >> 1
            above = self.slots.load(parent)
            rises = (state[1] > 0) & precedes(above, entry)
            self.slots.store(state[1], pick(rises, above, entry))
            return [rises, parent]

        self.slots.store(slot, entry)  # The first entry is its own parent.
        self.frame.repeat([constant(1, "i1"), slot], lambda state: state[0], step)

    def _sift_down(self, entry: Entry, size: Val) -> None:
        """Puts `entry` in place of the top. The greater child is found without a branch, which would be a guess."""

        def step(state: list[Val]) -> list[Val]:
            left = state[1] * 2 + 1
            a, b = (self.slots.load(minimum(child, size - 1)) for child in (left, left + 1))
            below = pick(is_right := precedes(a, b), b, a)
            sinks = (left < size) & precedes(entry, below)
            self.slots.store(state[1], pick(sinks, below, entry))
            return [sinks, left + is_right.cast("index")]

        self.frame.repeat([constant(1, "i1"), size.like(0)], lambda state: state[0], step)
