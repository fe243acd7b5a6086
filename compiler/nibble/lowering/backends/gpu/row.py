"""The schedule `gpu.row`: a team of threads, up to a whole workgroup, reduces a row and then stores its results.

A team's threads are neighbours. With `across` it is the teams that are, so that a wave reads a run of a column
reduction's rows. A row that takes no more than `unroll` steps is read once, and stays in registers from then on.
Where a row has far more to store than to reduce, `slices` workgroups each repeat the reductions and share the stores.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product

import numpy as np

from nibble.graph.index import Index, numeric_factor
from nibble.graph.ops import MX_BLOCK
from nibble.lowering.backends.gpu.frame import MOST_THREADS, GpuFrame, require_workgroup
from nibble.lowering.backends.gpu.traffic import LATENCY, WaveWork, powers_of_two
from nibble.lowering.emit.frame import lane, window
from nibble.lowering.emit.ssa import Val, bits_of, constant, from_lanes
from nibble.lowering.integers import ceil_div, round_up
from nibble.lowering.schedules.footprints import COLUMN, INNER, VECTOR_BYTES, inside
from nibble.lowering.schedules.row import MOST_UNROLL, RowCandidate, combine_lanes, combined, identity_of
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble.lowering.schedules.threads import MOST_LANES, RowProblem
from nibble.targets import Gpu
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import hint, is_fixed

MOST_HELD = 32
"""The most elements of a row that a thread loads at once, or keeps."""

MOST_STEPS = 16

MOST_SHARED = 48 * 1024

SHUFFLE, BARRIER = 30, 80
"""The cycles for which a wave waits."""

Step = Callable[[Index, tuple[Index, int], list[Val]], list[Val]]
"""Takes a vector's columns, moved back inside the row; its number and their count; and the values carried so far."""


@dataclass(frozen=True)
class Teams:
    """How the threads of a workgroup form teams, and where a team's threads meet."""

    wave: int
    threads: int
    count: int
    across: bool

    @property
    def spacing(self) -> int:
        """The distance between two threads of a team."""
        return self.count if self.across else 1

    @property
    def near(self) -> int:
        """The threads of a team that lie in one wave."""
        return min(self.threads, max(self.wave // self.spacing, 1))

    @property
    def parts(self) -> int:
        """The waves that a team is spread over."""
        return self.threads // self.near

    def shared_bytes(self, size: int) -> int:
        """Makes room for a value of `size` bytes from each part of each team, and for their total."""
        return round_up((self.parts + 1) * self.count * size, VECTOR_BYTES) if self.parts > 1 else 0


@dataclass
class GpuRow(Schedule):
    target: Gpu

    name = "gpu.row"
    form = forms.Row

    def candidates(self, problem: RowProblem) -> list[RowCandidate]:
        return sorted(self._choices(problem), key=lambda candidate: candidate.cycles)

    def _choices(self, problem: RowProblem) -> Iterator[RowCandidate]:
        for (across, lanes), slices in product(_vectors(problem), _slices(problem)):
            length = max(*map(hint, problem.lengths), ceil_div(hint(problem.columns), slices))
            vectors = ceil_div(length, 1 if across else lanes)
            most = min(MOST_HELD // lanes, MOST_STEPS if is_fixed(*problem.walked) else 4)
            for teams in self._teams(across, MX_BLOCK // lanes if problem.stores_mxfp4 else 1, 2 * vectors - 1):
                steps = ceil_div(vectors, teams.threads)
                # A row that is read again is likeliest to be still in L2 if few rows are under way.
                is_reread = steps > most and len(problem.walked) > 1 and slices == 1 and not across
                fits = len(problem.lengths) * teams.shared_bytes(8 * lanes if across else 8) <= MOST_SHARED
                if fits and (teams.threads == MOST_THREADS or not is_reread):
                    unroll = min(steps, most)
                    cycles = self._cycles(problem, teams, lanes, unroll, slices)
                    yield RowCandidate(self.name, cycles, teams.threads, lanes, across, teams.count, unroll, slices)

    def _teams(self, across: bool, least_threads: int, most_threads: int) -> Iterator[Teams]:
        wave, most = self.target.wave, min(max(most_threads, least_threads), MOST_THREADS)
        for threads in (x for x in powers_of_two(most) if x >= least_threads):
            for block in sorted({max(threads, x) for x in ((wave, 128, 256, 512, 1024) if across else (wave, 256))}):
                yield Teams(wave, threads, block // threads, across)

    def _cycles(self, problem: RowProblem, teams: Teams, lanes: int, unroll: int, slices: int) -> float:
        beside, along = (lanes, 1) if teams.across else (1, lanes)
        groups, block = max(hint(problem.inner) // beside, 1), teams.threads * teams.count
        count = hint(problem.outer) * groups
        number, lane_numbers = np.arange(teams.wave).reshape(-1, 1, 1), np.arange(lanes)
        team, thread = divmod(number, teams.count)[::-1] if teams.across else divmod(number, teams.threads)
        group = np.minimum(inside(count, teams.count) + team, count - 1)
        column = (np.arange(unroll).reshape(-1, 1) * teams.threads + thread) * along + lane_numbers % along
        point = group // groups, group % groups * beside + lane_numbers % beside, column

        steps = [ceil_div(hint(length), teams.threads * along) for length in problem.lengths]
        steps += [ceil_div(hint(problem.columns), teams.threads * along * slices)] * (problem.columns != 1)
        batches = 1 if max(steps) <= unroll and slices == 1 else sum(steps) / unroll
        work = WaveWork(40 + 5 * sum(steps) * lanes, waiting=np.ceil(batches) * LATENCY)
        work.registers += unroll * lanes * (1 if len(steps) > 1 else 0.5)
        for footprint in problem.loads:
            work.access(footprint, footprint.at(*point), batches)
        if problem.columns != 1:
            work.access(problem.store, problem.store.at(*point), steps[-1] / unroll)

        shuffles = teams.near.bit_length() + min(teams.near, teams.parts).bit_length() - 2
        gathered = teams.parts // teams.near * (teams.parts > 1)
        for _ in problem.lengths:
            work.instructions += (3 * shuffles + 2 * min(teams.parts - 1, 4)) * beside + along
            work.lines += (shuffles + 2 * (teams.parts > 1)) * beside
            work.waiting += shuffles * SHUFFLE + (teams.parts > 1) * BARRIER + gathered * 4 * beside
        return work.cycles(self.target, ceil_div(count, teams.count) * slices, block)

    def verify(self, form: forms.Row, functions: Functions) -> None:
        for name in ("threads", "teams", "lanes"):
            require(getattr(form, name).bit_count() == 1, f"{name} to be a power of two", getattr(form, name))
        require(form.lanes <= MOST_LANES, f"at most {MOST_LANES} lanes", form.lanes)
        require(form.unroll <= MOST_UNROLL, f"to unroll at most {MOST_UNROLL} steps", form.unroll)
        require(not form.across or form.inner % form.lanes == 0, f"lanes that divide {form.inner}", form.lanes)
        require_workgroup(self.target, form.threads * form.teams, sum(_shared_bytes(self.target, form, functions)))

    def write(self, frame: GpuFrame, form: forms.Row, functions: Inliners) -> None:
        writer = _Writer(frame, form, functions)
        results: list[Val] = []
        for _reduction in form.reductions:
            results.append(writer.reduce(results))
        writer.store(results)


def _vectors(problem: RowProblem) -> list[tuple[bool, int]]:
    """Lists the directions that are worth trying for the lanes, each with the widest vectors that it allows."""
    if problem.stores_mxfp4:
        return [(False, GpuFrame.mx_lanes)]
    widest = min(problem.loads[0].vector, 8) if problem.loads else 1
    along_row, along_inner = (problem.loads[0].stride(x) if problem.loads else 1 for x in (COLUMN, INNER))
    choices = [(False, numeric_factor(widest if along_row == 1 else 1, max(problem.walked, key=hint)))]
    if problem.inner != 1 and along_inner < max(along_row, 4):
        lanes = numeric_factor(widest if along_inner == 1 else 1, problem.inner)
        choices += [(True, x) for x in {lanes, min(lanes, 2)}]
    return choices


def _slices(problem: RowProblem) -> list[int]:
    """Lists the numbers of slices that leave each more to store than to reduce."""
    most = min(hint(problem.columns) // max(2 * sum(map(hint, problem.lengths)), 256), 4096)
    return [1, *powers_of_two(most)[:0:-2]]


def _shared_bytes(target: Gpu, form: forms.Row, functions: Functions) -> list[int]:
    teams, lanes = Teams(target.wave, form.threads, form.teams, form.across), form.lanes if form.across else 1
    return [teams.shared_bytes(lanes * bits_of(functions(x.element).element) // 8) for x in form.reductions]


class _Writer:
    """One thread's part of the kernel. A team past the last row repeats it without storing, to attend the barriers."""

    def __init__(self, frame: GpuFrame, form: forms.Row, functions: Inliners) -> None:
        self.frame, self.form, self.functions = frame, form, functions
        self.teams = Teams(frame.target.wave, form.threads, form.teams, form.across)
        beside = form.lanes if form.across else 1
        groups = form.inner // beside
        count = form.outer * groups
        workgroup, number = frame.start(ceil_div(count, form.teams) * form.slices, form.threads * form.teams)
        self.team = number % form.teams if form.across else number // form.threads
        self.thread = number // form.teams if form.across else number % form.threads
        self.slice, wanted = workgroup % form.slices, workgroup // form.slices * form.teams + self.team
        self.is_own, group = (wanted, count), frame.variable(frame.emit(wanted.clamp(0, count - 1)), count)
        self.row = group // groups, group % groups * beside + lane(beside)
        self.shared_bytes = _shared_bytes(frame.target, form, functions)
        self.memory = frame.shared(sum(self.shared_bytes)) if any(self.shared_bytes) else None

    def _along(self, length: int) -> int:
        return 1 if self.form.across else numeric_factor(self.form.lanes, length)

    def _walk(self, length: int, thread: Index, threads: int, carried: list[Val], step: Step) -> list[Val]:
        """Takes one thread's steps along a row, in unrolled batches. Only those after the last can pass its end."""
        unroll, lanes = self.form.unroll, self._along(length)
        batches, rest = divmod(length // lanes, threads * unroll)

        def steps(first: Index, count: int, carried: list[Val]) -> list[Val]:
            for number in ((first + i) * threads + thread for i in range(count)):
                carried = step(window(number * lanes, lanes, length), (number, length // lanes), carried)
            return carried

        carried = self.frame.fold(batches, carried, lambda batch, values: steps(batch * unroll, unroll, values))
        if is_fixed(left := ceil_div(rest, threads)):
            return steps(Index.of(batches * unroll), left, carried)
        return self.frame.fold(left, carried, lambda count, values: steps(count + batches * unroll, 1, values))

    def reduce(self, earlier: list[Val]) -> Val:
        """Emits the reduction after `earlier`. Each lane combines its own columns; then come lanes and threads."""
        form, reduction = self.form, self.form.reductions[len(earlier)]
        element, combine = self.functions(reduction.element), partial(combined, self.frame, reduction.combine)
        identity = identity_of(reduction.combine, element.element)

        def step(column: Index, limit: tuple[Index, int], carried: list[Val]) -> list[Val]:
            return [combine(carried[0], self.frame.unless_past(*limit, element(*self.row, column, *earlier), identity))]

        lanes = form.lanes if form.across else self._along(reduction.length)
        nothing = constant(identity, element.element, lanes if lanes > 1 else None)
        [total] = self._walk(reduction.length, self.thread, form.threads, [nothing], step)
        total = self._in_wave(total if form.across else combine_lanes(total, combine), self.teams.near, combine)
        return self._between_waves(total, sum(self.shared_bytes[: len(earlier)]), combine) if self.memory else total

    def _in_wave(self, value: Val, threads: int, combine: Callable[[Val, Val], Val]) -> Val:
        spacing = self.teams.spacing
        each = [self.frame.combine_across(value[i], threads, combine, spacing) for i in range(value.lanes or 1)]
        return from_lanes(each) if value.lanes else each[0]

    def _between_waves(self, value: Val, start: int, combine: Callable[[Val, Val], Val]) -> Val:
        """Combines the parts of a team. If they outnumber a part's threads, the first part does so for all."""
        frame, near, parts = self.frame, self.teams.near, self.teams.parts
        size = (value.lanes or 1) * value.bits // 8

        def place(part: Index) -> Index:
            return (part * self.teams.count + self.team) * size + start + lane(size)

        def read(part: Index) -> Val:
            return frame.load(self.memory, place(part)).bitcast(value.element).first(value.lanes or 1)

        def total() -> Val:
            own = [read(self.thread % min(near, parts) + first) for first in range(0, parts, near)]
            return self._in_wave(reduce(combine, own), min(near, parts), combine)

        frame.store(value.bitcast("i8"), self.memory, place(self.thread // near))
        frame.barrier()
        if parts <= near:
            return total()
        for _ in frame.when_below((self.thread, near)):
            frame.store(total().bitcast("i8"), self.memory, place(Index.of(parts)))
        frame.barrier()
        return read(Index.of(parts))

    def store(self, results: list[Val]) -> None:
        frame, form, thread = self.frame, self.form, self.slice * self.form.threads + self.thread

        def step(column: Index, limit: tuple[Index, int], _: list[Val]) -> list[Val]:
            for _guard in frame.when_below(limit):
                self.functions(form.body).store(*self.row, column, *results)
            return []

        for _ in frame.when_below(self.is_own):
            self._walk(form.columns, thread, form.threads * form.slices, [], step)
            for name in form.per_row:
                for _ in frame.when_below((thread, 1)):
                    self.functions(name).store(*self.row, *results)
