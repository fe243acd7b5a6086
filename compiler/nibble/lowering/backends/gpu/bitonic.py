"""The schedule `gpu.bitonic`: a team sorts in its registers, by a bitonic network.

A run that does not fit is streamed: entries that precede the last one kept so far gather in shared memory, and are
sorted only when that is full. For most data this happens a few times, however long the run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from nibble.graph.index import Index
from nibble.lowering.backends.gpu.frame import GpuFrame, GpuMapping
from nibble.lowering.backends.gpu.teams import ThreadTeam, require_team
from nibble.lowering.emit.entries import Entry, ScratchSlots, Source, pick, precedes, sentinel
from nibble.lowering.emit.padding import load_padded
from nibble.lowering.emit.ssa import Val, constant, minimum
from nibble.lowering.integers import ceil_div, power_of_two_above
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble.lowering.schedules.sort import Run, SortCandidate, SortProblem, runs_in_row
from nibble.passes.serial import LONGEST_RUN
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import hint, proved, upper_bound

LANES = 8
"""The entries that a thread holds. Steps between these need no exchange."""


@dataclass
class Bitonic(Schedule):
    mapping: GpuMapping

    name = "gpu.bitonic"
    form = forms.Sort

    def candidates(self, problem: SortProblem) -> list[SortCandidate]:
        """Streams where few are kept of many. Where runs are few, it spends more threads on each."""
        most, wave = LONGEST_RUN // problem.words, self.mapping.most_row_threads
        run, keep = (power_of_two_above(upper_bound(n)) for n in (problem.run, problem.keep))
        if problem.presorted > 1 or (run > most and 2 * keep > most):
            return []
        spare = 4 * self.mapping.resident_threads // hint(problem.runs)
        streamed = min(max(4 * keep, LANES * min(max(power_of_two_above(spare), wave), 256)), most)
        capacity = run if run <= min(2 * streamed, most) and (run <= streamed or run <= 8 * keep) else streamed
        lanes = min(capacity, LANES // 2 if spare >= capacity // 4 and capacity <= most // 2 else LANES)
        cycles = self.mapping.cycles(problem.runs * capacity // lanes, lanes * ceil_div(problem.run, capacity))
        return [SortCandidate(self.name, cycles, capacity // lanes, lanes)]

    def verify(self, form: forms.Sort, functions: Functions) -> None:
        require_team(form.threads)
        require(form.lanes in (1, 2, 4, 8, 16), "1, 2, 4, 8 or 16 lanes", form.lanes)
        if not _fits(form):
            wave, half = self.mapping.most_row_threads, form.threads * (form.lanes // 2)
            require(form.threads >= wave, f"{wave} threads or more for a run that they cannot hold", form.threads)
            require(proved(form.keep <= half), f"to keep at most {half} of a run that it cannot hold", form.keep)

    def write(self, frame: GpuFrame, form: forms.Sort, functions: Inliners) -> None:
        runs = runs_in_row(form)
        team = ThreadTeam(frame, form.rows * runs, form.threads, alone=not _fits(form))
        run = Run(frame, form, functions, team.item // runs, team.item % runs)
        sorter = Sorter(team, form.lanes, run.words)
        if _fits(form):
            sorter.sort(run.entry, run.start, run.stop)
        else:
            sorter.select(run.entry, run.start, run.stop, form.keep)
        for rank in frame.stepping(frame.emit(team.thread), run.kept, form.threads):
            run.store(rank, sorter.slots.load(rank))


def _fits(form: forms.Sort) -> bool:
    return proved(form.run <= form.threads * form.lanes)


@dataclass
class _SpacedSlots(ScratchSlots):
    """One team's slots from `base` on. A gap after each thread's `lanes` puts neighbouring threads in other banks."""

    base: Val
    lanes: int

    def _address(self, slot: Val) -> Val:
        return self.base + slot + (slot >> self.lanes.bit_length() - 1)


class Sorter:
    """Sorts `lanes` entries for each thread of a team. It also allocates the `arrays` that its user needs."""

    def __init__(
        self, team: ThreadTeam, lanes: int, words: Sequence[str], arrays: Sequence[tuple[int, str]] = ()
    ) -> None:
        self.team, self.frame, self.lanes, self.words = team, team.frame, lanes, words
        memory = team.allocate("i32", [*((team.block * (lanes + 1), word) for word in words), *arrays])
        base = self.frame.emit((team.in_block - team.thread) * (lanes + 1))
        self.slots, self.arrays = _SpacedSlots(memory[: len(words)], base, lanes), memory[len(words) :]
        self.thread = self.frame.emit(team.thread)

    def sort(self, source: Source, start: Index, stop: Index) -> None:
        """Leaves the entries of these columns, which must all fit, in the slots in order."""
        self._publish(self._sorted(self._read(source, start, stop, self.lanes)))

    def select(self, source: Source, start: Index, stop: Index, keep: int) -> Val:
        """Leaves the least `keep` entries of these columns in the slots, in order, and counts them.

        `keep` is at most half of the slots, and each step offers as many entries as the other half holds.
        """
        frame, half = self.frame, self.team.threads * self.lanes // 2
        most = frame.emit(Index.of(keep))
        self._publish([sentinel(self.words)] * self.lanes)  # So that no slot is read before it is written.

        def make_room(count: Val) -> list[Val]:
            self._sort_slots(count)
            return [most, *self.slots.load(most - 1)]

        def offer(step: Index, state: list[Val]) -> list[Val]:
            entries = self._read(source, start + step * half, stop, self.lanes // 2)
            passes = [precedes(entry, state[1:]) for entry in entries]
            sums = self.team.scan(reduce(Val.__add__, (x.cast("i32") for x in passes)))
            before, total = (x.cast("index") for x in sums)
            is_full = state[0] + total > 2 * half
            count, *bound = frame.choose(is_full, state, lambda full: make_room(state[0]) if full else state)
            slot = count + before
            for entry, passed in zip(entries, passes, strict=True):
                for _ in frame.when(passed):
                    self.slots.store(slot, entry)
                slot += passed.cast("index")
            return [count + total, *bound]

        steps = (stop - start + half - 1) // half
        count, *_ = frame.rolled(steps, [constant(0, "index"), *sentinel(self.words)], offer)
        self._sort_slots(count)
        return minimum(count, most)

    def _read(self, source: Source, start: Index, stop: Index, count: int) -> list[Entry]:
        """Loads `count` entries for each thread, with neighbouring threads at neighbouring columns."""
        columns = (start + number * self.team.threads + self.team.thread for number in range(count))
        return [load_padded(self.frame, source, column, 1, stop, sentinel(self.words)) for column in columns]

    def _slots_of(self, thread: Val) -> list[Val]:
        return [thread * self.lanes + number for number in range(self.lanes)]

    def _publish(self, entries: list[Entry]) -> None:
        for slot, entry in zip(self._slots_of(self.thread), entries, strict=True):
            self.slots.store(slot, entry)
        self.frame.barrier()

    def _sort_slots(self, count: Val) -> None:
        self.frame.barrier()
        own, none = self._slots_of(self.thread), sentinel(self.words)
        self._publish(self._sorted([pick(slot < count, self.slots.load(slot), none) for slot in own]))

    def _sorted(self, entries: list[Entry]) -> list[Entry]:
        """Sorts within each thread, and then merges blocks of 2, 4, 8... threads.

        A merge first compares mirrored places of its two halves, so that every block ascends.
        """
        for level in range(self.lanes.bit_length() - 1):
            entries = merged(_ordered(entries, (2 << level) - 1), 1 << level)

        def halve(state: list[Val]) -> list[Val]:
            distance, own = state[0], self._entries(state[1:])
            return [distance >> 1, *_words(self._traded(own, own, distance, distance))]

        def merge(state: list[Val]) -> list[Val]:
            half, own = state[0], self._entries(state[1:])
            own = self._traded(own, own[::-1], half * 2 - 1, half)
            _, *words = self.frame.repeat([half >> 1, *_words(own)], lambda state: state[0] > 0, halve)
            return [half * 2, *_words(merged(self._entries(words), self.lanes))]

        start = [constant(1, "index"), *_words(entries)]
        return self._entries(self.frame.repeat(start, lambda state: state[0] < self.team.threads, merge)[1:])

    def _entries(self, words: list[Val]) -> list[Entry]:
        return [words[at : at + len(self.words)] for at in range(0, len(words), len(self.words))]

    def _traded(self, own: list[Entry], offered: list[Entry], mask: Val, bit: Val) -> list[Entry]:
        """Compares `own` with what the thread `^ mask` offers. The thread that has `bit` keeps the greater ones."""
        frame = self.frame

        def fetch(within_wave: bool) -> list[Val]:
            if within_wave:
                return [frame.exchange(word, mask.cast("i32")) for word in _words(offered)]
            self._publish(offered)
            theirs = [self.slots.load(slot) for slot in self._slots_of(self.thread ^ mask)]
            frame.barrier()
            return _words(theirs)

        theirs = fetch(True) if self.team.waves == 1 else frame.choose(mask < frame.target.wave, _words(own), fetch)
        return traded(own, self._entries(theirs), self.thread & bit)


def traded(own: list[Entry], theirs: list[Entry], upper: Val) -> list[Entry]:
    """Keeps the lesser of each pair, or the greater where the integer `upper` is not zero."""
    is_upper = upper.compare("ne", 0)
    return [pick(precedes(a, b) ^ is_upper, a, b) for a, b in zip(own, theirs, strict=True)]


def _words(entries: list[Entry]) -> list[Val]:
    return [word for entry in entries for word in entry]


def _ordered(entries: list[Entry], mask: int) -> list[Entry]:
    """Puts in order each pair of a thread's entries whose places differ by `mask`."""
    result = list(entries)
    for low, high in ((place, place ^ mask) for place in range(len(entries)) if place < place ^ mask):
        a, b = entries[low], entries[high]
        in_order = precedes(a, b)
        result[low], result[high] = pick(in_order, a, b), pick(in_order, b, a)
    return result


def merged(entries: list[Entry], size: int) -> list[Entry]:
    """Sorts each bitonic block of `size` of a thread's entries."""
    return entries if size == 1 else merged(_ordered(entries, size // 2), size // 2)
