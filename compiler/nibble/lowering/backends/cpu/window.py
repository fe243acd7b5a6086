"""What the schedule `window` chooses on the CPU."""

from collections.abc import Iterator
from dataclasses import dataclass

from nibble.lowering.integers import ceil_div, power_of_two_within
from nibble.lowering.schedules.footprints import INNER
from nibble.lowering.schedules.row import RowCandidate
from nibble.lowering.schedules.stacks import stack_count
from nibble.lowering.schedules.threads import RowProblem
from nibble.lowering.schedules.window import WindowSchedule, unroll_within
from nibble.targets import Cpu
from nibble_runtime.sizes import hint, is_fixed

MOST_TERMS = 72
"""The most vectors that a step of the loop combines. LLVM spills what a longer one loads."""


@dataclass
class CpuWindow(WindowSchedule):
    target: Cpu

    def choices(self, problem: RowProblem) -> Iterator[RowCandidate]:
        """Gives a vector register to each row of the stack, if the rows along `inner` lie side by side."""
        inner = problem.inner
        lanes = power_of_two_within(min(self.target.vector_bytes // 4, hint(inner)))
        if lanes < 4 or problem.loads[0].stride(INNER) != 1 or not is_fixed(inner % lanes):
            return
        for stack in range(1, min(hint(problem.period), 8) + 1):
            items = stack_count(hint(problem.outer), hint(problem.period), stack) * ceil_div(hint(inner), lanes)
            cycles = items * (stack + 2) * sum(problem.lengths) / 2  # Two more, for the weights and the addresses.
            unroll = unroll_within(problem, MOST_TERMS // stack)
            yield RowCandidate(self.name, cycles, 1, lanes, True, unroll=unroll, stack=stack, period=problem.period)
