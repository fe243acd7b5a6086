"""A stack is the neighbours along `outer` that one work item takes. No stack crosses a multiple of the `period`."""

from collections.abc import Iterator

from nibble.graph.index import Index
from nibble.lowering.emit.frame import Frame
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.schedule import require
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import is_fixed, proved

MOST_STACK = 32


def verify_stacks(form: forms.Map | forms.Row) -> None:
    require(form.outer % form.period == 0, f"a period that divides {form.outer}", form.period)
    fits = form.stack <= MOST_STACK and not proved(form.stack > form.period)
    require(fits, f"a stack of at most its period, and of at most {MOST_STACK}", form.stack)


def stack_count(outer: int, period: int, stack: int) -> int:
    return outer // period * ceil_div(period, stack)


class Stack:
    """The stack with a given number. Its `rows` all exist, so that loads need no guard.

    The last of a period is moved back to overlap the one before, which keeps its rows side by side. In a symbolic
    period, which may be too short for that, it repeats the last row.
    """

    def __init__(self, frame: Frame, form: forms.Map | forms.Row, number: Index) -> None:
        self.frame, stack, period, count = frame, form.stack, form.period, ceil_div(form.period, form.stack)
        first = number % count * stack
        self._limits: dict[int, list[tuple[Index, int]]] = {}
        if period % stack == 0:
            places = [first + i for i in range(stack)]
        elif is_fixed(period):
            places = [first.clamp(0, period - stack) + i for i in range(stack)]
            self._limits = {i: [(first, period - stack + 1)] for i in range(-period % stack)}
        else:
            places = [(first + i).clamp(0, period - 1) for i in range(stack)]
            self._limits = {i: [(first + i, period)] for i in range(1, stack)}
        self.rows = [number // count * period + place for place in places]

    def own_rows(self) -> Iterator[tuple[int, Index]]:
        """Yields each row and its place, under a guard where another stack stores that row."""
        for place, row in enumerate(self.rows):
            for _ in self.frame.when_below(*self._limits.get(place, ())):
                yield place, row
