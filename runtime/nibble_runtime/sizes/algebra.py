"""Polynomials of bounded symbols, with floor division, `min` and `max`, in a canonical form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import product
from math import gcd, prod
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from nibble_runtime.errors import Error

LONGEST = (1 << 31) - 1
"""The bound of every symbol's magnitude. A GPU computes its indices in 32 bits."""

_MOST_OPENED = 3
"""How many quotients and extremes a proof looks into. Each can double its work."""


class NeedsValue(Error):
    """Something needs the number that a symbolic length stands for."""


@dataclass(frozen=True)
class Symbol:
    """A name for a number from `min` to `max`. Kernels are tuned for its `optimals`."""

    name: str
    min: int = 0
    max: int = LONGEST
    optimals: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not (self.name.isascii() and self.name.isidentifier()):
            raise Error(f"a symbol's name must be an identifier, not {self.name[:200]!r}")
        if not -LONGEST <= self.min <= self.max <= LONGEST:
            raise Error(f"symbol {self.name} needs min <= max, both within ±{LONGEST}, not {self.min} and {self.max}")

    def __str__(self) -> str:
        return self.name

    @cached_property
    def key(self) -> str:
        return f"{self.name}[{self.min}..{self.max}{''.join(f',{n}' for n in self.optimals)}]"

    @property
    def size(self) -> Length:
        """The symbol as a length. If its bounds meet, that is a number."""
        return self.min if self.min == self.max else Size((((self,), 1),))


@dataclass(frozen=True)
class Operation:
    """`a // b`, `min(a, b)` or `max(a, b)`, where no rule removes it. A divisor of 0 gives 0."""

    name: str
    a: Length
    b: Length

    def __str__(self) -> str:
        return f"{_operand(self.a)} // {_operand(self.b)}" if self.name == "//" else f"{self.name}({self.a}, {self.b})"

    @cached_property
    def key(self) -> str:
        return f"{self.name}({self.a!r},{self.b!r})"

    @cached_property
    def _bounds(self) -> tuple[int, int]:
        firsts, seconds = ([lower_bound(x), upper_bound(x)] for x in (self.a, self.b))
        if self.name == "//":
            seconds += [n for n in (-1, 0, 1) if seconds[0] < n < seconds[1]]
        corners = [self.applied(a, b) for a, b in product(firsts, seconds)]
        return min(corners), max(corners)

    min = property(lambda self: self._bounds[0])
    max = property(lambda self: self._bounds[1])

    def applied(self, a: Length, b: Length) -> Length:
        """The same operation on other operands."""
        return (b and a // b) if self.name == "//" else _extreme(self.name, a, b)


Factor: TypeAlias = Symbol | Operation
Monomial: TypeAlias = tuple[Factor, ...]
Term: TypeAlias = tuple[Monomial, int]

if TYPE_CHECKING:
    _Number = int  # A size may stand wherever a length is annotated as `int`.
else:
    _Number = object


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Makes a method of `function`, which leaves operands that are not lengths to their own methods."""

    def method(self: Size, other: Any) -> Any:
        if isinstance(other, float):
            self.refuse()
        return function(self, as_length(other)) if isinstance(other, int | Size | Integral) else NotImplemented

    return method


class Size(_Number):
    """A sum of products that is no constant. `==` compares the expressions, so `n != 1` and `bool(n)` are true."""

    __array_ufunc__ = None  # So that NumPy's integers defer to the methods here.

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self._key = "+".join("*".join([str(k), *(x.key for x in monomial)]) for monomial, k in terms)

    def __repr__(self) -> str:
        """The expression with the bounds of its symbols, which identifies it."""
        return f"<{self._key}>"

    def __str__(self) -> str:
        def term(monomial: Monomial, k: int) -> str:
            is_bare = k == 1 and len(monomial) == 1
            words = [f"({x})" if _is_quotient(x) and not is_bare else str(x) for x in monomial]
            return " * ".join(words if abs(k) == 1 and words else [str(abs(k)), *words])

        ordered = sorted(self.terms, key=lambda term: term[1] < 0)
        text = "".join(f" {'-' if k < 0 else '+'} {term(monomial, k)}" for monomial, k in ordered)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        operands = (x for factor in _factors(self) if isinstance(factor, Operation) for x in (factor.a, factor.b))
        own = frozenset(x for x in _factors(self) if isinstance(x, Symbol))
        return own.union(*(x.symbols for x in operands if isinstance(x, Size)))

    @property
    def symbol(self) -> Symbol | None:
        """The symbol that the whole expression is, if it is one."""
        match self.terms:
            case [([Symbol() as symbol], 1)]:
                return symbol
        return None

    def mapped(self, value_of: Callable[[Symbol], Length]) -> Length:
        """The expression with `value_of(symbol)` in place of each symbol."""

        def factor(x: Factor) -> Length:
            if isinstance(x, Symbol):
                return value_of(x)
            return x.applied(*(n.mapped(value_of) if isinstance(n, Size) else n for n in (x.a, x.b)))

        return sum(k * prod(map(factor, monomial)) for monomial, k in self.terms)

    @cached_property
    def compiled(self) -> Callable[[Mapping[str, int]], int]:
        """The expression as a function of its symbols' values, by name. It is far quicker than `mapped`."""
        return eval(f"lambda v: {_source(self)}", {"quotient": lambda a, b: b and a // b})

    def refuse(self, *_: object) -> NoReturn:
        raise NeedsValue(f"needs a fixed length, not {self}")

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = __rpow__ = bit_length = refuse

    def __neg__(self) -> Length:
        return self * -1

    def __abs__(self) -> Length:
        return maximum(self, -self)

    def __pow__(self, power: int) -> Length:  # type: ignore[override]
        return prod([self] * power) if isinstance(power, int) and power >= 0 else self.refuse()

    @_binary
    def __add__(self, other: Length) -> Length:
        return _sum(self, other)

    @_binary
    def __mul__(self, other: Length) -> Length:
        return _product(self, other)

    @_binary
    def __floordiv__(self, other: Length) -> Length:
        return _quotient(self, other)

    @_binary
    def __rfloordiv__(self, other: Length) -> Length:
        return _quotient(other, self)

    __radd__, __rmul__ = __add__, __mul__
    __sub__ = _binary(lambda a, b: a + -b)
    __rsub__ = _binary(lambda a, b: b + -a)
    __mod__ = _binary(lambda a, b: a - a // b * b)
    __rmod__ = _binary(lambda a, b: b - b // a * a)
    __divmod__ = _binary(lambda a, b: (a // b, a % b))
    __rdivmod__ = _binary(lambda a, b: (b // a, b % a))
    __ge__ = _binary(lambda a, b: Condition(a - b))
    __le__ = _binary(lambda a, b: Condition(b - a))
    __gt__ = _binary(lambda a, b: Condition(a - b - 1))
    __lt__ = _binary(lambda a, b: Condition(b - a - 1))


Length: TypeAlias = int | Size


@dataclass(frozen=True)
class Condition:
    """A comparison of lengths: `slack` is not negative. As a `bool`, it raises unless the bounds decide it."""

    slack: Length

    def __str__(self) -> str:
        lesser = -_collected(term for term in _terms(self.slack) if term[1] < 0)
        return f"{self.slack + lesser} >= {lesser}"

    def __bool__(self) -> bool:
        if not proved(self) and upper_bound(self.slack) >= 0:
            raise NeedsValue(f"needs to know whether {self}")
        return proved(self)


def proved(comparison: bool | Condition) -> bool:
    """Whether a comparison of lengths holds for every value of their symbols, as far as can be shown."""
    return lower_bound(comparison.slack) >= 0 if isinstance(comparison, Condition) else comparison


def as_length(number: Any) -> Length:
    return number if type(number) is int or isinstance(number, Size) else int(number)


def lower_bound(length: Length) -> int:
    return _lower_bound(length, _MOST_OPENED) if isinstance(length, Size) else length


def upper_bound(length: Length) -> int:
    return -lower_bound(-length)


def minimum(*lengths: Length) -> Length:
    return reduce(lambda a, b: _extreme("min", a, b), lengths)


def maximum(*lengths: Length) -> Length:
    return reduce(lambda a, b: _extreme("max", a, b), lengths)


def common_factor(*lengths: Length) -> Length:
    """A length that divides all of `lengths`. For numbers it is their greatest common divisor."""
    if not any(isinstance(x, Size) for x in lengths):
        return gcd(*lengths)
    factored = [_factored(x) for x in lengths if x]
    shared = reduce(Counter.__and__, (factors for _, factors, _ in factored))
    monomial = _collected([(tuple(shared.elements()), gcd(*(k for k, _, _ in factored)))])
    rests = [rest for _, _, rest in factored]
    rest = next((x for x in rests if all(_divided(y, x) is not None for y in rests)), 1)
    return monomial * (-rest if proved(rest <= 0) else rest)  # The term that leads in `n - n // 2` is negative.


def _source(length: Length) -> str:
    """Python for a length. It holds nothing but integers, quoted identifiers and three functions."""

    def factor(x: Factor) -> str:
        if isinstance(x, Symbol):
            return f"v[{x.name!r}]"
        return f"{'quotient' if _is_quotient(x) else x.name}({_source(x.a)}, {_source(x.b)})"

    return " + ".join(" * ".join([f"{k:d}", *map(factor, monomial)]) for monomial, k in _terms(length)) or "0"


def _terms(length: Length) -> tuple[Term, ...]:
    return length.terms if isinstance(length, Size) else (((), length),) if length else ()


def _factors(length: Length) -> Iterator[Factor]:
    return (factor for monomial, _ in _terms(length) for factor in monomial)


def _is_quotient(factor: Factor) -> bool:
    return isinstance(factor, Operation) and factor.name == "//"


def _operand(length: Length) -> str:
    return f"({length})" if isinstance(length, Size) and not length.symbol else str(length)


def _of(factor: Factor) -> Length:
    return factor.min if factor.min == factor.max else Size((((factor,), 1),))


def _collected(terms: Iterable[Term]) -> Length:
    """Sums the terms, and orders them by falling degree, so that the first one leads and the constant comes last."""
    sums: dict[Monomial, int] = {}
    for factors, k in terms:
        monomial = tuple(sorted(factors, key=lambda x: x.key))
        sums[monomial] = sums.get(monomial, 0) + k
    kept = sorted(
        (term for term in sums.items() if term[1]), key=lambda term: (-len(term[0]), *(x.key for x in term[0]))
    )
    return Size(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


@lru_cache(maxsize=1 << 16)
def _sum(a: Length, b: Length) -> Length:
    return _collected((*_terms(a), *_terms(b)))


@lru_cache(maxsize=1 << 16)
def _product(a: Length, b: Length) -> Length:
    return _collected((m + n, j * k) for m, j in _terms(a) for n, k in _terms(b))


def _factored(length: Length) -> tuple[int, Counter[Factor], Length]:
    """Splits a length into a positive number, the factors of all its terms, and the rest, with a positive lead."""
    terms = _terms(length)
    content, shared = gcd(*(k for _, k in terms)), reduce(Counter.__and__, (Counter(m) for m, _ in terms))
    rest = _collected((tuple((Counter(m) - shared).elements()), k // content) for m, k in terms)
    return content, shared, rest if _terms(rest)[0][1] > 0 else -rest


def _divided(a: Length, b: Length) -> Length | None:
    """The polynomial `a / b`, if there is one."""
    (lead, divisor), quotient = _terms(b)[0], 0
    while a:
        monomial, k = _terms(a)[0]
        if k % divisor or Counter(lead) - Counter(monomial):
            return None
        step = _collected([(tuple((Counter(monomial) - Counter(lead)).elements()), k // divisor)])
        a, quotient = a - step * b, quotient + step
    return quotient


@lru_cache(maxsize=1 << 16)
def _quotient(a: Length, b: Length) -> Length:
    if not b:
        raise ZeroDivisionError(f"{a} is divided by zero")
    if not isinstance(b, Size):
        return _by_number(a, b) if b > 0 else _by_number(-a, -b)
    if (exact := _divided(a, b)) is not None:
        return exact
    if proved(a >= 0) and proved(a < b):
        return 0
    if (shared := common_factor(a, b)) != 1 and proved(shared >= 0):
        return (a // shared) // (b // shared)
    return _of(Operation("//", a, b))


def _by_number(a: Length, divisor: int) -> Length:
    whole = _collected((m, k // divisor) for m, k in _terms(a) if not m or k % divisor == 0)
    rest = a - whole * divisor
    if not (varying := [term for term in _terms(rest) if term[0]]):
        return whole
    constant, shared = rest - _collected(varying), gcd(divisor, *(k for _, k in varying))
    if shared > 1:  # (g x + c) // (g d) = (x + c // g) // d
        return whole + _collected((m, k // shared) for m, k in _terms(rest)) // (divisor // shared)
    match varying:
        case [(_, k), *_] if k < 0:  # x // d = -((d - 1 - x) // d)
            return whole - (divisor - 1 - rest) // divisor
        case [([Operation("//", x, inner)], 1)] if not isinstance(inner, Size):  # (x // c + k) // d = (x + kc) // (cd)
            return whole + (x + constant * inner) // (inner * divisor)
    return whole + _of(Operation("//", rest, divisor))


def _extreme(name: str, a: Length, b: Length) -> Length:
    for lesser, greater in ((a, b), (b, a)):
        if proved(lesser <= greater):
            return lesser if name == "min" else greater
    return _of(Operation(name, *sorted((a, b), key=repr, reverse=True)))


@lru_cache(maxsize=1 << 16)
def _lower_bound(length: Length, opened: int) -> int:
    """The better of two bounds: by intervals, and by what the outermost operation is known to lie between."""
    bound = _interval_bound(length)
    operations = [x for x in _factors(length) if isinstance(x, Operation)]
    if not opened or not operations or len(_terms(length)) == 1:
        return bound
    x = max(operations, key=lambda operation: len(operation.key))
    rest = _collected(term for term in _terms(length) if x not in term[0])
    scale = _divided(length - rest, _of(x))
    assert scale is not None
    rises, falls = _interval_bound(scale) >= 0, _interval_bound(-scale) >= 0
    if x.name != "//":
        either = [_lower_bound(rest + scale * operand, opened - 1) for operand in (x.a, x.b)]
        return max(bound, max(either) if (falls if x.name == "min" else rises) else min(either))
    if isinstance(x.b, Size) or not (rises or falls):
        return bound
    scaled = rest * x.b + scale * (x.a - x.b + 1 if rises else x.a)  # a - b + 1 <= b (a // b) <= a
    return max(bound, -(-_lower_bound(scaled, opened - 1) // x.b))


def _interval_bound(length: Length) -> int:
    """Counts each factor from its least value, so that `n m - n` is seen not to be negative where `m` is positive."""
    shifted = _collected(
        (tuple(x for x, kept in pairs if kept), k * prod(x.min for x, kept in pairs if not kept))
        for monomial, k in _terms(length)
        for choice in product((True, False), repeat=len(monomial))
        for pairs in [list(zip(monomial, choice, strict=True))]
    )
    return sum(k * prod(x.max - x.min for x in m) for m, k in _terms(shifted) if k < 0 or not m)
