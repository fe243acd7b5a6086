"""The schedule `gpu.merge`: each thread finds the rank of one entry, by bisecting the other sorted parts of its run."""

from dataclasses import dataclass
from functools import reduce

from nibble.graph.index import Index
from nibble.lowering.backends.gpu.frame import GpuFrame, GpuMapping
from nibble.lowering.emit.entries import bisect, precedes
from nibble.lowering.emit.frame import lane
from nibble.lowering.emit.ssa import Val, maximum, minimum, select
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble.lowering.schedules.sort import Run, SortCandidate, SortProblem, runs_in_row
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import is_fixed

MOST_LANES = 8
"""The most parts that a thread searches at once."""


@dataclass
class Merge(Schedule):
    mapping: GpuMapping

    name = "gpu.merge"
    form = forms.Sort

    def candidates(self, problem: SortProblem) -> list[SortCandidate]:
        if problem.presorted == 1:
            return []
        others = ceil_div(problem.run, problem.presorted) - 1
        lanes = max(others, 1) if is_fixed(others) and others <= MOST_LANES else 3
        cycles = self.mapping.cycles(problem.rows * problem.length, others * problem.presorted.bit_length())
        return [SortCandidate(self.name, cycles, 1, lanes)]

    def verify(self, form: forms.Sort, functions: Functions) -> None:
        require(form.threads == 1, "1 thread for an entry", form.threads)
        require(form.lanes <= MOST_LANES, f"at most {MOST_LANES} lanes", form.lanes)

    def write(self, frame: GpuFrame, form: forms.Sort, functions: Inliners) -> None:
        for item in frame.items(form.rows * form.length, 1):
            column = item % form.length
            number = Index() if runs_in_row(form) == 1 else column // form.run
            run = Run(frame, form, functions, item // form.length, number)
            rank = _rank(run, column)
            for _ in frame.when(rank < run.kept):
                run.store(rank, run.entry(column))


def _rank(run: Run, column: Index) -> Val:
    frame, form, part = run.frame, run.form, run.form.presorted
    entry, stop = run.entry(column), frame.emit(run.stop)
    own = frame.emit(column // part * part)

    def search(state: list[Val]) -> list[Val]:
        """Adds the entries that precede this one in each of `lanes` parts. Their numbering skips its own."""
        first, rank = state
        starts = first + frame.emit(lane(form.lanes) * part)
        starts = select(starts < own, starts, starts + part)
        counts, starts = minimum(maximum(stop - starts, 0), part), minimum(starts, stop - 1)

        def comes_first(offsets: Val) -> Val:
            return precedes(run.entry(frame.variable(starts + offsets, form.length)), entry)

        found = bisect(frame, counts, rank.like(part), comes_first)
        return [first + form.lanes * part, reduce(Val.__add__, (found[i] for i in range(form.lanes)), rank)]

    start = [frame.emit(run.start), frame.emit(column % part)]
    return frame.repeat(start, lambda state: state[0] + part < stop, search)[1]
