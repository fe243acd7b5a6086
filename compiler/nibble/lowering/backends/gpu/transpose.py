"""The schedule `gpu.transpose`: a map that reads along `outer` and writes along `inner`, both in whole runs.

A thread transposes a block of `stack` by `lanes` elements in its registers. `width` neighbouring threads lie along
`inner`, and so write one run; the next ones take the next stack, and so continue the runs that are read.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nibble.graph.index import numeric_factor
from nibble.lowering.backends.gpu.frame import BLOCK, GpuFrame
from nibble.lowering.backends.gpu.traffic import LATENCY, WaveWork, powers_of_two
from nibble.lowering.emit.coalescing import CoalescingInliner
from nibble.lowering.emit.frame import lane
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.footprints import inside
from nibble.lowering.schedules.map import MapCandidate, MapProblem
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble.lowering.schedules.stacks import Stack, verify_stacks
from nibble.lowering.schedules.threads import MOST_LANES
from nibble.targets import Gpu
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import hint, is_fixed

MOST_ELEMENTS = 64
"""The most elements in a thread's block."""


@dataclass
class Transpose(Schedule):
    target: Gpu

    name = "gpu.transpose"
    form = forms.Map

    def candidates(self, problem: MapProblem) -> list[MapCandidate]:
        suits = problem.period != 1 and not problem.stores_mxfp4
        return sorted(self._choices(problem), key=lambda candidate: candidate.cycles) if suits else []

    def _choices(self, problem: MapProblem) -> Iterator[MapCandidate]:
        period, inner = hint(problem.period), hint(problem.inner)
        stacks = {*powers_of_two(min(period, 8)), *([period] if is_fixed(problem.period) and period < 16 else [])}
        for lanes in powers_of_two(numeric_factor(problem.inner, min(problem.store.vector, 8)))[-2:]:
            for stack in sorted(x for x in stacks if x * lanes <= MOST_ELEMENTS):
                for width in sorted({min(x, max(inner // lanes, 1)) for x in (4, 8, 16, 32, 64)}):
                    cycles = self._cycles(problem, lanes, stack, width)
                    yield MapCandidate(self.name, cycles, lanes, stack, problem.period, width)

    def _cycles(self, problem: MapProblem, lanes: int, stack: int, width: int) -> float:
        period, vectors = hint(problem.period), max(hint(problem.inner) // lanes, 1)
        stacks, strips = ceil_div(period, stack), ceil_div(vectors, width)
        items = max(hint(problem.outer) // period, 1) * strips * stacks * width
        item = inside(items, self.target.wave) + np.arange(self.target.wave).reshape(-1, 1, 1)
        strip = item // width // stacks
        outer = strip // strips * period + item // width % stacks * stack + np.arange(stack).reshape(-1, 1)
        inner = (strip % strips * width + item % width) * lanes + np.arange(lanes)
        work = WaveWork(30 + 2 * stack * lanes, waiting=LATENCY, registers=24 + stack * lanes)
        for footprint in (*problem.loads, problem.store):
            work.access(footprint, footprint.at(outer, inner))
        return work.cycles(self.target, ceil_div(items, BLOCK), BLOCK)

    def verify(self, form: forms.Map, functions: Functions) -> None:
        require(form.lanes <= MOST_LANES, f"at most {MOST_LANES} lanes", form.lanes)
        require(form.inner % form.lanes == 0, f"lanes that divide {form.inner}", form.lanes)
        verify_stacks(form)

    def write(self, frame: GpuFrame, form: forms.Map, functions: Inliners) -> None:
        vectors = form.inner // form.lanes
        stacks, strips = ceil_div(form.period, form.stack), ceil_div(vectors, form.width)
        for item in frame.items(form.outer // form.period * strips * stacks * form.width, form.stack * form.lanes):
            strip = item // form.width // stacks
            vector = strip % strips * form.width + item % form.width
            for _ in frame.when_below((vector, vectors)):
                stack = Stack(frame, form, strip // strips * stacks + item // form.width % stacks)
                inner = frame.variable(frame.emit(vector), vectors) * form.lanes + lane(form.lanes)
                body = CoalescingInliner(functions(form.body), [(row, inner) for row in stack.rows])
                for _, row in stack.own_rows():
                    body.store(row, inner)
