"""What the schedule `window` chooses on a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nibble.graph.index import Index, numeric_factor
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.traffic import LATENCY, WaveWork, powers_of_two
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.footprints import INNER, inside
from nibble.lowering.schedules.row import RowCandidate
from nibble.lowering.schedules.stacks import stack_count
from nibble.lowering.schedules.threads import RowProblem
from nibble.lowering.schedules.window import WindowSchedule, unroll_within
from nibble.targets import Gpu
from nibble_runtime.sizes import hint

BLOCK = 128
"""The threads of a workgroup. Each has many registers, so larger workgroups would leave some of them unused."""

WIDEST = 4
"""The most lanes. Registers gain more from a taller stack than from a wider vector."""

MOST_TOTALS = 32
"""The most results that a thread keeps in registers."""

MOST_TERMS = 768
"""The most elements that a step of the loop combines, which bounds the size of the code."""


@dataclass
class GpuWindow(WindowSchedule):
    target: Gpu

    def choices(self, problem: RowProblem) -> Iterator[RowCandidate]:
        widest = max((x.vector for x in problem.loads if x.stride(INNER) == 1), default=1)
        for lanes in powers_of_two(numeric_factor(problem.inner, min(widest, WIDEST)))[-2:]:
            for stack in range(1, min(hint(problem.period), MOST_TOTALS // lanes, 8) + 1):
                unroll = unroll_within(problem, MOST_TERMS // (stack * lanes))
                cycles = self._cycles(problem, lanes, stack, unroll)
                yield RowCandidate(self.name, cycles, 1, lanes, True, unroll=unroll, stack=stack, period=problem.period)

    def items(self, frame: GpuFrame, extent: int, cost: int) -> Iterator[Index]:
        return frame.items(extent, cost, BLOCK)

    def _cycles(self, problem: RowProblem, lanes: int, stack: int, unroll: int) -> float:
        outer, period, vectors = hint(problem.outer), hint(problem.period), hint(problem.inner) // lanes
        stacks, length = ceil_div(period, stack), sum(problem.lengths)
        items = stack_count(outer, period, stack) * vectors
        item = inside(items) + np.arange(self.target.wave).reshape(-1, 1, 1, 1)
        first = item // vectors // stacks * period + np.minimum(item // vectors % stacks * stack, period - stack)
        point = first + np.arange(stack).reshape(-1, 1, 1), item % vectors * lanes + np.arange(lanes).reshape(-1, 1)
        work, steps = WaveWork(), length // unroll
        columns = inside(problem.lengths[0], unroll) + np.arange(unroll)
        elements = sum(work.access(x, x.at(*point, columns), steps) for x in problem.loads)
        work.fetched /= 3  # The waves of a workgroup read much the same, from L1.
        work.access(problem.store, problem.store.at(*point))
        work.instructions += stack * lanes * (length + 2) + steps * (1.5 * elements + 10)  # Widening and padding.
        work.waiting, work.registers = steps * LATENCY, 32 + stack * lanes + min(elements / 2, 64)
        return work.cycles(self.target, ceil_div(items, BLOCK), BLOCK)
