"""The schedule `gpu.merge_path`: each wave writes a stretch of the merge of two sorted parts.

It searches for where its stretch begins in each part. Of the next entries of the one and, mirrored, of the other, the
lesser of each pair are the least of all and form a bitonic sequence, which a few exchanges put in order.
"""

from dataclasses import dataclass
from functools import reduce

from nibble.graph.index import Index
from nibble.lowering.backends.gpu.bitonic import LANES, merged, traded
from nibble.lowering.backends.gpu.frame import GpuFrame, GpuMapping
from nibble.lowering.backends.gpu.teams import ThreadTeam
from nibble.lowering.emit.entries import Entry, pick, precedes, sentinel
from nibble.lowering.emit.ssa import Val, maximum, minimum
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.checks import require_fields
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble.lowering.schedules.sort import Run, SortCandidate, SortProblem, runs_in_row
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import hint, proved

_MOST_TILES = 8
"""The most tiles in a stretch. They share the cost of one search."""


@dataclass
class MergePath(Schedule):
    mapping: GpuMapping

    name = "gpu.merge_path"
    form = forms.Sort

    def candidates(self, problem: SortProblem) -> list[SortCandidate]:
        wave = self.mapping.most_row_threads
        if problem.presorted < wave * LANES or not proved(problem.run <= 2 * problem.presorted):
            return []
        return [SortCandidate(self.name, self.mapping.cycles(problem.runs * problem.keep, 4), wave, LANES)]

    def verify(self, form: forms.Sort, functions: Functions) -> None:
        require_fields(form, threads=self.mapping.most_row_threads)
        require(form.lanes in (1, 2, 4, 8, 16), "1, 2, 4, 8 or 16 lanes", form.lanes)
        require(proved(form.run <= 2 * form.presorted), "a run of at most two sorted parts", form.run)

    def write(self, frame: GpuFrame, form: forms.Sort, functions: Inliners) -> None:
        runs, tile = runs_in_row(form), form.threads * form.lanes
        threads = hint(form.rows * runs * form.keep) // form.lanes
        tiles = min(
            max(threads // (8 * self.mapping.resident_threads), 1), _MOST_TILES, ceil_div(hint(form.keep), tile)
        )
        stretches = ceil_div(form.keep, tiles * tile)
        team = ThreadTeam(frame, form.rows * runs * stretches, form.threads)
        run = Run(frame, form, functions, team.item // stretches // runs, team.item // stretches % runs)
        _Stretch(team, run).write(frame.emit(team.item % stretches * (tiles * tile)), tiles)


class _Stretch:
    """A wave's work on a run, whose first part ends at the column `middle` and whose second at `stop`."""

    def __init__(self, team: ThreadTeam, run: Run) -> None:
        self.team, self.run, self.frame, self.form = team, run, team.frame, run.form
        self.thread, self.start, self.stop = map(self.frame.emit, (team.thread, run.start, run.stop))
        self.middle = minimum(self.start + self.form.presorted, self.stop)

    def write(self, first_rank: Val, tiles: int) -> None:
        threads, tile = self.form.threads, self.form.threads * self.form.lanes

        def merge_tile(number: Index, state: list[Val]) -> list[Val]:
            rank, [taken] = first_rank + self.frame.emit(number * tile), state
            places = [self.thread + offset for offset in range(0, tile, threads)]
            firsts = [self._entry(self.start + taken + place, self.middle) for place in places]
            seconds = [self._entry(self.middle + rank - taken + tile - 1 - place, self.stop) for place in places]
            from_first = list(map(precedes, firsts, seconds))
            for place, entry in zip(places, self._sorted(list(map(pick, from_first, firsts, seconds))), strict=True):
                for _ in self.frame.when(rank + place < self.run.kept):
                    self.run.store(rank + place, entry)
            return [taken + self._count(*from_first)]

        self.frame.rolled(tiles, [self._taken_from_first(minimum(first_rank, self.run.length))], merge_tile)

    def _entry(self, column: Val, end: Val) -> Entry:
        inside = self.frame.variable(minimum(column, self.stop - 1), self.form.length)
        return pick(column < end, self.run.entry(inside), sentinel(self.run.words))

    def _count(self, *conditions: Val) -> Val:
        own = reduce(Val.__add__, (condition.cast("i32") for condition in conditions))
        return self.frame.combine_across(own, self.form.threads, Val.__add__).cast("index")

    def _taken_from_first(self, rank: Val) -> Val:
        """Finds how many of the least `rank` entries are of the first part. Each thread probes one place a step."""

        def narrow(state: list[Val]) -> list[Val]:
            low, high = state
            spacing = (high - low - 1 >> self.form.threads.bit_length() - 1) + 1
            probe = low + (self.thread + 1) * spacing - 1
            mirrored = self._entry(self.middle + rank - 1 - minimum(probe, high - 1), self.stop)
            low += self._count(precedes(self._entry(self.start + probe, self.start + high), mirrored)) * spacing
            return [low, minimum(low + spacing - 1, high)]

        bounds = [maximum(rank - (self.stop - self.middle), 0), minimum(rank, self.middle - self.start)]
        return self.frame.repeat(bounds, lambda state: state[0] < state[1], narrow)[0]

    def _sorted(self, entries: list[Entry]) -> list[Entry]:
        """Sorts a bitonic tile in which neighbours lie in neighbouring threads."""
        entries = merged(entries, len(entries))
        for bit in (1 << number for number in reversed(range(self.form.threads.bit_length() - 1))):
            theirs = [[self.frame.exchange(word, bit) for word in entry] for entry in entries]
            entries = traded(entries, theirs, self.thread & bit)
        return entries
