"""Tries edits, the boldest first, and keeps each one after which the program still fails."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from nibble.devtools.reducer import lengths
from nibble.devtools.reducer.case import Case, bypassed, can_bypass, inlined, made_up, without_outputs, without_values
from nibble.graph import Value, ops
from nibble_runtime.errors import Error

Item = TypeVar("Item")

_MOST_OPERANDS = 3
"""How many of an operator's operands are tried in its place."""


class Reducer:
    def __init__(self, case: Case, fails: Callable[[Case], bool]) -> None:
        self.case, self.fails = case, fails
        self.trials = 0

    def run(self) -> Iterator[Case]:
        """Each case that is smaller than the one before. The last is one that no single edit improves."""
        before = None
        while self.case is not before:
            before = self.case
            yield from self._by_halves(_kernels, inlined)
            yield from self._by_halves(lambda case: list(dict.fromkeys(case.module.outputs)), without_outputs)
            yield from self._by_halves(lambda case: case.operators, without_values)
            for place in range(_MOST_OPERANDS):
                yield from self._by_halves(partial(_bypassable, place=place), partial(bypassed, place=place))
            yield from self._shorten()
            yield from self._by_halves(lambda case: case.weights, without_values)
            yield from self._by_halves(lambda case: list(case.given or ()), made_up)

    def _try(self, edit: Callable[[], Case]) -> bool:
        candidate = None
        with suppress(Error):  # The edit broke an operator's rule.
            candidate = edit()
        if candidate is None or not candidate.module.outputs:
            return False
        self.trials += 1
        if better := self.fails(candidate):
            self.case = candidate
        return better

    def _by_halves(
        self, find: Callable[[Case], Sequence[Item]], remove: Callable[[Case, Sequence[Item]], Case]
    ) -> Iterator[Case]:
        """Removes all the items, or else each half, each quarter and so on. The last go first."""
        size = len(items := find(self.case))
        while size:
            end = len(items)
            while end > 0:
                if self._try(partial(remove, self.case, items[max(end - size, 0) : end])):
                    items = find(self.case)
                    yield self.case
                end = min(end - size, len(items))
            size = (min(size, len(items)) + 1) // 2 if size > 1 else 0

    def _shorten(self) -> Iterator[Case]:
        place = 0
        while place < len(groups := lengths.groups(self.case.module)):
            if any(map(self._try, self._shorter(groups[place]))):
                yield self.case
            else:
                place += 1

    def _shorter(self, group: list[lengths.Axis]) -> Iterator[Callable[[], Case]]:
        """Down to 1, then by a half, a quarter and so on. The elements that matter may lie at either end."""
        whole = lengths.units(group)
        counts = dict.fromkeys([1, *(whole - (whole >> shift) for shift in range(1, whole.bit_length()))])
        for kept in counts if whole > 1 else ():
            for from_end in (False, True) if self.case.given else (False,):
                yield partial(lengths.shortened, self.case, group, kept, from_end)


def _kernels(case: Case) -> list[Value]:
    return [value for value in case.operators if isinstance(value.op, ops.KernelCall)]


def _bypassable(case: Case, place: int) -> list[Value]:
    return [value for value in case.operators if can_bypass(value, place)]
