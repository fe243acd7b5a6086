"""The schedule `window`: a work item reduces a stack of short rows that read many of the same elements.

These are the windows of a pooling, or of a convolution whose groups are too narrow for a matrix unit. The columns are
unrolled, so that an element which several windows hold, or a weight, is loaded and widened once for the stack.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import gcd
from typing import Any

import numpy as np
from mlir.dialects import arith

from nibble.graph.index import Index, Quotient
from nibble.lowering.emit.coalescing import CoalescingInliner
from nibble.lowering.emit.frame import Frame, lanes_of
from nibble.lowering.emit.ssa import Val, constant, multiply_add
from nibble.lowering.integers import ceil_div, divisors
from nibble.lowering.schedules.footprints import COLUMN, inside
from nibble.lowering.schedules.row import MOST_UNROLL, RowCandidate, combined, identity_of
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble.lowering.schedules.stacks import Stack, stack_count, verify_stacks
from nibble.lowering.schedules.threads import MOST_LANES, RowProblem
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import hint, is_fixed

LONGEST_WINDOW = 1024


@dataclass
class WindowSchedule(Schedule):
    """A subclass for each kind of machine says what a choice costs."""

    name = "window"
    form = forms.Row

    def candidates(self, problem: RowProblem) -> list[RowCandidate]:
        is_short = all(is_fixed(length) and length <= LONGEST_WINDOW for length in problem.lengths)
        if not is_short or problem.columns != 1 or not _rows_overlap(problem):
            return []
        return sorted(self.choices(problem), key=lambda candidate: candidate.cycles)

    @abstractmethod
    def choices(self, problem: RowProblem) -> Iterable[RowCandidate]:
        """Lists the candidates for short rows that overlap, in any order."""

    def items(self, frame: Any, extent: int, cost: int) -> Iterator[Index]:
        return frame.items(extent, cost)

    def verify(self, form: forms.Row, functions: Functions) -> None:
        found = f"{form.columns}, {form.threads} and {str(form.across).lower()}"
        require((form.columns, form.threads, form.across) == (1, 1, True), "1 column, 1 thread and across", found)
        require(form.lanes <= MOST_LANES, f"at most {MOST_LANES} lanes", form.lanes)
        require(is_fixed(form.inner % form.lanes), f"lanes that divide {form.inner}", form.lanes)
        require(form.unroll <= MOST_UNROLL, f"to unroll at most {MOST_UNROLL} steps", form.unroll)
        for reduction in form.reductions:
            require(reduction.length % form.unroll == 0, f"an unroll that divides {reduction.length}", form.unroll)
        verify_stacks(form)

    def write(self, frame: Frame, form: forms.Row, functions: Inliners) -> None:
        vectors = ceil_div(form.inner, form.lanes)
        cost = form.stack * form.lanes * sum(reduction.length for reduction in form.reductions)
        for item in self.items(frame, stack_count(form.outer, form.period, form.stack) * vectors, cost):
            stack = Stack(frame, form, item // vectors)
            for inner in frame.vectors(item % vectors, form.lanes, form.inner):
                results: list[list[Val]] = [[] for _ in stack.rows]
                for reduction in form.reductions:
                    totals = _reduce(frame, form, reduction, functions, [(row, inner) for row in stack.rows], results)
                    results = [[*earlier, total] for earlier, total in zip(results, totals, strict=True)]
                for place, row in stack.own_rows():
                    functions(form.body).store(row, inner, Index(), *results[place])
                    for name in form.per_row:
                        functions(name).store(row, inner, *results[place])


def unroll_within(problem: RowProblem, most: int) -> int:
    """Chooses the columns of a step: as many as nest with the window's axes, so that none needs a division."""
    atoms = (atom for x in problem.loads for atom in x.offset.atoms() if isinstance(atom, Quotient))
    axes = [atom.divisor for atom in atoms if any(x.name == COLUMN for x in atom.operand.variables)]
    nesting = (n for n in divisors(gcd(*problem.lengths)) if all(n % axis == 0 or axis % n == 0 for axis in axes))
    return next(n for n in nesting if n <= max(min(most, MOST_UNROLL), 1))


def _rows_overlap(problem: RowProblem) -> bool:
    """Whether two neighbours along `outer` read some element in common."""
    rows, columns = inside(hint(problem.outer) - 1) + np.arange(2)[:, None], np.arange(problem.lengths[0])
    offsets = (x.at(rows, inside(hint(problem.inner)), columns) for x in problem.loads)
    return problem.period != 1 and any(np.intersect1d(*pair).size for pair in offsets)


def _reduce(
    frame: Frame,
    form: forms.Row,
    reduction: forms.Reduction,
    functions: Inliners,
    rows: list[tuple[Index, Index]],
    earlier: list[list[Val]],
) -> list[Val]:
    function, lanes = functions(reduction.element), lanes_of(rows[0][1])

    def step(count: Index, totals: list[Val]) -> list[Val]:
        columns = [count * form.unroll + i for i in range(form.unroll)]
        element = CoalescingInliner(function, [(*row, column) for column in columns for row in rows])
        for column in columns:
            values = [element(*row, column, *known) for row, known in zip(rows, earlier, strict=True)]
            totals = [_accumulated(frame, reduction.combine, *pair) for pair in zip(totals, values, strict=True)]
        return totals

    nothing = constant(identity_of(reduction.combine, function.element), function.element, lanes if lanes > 1 else None)
    return frame.fold(reduction.length // form.unroll, [nothing] * len(rows), step)


def _accumulated(frame: Frame, combine: forms.Combiner, total: Val, value: Val) -> Val:
    """Adds a product with one rounding, as a convolution does."""
    if combine == "addf" and isinstance(value.ir.owner, arith.MulFOp):
        a, b = map(Val, value.ir.owner.operands)
        return multiply_add(a, b, total)
    return combined(frame, combine, total, value)
