"""The entries that are sorted: lists of signed words, which are compared one after the other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import memref

from nibble.graph.index import Index
from nibble.lowering.emit.frame import Frame
from nibble.lowering.emit.ssa import Val, bits_of, constant, select

Entry = list[Val]

Source = Callable[[Index], Entry]
"""Emits the entries at a column, or at a vector of columns."""


def precedes(a: Entry, b: Entry) -> Val:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0].equals(b[0]) & precedes(a[1:], b[1:]))


def pick(condition: Val, a: Sequence[Val], b: Sequence[Val]) -> Entry:
    return [select(condition, x, y) for x, y in zip(a, b, strict=True)]


def sentinel(words: Sequence[str]) -> Entry:
    """Emits the entry that comes after every other, and so stands for none."""
    return [constant((1 << bits_of(word) - 1) - 1, word) for word in words]


def position(entry: Entry) -> Val:
    """Extracts the column that an entry comes from, which is the lower half of its last word."""
    return entry[-1] & (1 << entry[-1].bits // 2) - 1


class Slots(ABC):
    """Memory for entries, whose words have the types `words`."""

    words: Sequence[str]

    @abstractmethod
    def load(self, slot: Val) -> Entry: ...

    @abstractmethod
    def store(self, slot: Val, entry: Entry) -> None: ...


@dataclass
class ScratchSlots(Slots):
    """Slots on the stack or in shared memory, with an array for each word."""

    arrays: Sequence[ir.Value]

    def __post_init__(self) -> None:
        self.words = [str(array.type.element_type) for array in self.arrays]

    def _address(self, slot: Val) -> Val:
        return slot

    def load(self, slot: Val) -> Entry:
        return [Val(memref.load(array, [self._address(slot).ir])) for array in self.arrays]

    def store(self, slot: Val, entry: Entry) -> None:
        for word, array in zip(entry, self.arrays, strict=True):
            memref.store(word.ir, array, [self._address(slot).ir])


def bisect(frame: Frame, count: Val, most: Val, holds: Callable[[Val], Val]) -> Val:
    """Counts the numbers below `count` for which `holds`, which must be the first ones.

    Each lane of `count` is a search of its own. All take the same steps, which the scalar bound `most` decides, so
    their loads overlap. Where `count` is 0 and `most` is not, `holds` is asked about 0.
    """

    def step(state: list[Val]) -> list[Val]:
        left, found = state
        probe = found + (left + 1 >> 1)
        is_inside = probe <= count
        return [left >> 1, select(is_inside & holds(select(is_inside, probe - 1, 0)), probe, found)]

    return frame.repeat([most, count.like(0)], lambda state: state[0] > 0, step)[1]
