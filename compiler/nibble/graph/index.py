"""Symbolic index arithmetic that simplifies as it is built.

Every variable has a known range, so chains of reshapes, transposes and tilings collapse: `(32 * i + j) // 32` is `i`
when `j` is below 32. Fusion asks these expressions who reads what, and the lowering asks which loads are contiguous.

Ranges, coefficients and divisors may be symbolic lengths. A rule then applies only where its condition is proved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

from nibble_runtime.sizes import Size, as_length, common_factor, is_fixed, maximum, minimum, proved, upper_bound


class Expression:
    """An index expression. It is compared, hashed and ordered by its text, so that every run emits the same code."""

    text: str
    low: int
    high: int

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


class Variable(Expression):
    def __init__(self, name: str, low: int, high: int) -> None:
        self.name, self.low, self.high = name, low, high
        self.text = f"{name}<{low!r}..{high!r}>"


class Quotient(Expression):
    """A floor division by a positive length. The operand is never negative, here and in `Remainder`."""

    def __init__(self, operand: Index, divisor: int) -> None:
        self.operand, self.divisor = operand, divisor
        self.low = operand.low // divisor if is_fixed(operand.low, divisor) else 0
        self.high = _largest_quotient(operand.high, divisor)
        self.text = f"({operand})/{divisor!r}"


class Remainder(Expression):
    def __init__(self, operand: Index, divisor: int) -> None:
        self.operand, self.divisor = operand, divisor
        self.low, self.high = 0, divisor - 1
        self.text = f"({operand})%{divisor!r}"


class Clamp(Expression):
    def __init__(self, operand: Index, low: int, high: int) -> None:
        self.operand, self.low, self.high = operand, low, high
        self.text = f"clamp({operand},{low!r},{high!r})"


Atom = Variable | Quotient | Remainder | Clamp


@dataclass(frozen=True, eq=False, repr=False)
class Index:
    """A constant plus a sum of atoms, each with a whole coefficient."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        return Index(((value, 1),)) if isinstance(value, Expression) else Index((), as_length(value))

    @staticmethod
    def below(name: str, extent: int) -> Index:
        """A variable that counts from zero up to `extent`."""
        return Index.of(Variable(name, 0, extent - 1) if upper_bound(extent) > 1 else 0)

    @cached_property
    def low(self) -> int:
        return self.constant + sum(_least_multiple(atom, k) for atom, k in self.terms)

    @cached_property
    def high(self) -> int:
        return self.constant - sum(_least_multiple(atom, -k) for atom, k in self.terms)

    @cached_property
    def text(self) -> str:
        return "+".join([*(f"{k!r}*{atom}" for atom, k in self.terms), repr(self.constant)])

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset(atom for atom in self.atoms() if isinstance(atom, Variable))

    @cached_property
    def cost(self) -> int:
        """The divisions and clamps that evaluating this takes."""
        return sum(1 + atom.operand.cost for atom, _ in self.terms if not isinstance(atom, Variable))

    @property
    def divisor(self) -> int:
        """A number that divides every value; 0 if the value is always 0."""
        return numeric_factor(self.constant, *(k for _, k in self.terms))

    def is_below(self, limit: int) -> bool:
        """Whether every value is proved to be less than `limit`."""
        return proved(self.high < limit)

    def atoms(self) -> Iterator[Atom]:
        for atom, _ in self.terms:
            yield atom
            if not isinstance(atom, Variable):
                yield from atom.operand.atoms()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index | int | Size) and self.text == Index.of(other).text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Index | int) -> Index:
        return total([self, other])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: int) -> Index:
        return _multiple(self, factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        return _quotient(self, divisor)

    def __mod__(self, divisor: int) -> Index:
        return _remainder(self, divisor)

    def clamp(self, low: int, high: int) -> Index:
        """Limits the index to `low` and `high`. Where a symbolic axis is empty, the result must not be used."""
        if proved(low <= self.low) and proved(self.high <= high):
            return self
        if not self.terms:
            return Index.of(minimum(maximum(self.constant, low), high))
        own_low = maximum(self.low, low)
        own_high = maximum(self.high, low) if proved(self.high <= high) else high
        low = own_low if proved(own_low <= 0) and not is_fixed(high) else minimum(own_low, high)
        return Index.of(low if low == own_high else Clamp(self, low, own_high))

    def partition(self, keep: Callable[[Atom, int], bool]) -> tuple[Index, Index]:
        """The terms that `keep` accepts, and the others with the constant."""
        kept = tuple(term for term in self.terms if keep(*term))
        return Index(kept), Index(tuple(term for term in self.terms if not keep(*term)), self.constant)

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        def replace(atom: Atom) -> Index:
            if isinstance(atom, Variable):
                return values.get(atom, Index.of(atom))
            if atom.operand.variables.isdisjoint(values):
                return Index.of(atom)
            operand = atom.operand.substitute(values)
            if isinstance(atom, Clamp):
                return operand.clamp(atom.low, atom.high)
            return operand // atom.divisor if isinstance(atom, Quotient) else operand % atom.divisor

        return total([self.constant, *(replace(atom) * k for atom, k in self.terms)])


Point = tuple[Index, ...]


def numeric_factor(*lengths: int) -> int:
    """The largest number that is proved to divide all of `lengths`."""
    return common_factor(*(k for x in lengths for k in ([k for _, k in x.terms] if isinstance(x, Size) else [x])))


def total(parts: Iterable[Index | int]) -> Index:
    return _total(*map(Index.of, parts))


@lru_cache(maxsize=1 << 16)
def _total(*parts: Index) -> Index:
    terms: dict[Atom, int] = {}
    constant = 0
    for part in parts:
        constant += part.constant
        for atom, k in part.terms:
            terms[atom] = terms.get(atom, 0) + k
    ordered = sorted(((atom, k) for atom, k in terms.items() if k), key=lambda term: term[0].text)
    return _rejoin(Index(tuple(ordered), constant))


def variables(prefix: str, lens: Sequence[int]) -> Point:
    """A point that ranges over the whole of `lens`."""
    return tuple(Index.below(f"{prefix}{axis}", length) for axis, length in enumerate(lens))


def offset(point: Sequence[Index], strides: Sequence[int]) -> Index:
    return total(index * stride for index, stride in zip(point, strides, strict=True))


def ravel(point: Sequence[Index], lens: Sequence[int]) -> Index:
    """The position of `point` in row-major order."""
    return offset(point, [prod(lens[axis + 1 :]) for axis in range(len(lens))])


def unravel(position: Index, lens: Sequence[int]) -> Point:
    """The point at `position` in row-major order."""
    return tuple(position // prod(lens[axis + 1 :]) % length for axis, length in enumerate(lens))


def _least_multiple(atom: Atom, k: int) -> int:
    if proved(k >= 0):
        return k * atom.low
    return k * atom.high if proved(k <= 0) else minimum(k * atom.low, k * atom.high)


def _largest_quotient(high: int, divisor: int) -> int:
    """`high // divisor`, which is `m - 1` for `m n - 1` by `n`."""
    return (high + 1) // divisor - 1 if (high + 1) % divisor == 0 else high // divisor


def _is_within(index: Index, divisor: int) -> bool:
    """Whether `index` is in `range(divisor)`. A symbolic divisor is taken to be positive, whatever its bounds."""
    return proved(index.low >= 0) and (index.is_below(divisor) or index.is_below(numeric_factor(divisor)))


@lru_cache(maxsize=1 << 16)
def _multiple(index: Index, factor: int) -> Index:
    return Index(tuple((atom, k * factor) for atom, k in index.terms if factor), index.constant * factor)


def _rejoin(index: Index) -> Index:
    """Undo a split: `x % c + c * (x // c)` is `x`, and `x % c + c * (x // c % b)` is `x % (b * c)`."""
    terms = dict(index.terms)
    for atom, k in index.terms:
        if not isinstance(atom, Remainder):
            continue
        x, c = atom.operand, atom.divisor
        moduli = [other.divisor for other, n in index.terms if isinstance(other, Remainder) and n == k * c]
        for upper, whole in [(x // c, x), *((x // c % b, x % (b * c)) for b in moduli)]:
            if upper.terms and all(terms.get(other) == n * k * c for other, n in upper.terms):
                return total([index, Index.of(atom) * -k, upper * (-k * c), whole * k])
    return index


def _exactly(index: Index, divisor: int) -> Index:
    return Index(tuple((atom, k // divisor) for atom, k in index.terms), index.constant // divisor)


def _split(index: Index, divisor: int) -> tuple[Index, Index]:
    """Finds `(whole, rest)` with `index == whole * divisor + rest`, where `rest` is small, but never negative."""
    multiples, rest = index.partition(lambda _, k: k % divisor == 0)
    carry = _carry(rest.low, divisor)
    return Index(_exactly(multiples, divisor).terms, carry), Index(rest.terms, rest.constant - carry * divisor)


def _carry(low: int, divisor: int) -> int:
    """How many times `divisor` can be taken from `low`. Of a symbolic length, only whole terms are, if that will do."""
    if is_fixed(low, divisor) or low % divisor == 0 or not proved(low >= 0):
        return low // divisor
    terms = [Size((term,)) if term[0] else term[1] for term in low.terms] if isinstance(low, Size) else []
    whole = sum(term for term in terms if term % divisor == 0)
    return whole // divisor if proved(low >= whole) else 0


def _common_step(index: Index, divisor: int) -> tuple[int, Index, Index] | None:
    """A factor `step` of `divisor` such that `index` is `coarse * step + fine`, with `fine` in `range(step)`."""
    steps = {common_factor(divisor, k) for _, k in index.terms}
    shared = {common_factor(a, b) for a in steps for b in steps} - {1}
    for step in sorted(
        filter(lambda step: proved(step >= 0), shared), key=lambda step: (-upper_bound(step), repr(step))
    ):
        coarse, fine = _split(index, step)
        if _is_within(fine, step):
            return step, coarse, fine
    return None


@lru_cache(maxsize=1 << 16)
def _quotient(index: Index, divisor: int) -> Index:
    if not index.terms:
        return Index.of(index.constant // divisor)
    whole, rest = _split(index, divisor)
    if _is_within(rest, divisor):
        return whole
    if found := _common_step(rest, divisor):
        step, coarse, _ = found
        return whole + coarse // (divisor // step)
    match rest.terms, rest.constant:
        case [(Quotient() as inner, 1)], constant:
            return whole + (inner.operand + constant * inner.divisor) // (inner.divisor * divisor)
        case [(Remainder() as inner, 1)], 0 if inner.divisor % divisor == 0:
            return whole + inner.operand // divisor % (inner.divisor // divisor)
    return whole + Index.of(Quotient(rest, divisor))


@lru_cache(maxsize=1 << 16)
def _remainder(index: Index, divisor: int) -> Index:
    if not index.terms:
        return Index.of(index.constant % divisor)
    _, rest = _split(index, divisor)
    if _is_within(rest, divisor):
        return rest
    for atom, k in rest.terms:
        if isinstance(atom, Remainder) and atom.divisor * k % divisor == 0:
            others = Index(tuple(term for term in rest.terms if term[0] != atom), rest.constant)
            return (others + atom.operand * k) % divisor
    if found := _common_step(rest, divisor):
        step, coarse, fine = found
        return coarse % (divisor // step) * step + fine
    return Index.of(Remainder(rest, divisor))
