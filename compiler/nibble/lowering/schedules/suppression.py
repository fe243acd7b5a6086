"""Non-maximum suppression on any machine.

A team selects the best few hundred candidates of a group, drops those that overlap a box kept earlier, and sweeps
through the rest in order. It selects the next ones only if it has not kept enough, so most boxes are never sorted.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from mlir import ir

from nibble.graph.index import Index
from nibble.lowering.emit.entries import Entry, Slots, Source, pick, position, precedes, sentinel
from nibble.lowering.emit.frame import Frame, lane, lanes_of
from nibble.lowering.emit.ssa import Val, constant, lane_bits, maximum, minimum, select
from nibble.lowering.schedules.schedule import Candidate, Functions, Inliners, Schedule, require
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import hint, is_fixed

MOST_CANDIDATES = 256
"""The most candidates that are selected at a time."""


@dataclass(frozen=True)
class SuppressionProblem:
    """The problem of a suppression form."""

    groups: int
    length: int
    room: int


@dataclass(frozen=True)
class SuppressionCandidate(Candidate):
    chunk: int


class Team(ABC):
    """The threads that work on one group, and their scratch memory."""

    thread: Index
    threads: int
    lanes: int
    slots: Slots
    arrays: Sequence[ir.Value]

    @abstractmethod
    def groups(self) -> Iterator[Index]:
        """Yields the group that this team works on."""

    @abstractmethod
    def select(self, source: Source, length: int) -> Val:
        """Leaves the least of `length` entries in `slots`, in order and up to a chunk, and counts them."""

    @abstractmethod
    def barrier(self) -> None:
        """Orders the accesses of the team's threads to its scratch memory."""


class SuppressionSchedule(Schedule):
    form = forms.Suppression

    @abstractmethod
    def team(self, frame: Frame, form: forms.Suppression, words: Sequence[str], arrays: Sequence[str]) -> Team:
        """Makes a team with a chunk of slots, and a chunk and a vector of each of the types in `arrays`."""

    def candidates(self, problem: SuppressionProblem) -> list[SuppressionCandidate]:
        chunk = min(max(2 * hint(problem.room), 64), MOST_CANDIDATES) if is_fixed(problem.room) else MOST_CANDIDATES
        return [SuppressionCandidate(self.name, hint(problem.groups * problem.length), chunk)]

    def verify(self, form: forms.Suppression, functions: Functions) -> None:
        require(form.chunk <= MOST_CANDIDATES, f"a chunk of at most {MOST_CANDIDATES}", form.chunk)

    def write(self, frame: Frame, form: forms.Suppression, functions: Inliners) -> None:
        words, features = ([functions(name).element for name in names] for names in (form.words, form.features))
        team = self.team(frame, form, words, ["i32", *features])
        for group in team.groups():
            _Group(frame, form, functions, team, group).write()


class _Group:
    def __init__(self, frame: Frame, form: forms.Suppression, functions: Inliners, team: Team, group: Index) -> None:
        self.frame, self.form, self.functions, self.team, self.group = frame, form, functions, team, group
        self.alive, *self.features = team.arrays
        self.room = frame.emit(Index.of(form.room))
        self.limit = minimum(maximum(functions(form.limit)(group), 0), self.room.cast("i64")).cast("index")

    def write(self) -> None:
        first, zero = [~word for word in sentinel(self.team.slots.words)], constant(0, "index")
        has_work = (self.limit > 0) & (self.frame.emit(Index.of(self.form.length)) > 0)
        _, kept, *_ = self.frame.repeat([has_work, zero, *first], lambda state: state[0], self._take_chunk)
        tail = kept + (self.room - kept & -self.team.lanes)
        for start, stop, lanes in ((kept, tail, self.team.lanes), (tail, self.room, 1)):
            for slots in self._share(start, stop, self.form.room, lanes):
                self.functions(self.form.body).store(self.group, slots, constant(-1, "i32"))

    def _share(self, start: Val, stop: Val, extent: int, lanes: int = 1) -> Iterator[Index]:
        """Deals out the numbers from `start` up to `stop` to the team. The last vector may reach past `stop`."""
        frame, team = self.frame, self.team
        for number in frame.stepping(start + frame.emit(team.thread * lanes), stop, team.threads * lanes):
            yield frame.variable(number, extent) + lane(lanes)

    def _features_of(self, box: Val) -> list[Val]:
        column = self.frame.variable(box, self.form.length)
        return [self.functions(name)(self.group, column) for name in self.form.features]

    def _candidates(self, floor: Entry, columns: Index) -> Entry:
        """Gives the entries of eligible columns from `floor` on, and sentinels. Most vectors have none eligible."""
        lanes = lanes_of(columns) if lanes_of(columns) > 1 else None
        is_eligible = self.functions(self.form.eligible)(self.group, columns).compare("ne", 0)
        none = [word.splat(lanes) for word in sentinel(self.team.slots.words)]

        def entries(has_any: bool) -> Entry:
            if not has_any:
                return none
            entry = [self.functions(name)(self.group, columns) for name in self.form.words]
            return pick(is_eligible & ~precedes(entry, floor), entry, none)

        return self.frame.choose(lane_bits(is_eligible).compare("ne", 0), none, entries) if lanes else entries(True)

    def _take_chunk(self, state: list[Val]) -> list[Val]:
        """Works through the best candidates from the entry `floor` on."""
        frame, form, team, (_, kept, *floor) = self.frame, self.form, self.team, state

        count, zero = team.select(partial(self._candidates, floor), form.length), kept.like(0)
        for slot in self._share(zero, count, form.chunk):
            features = self._features_of(position(team.slots.load(frame.emit(slot))))
            for value, array in zip([constant(1, "i32"), *features], team.arrays, strict=True):
                frame.store(value, array, slot)
        for earlier in frame.stepping(zero, kept):
            box = self.functions(form.stored)(self.group, frame.variable(earlier, form.room))
            self._suppress(self._features_of(box), zero, count)
        team.barrier()
        kept = self._sweep(kept, count)
        *upper, last = team.slots.load(maximum(count - 1, 0))
        team.barrier()
        return [count.equals(form.chunk) & (kept < self.limit), kept, *upper, last + 1]

    def _sweep(self, kept: Val, count: Val) -> Val:
        """Keeps each candidate that is still alive in its turn. Every thread stores it, and so can read it back."""
        frame, form = self.frame, self.form

        def turn(state: list[Val]) -> list[Val]:
            at, kept = state
            slot = frame.variable(at, form.chunk)
            is_alive = frame.load(self.alive, slot).compare("ne", 0)
            for _ in frame.when(is_alive):
                box = position(self.team.slots.load(at)).cast("i32")
                self.functions(form.body).store(self.group, frame.variable(kept, form.room), box)
                self._suppress([frame.load(array, slot) for array in self.features], at + 1, count)
                self.team.barrier()
            return [at + 1, select(is_alive, kept + 1, kept)]

        return frame.repeat([kept.like(0), kept], lambda state: (state[0] < count) & (state[1] < self.limit), turn)[1]

    def _suppress(self, winner: list[Val], start: Val, stop: Val) -> None:
        frame = self.frame
        for slots in self._share(start, stop, self.form.chunk, self.team.lanes):
            others = [frame.load(array, slots) for array in self.features]
            loses = self.functions(self.form.suppresses)(self.group, *winner, *others).compare("ne", 0)
            frame.store(select(loses, 0, frame.load(self.alive, slots)), self.alive, slots)
