"""Makes one length of two that must be equal, as when a model gives one size two names."""

from collections.abc import Collection, Iterable, Iterator
from copy import copy

from nibble.graph import Value
from nibble.graph.shape import LengthsDiffer
from nibble_runtime.sizes import Length, Size, Symbol, assume, is_fixed, proved, substituted, symbols_in


class Unifier:
    def __init__(self, symbols: Iterable[Symbol]) -> None:
        self.symbols = list(symbols)
        """Those of the inputs' shapes, in the inputs' order."""
        self.solved: dict[str, Length] = {}
        """What some of those stand for. A graph that is built anew with these in their place is the simpler for it."""
        self._measured: list[Symbol] = []
        self._replaced: dict[str, Length] = {}
        self._aliases: dict[Length, Length] = {}

    def copy(self) -> "Unifier":
        twin = copy(self)
        twin.__dict__ = {name: copy(held) for name, held in vars(self).items()}
        return twin

    def add_measured(self, size: Length) -> None:
        self._measured += symbols_in(size)

    def unified(self, length: Length) -> Length:
        if is_fixed(length):
            return length
        length = substituted(length, self._replaced) if self._replaced else length
        return self._aliases.get(length, length)

    def aligned(self, x: Value) -> Value:
        """`x`, with each of its lengths in the form that stands for it."""
        for axis, length in enumerate(x.lens):
            x = x.slice(axis, 0, self.unified(length))
        return x

    def unify(self, error: LengthsDiffer, held: Collection[Length]) -> bool:
        """Assumes that the first lengths that differ are equal, if they can be, and says whether that is news.

        `held` are the lengths of the operands, which `aligned` can change.
        """
        a, b = next(((a, b) for a, b in error.pairs if a != b), (0, 0))
        if error.broadcasts and (proved(a < b) or proved(a > b)):
            a, b = (a if proved(a < b) else b), 1
        if is_fixed(a, b) or proved(a < b) or proved(a > b):
            return False
        a, b = self.unified(a), self.unified(b)
        if a == b or not (assume(a <= b) and assume(a >= b)):
            return False
        if not self.note_zero(a - b):
            old, new = sorted((a, b), key=lambda n: (is_fixed(n), n not in held, -len(str(n))))
            self._aliases = {x: new if y == old else y for x, y in self._aliases.items()} | {old: new}
        return True

    def note_zero(self, difference: Length) -> bool:
        """Learns that `difference` is 0, and says whether that gives a symbol in terms of the others."""
        for symbol, value in self._solutions(substituted(difference, self._replaced)):
            known = {symbol.name: value}
            self._replaced = {name: substituted(n, known) for name, n in self._replaced.items()} | known
            self._aliases = {substituted(x, known): substituted(y, known) for x, y in self._aliases.items()}
            self._aliases = {x: y for x, y in self._aliases.items() if isinstance(x, Size)}
            self.solved = {x.name: self._replaced[x.name] for x in self.symbols if x.name in self._replaced}
            return True
        return False

    def _solutions(self, difference: Length) -> Iterator[tuple[Symbol, Length]]:
        """The latest measured symbol gives way, as the others are known before it; or else the widest of an input."""
        used = symbols_in(difference)
        if not used <= {*self.symbols, *self._measured}:
            return
        candidates = [x for x in self._measured if x in used][-1:]
        widest = sorted((x for x in reversed(self.symbols) if x in used), key=lambda x: x.min - x.max)
        for symbol in candidates or widest:
            for value in (symbol.size - difference, symbol.size + difference):
                if symbol not in symbols_in(value) and proved(value >= 0):
                    yield symbol, value
