"""Chooses how the map and row forms walk their elements, from the accesses and the target."""

from collections.abc import Callable, Iterable
from math import gcd, prod

from nibble.graph import ElementType, Value, ops
from nibble.graph.access import reads
from nibble.graph.index import Index, Point, offset
from nibble.lowering.integers import divisors, power_of_two_within
from nibble.targets import Cpu, Gpu, Machine

CACHE_LINE = 64


def offsets(value: Value, point: Point) -> list[Index]:
    """Where in its arguments a kernel reads, to compute `value` at `point`. The largest argument comes first."""
    found = [(x, place) for x, place in reads(value, point) if isinstance(x.op, ops.Parameter)]
    return [offset(place, x.shape.strides) for x, place in sorted(found, key=lambda read: -read[0].shape.span)]


def stride_along(position: Index, index: Index) -> int:
    """About how far apart in memory two neighbours along the variable `index` are."""

    def at(step: int) -> int:
        values = {name: Index.of(min(step, name.high) if name in index.variables else 0) for name in position.variables}
        return position.substitute(values).constant

    steps = min(index.high, 4)
    return abs(at(steps) - at(0)) // steps if steps else 1 << 62


def contiguous_run(position: Callable[[Index], Index], extent: int) -> int:
    """The longest equal runs that `extent` indices fall into, such that each run lies side by side in memory."""

    def is_contiguous(run: int) -> bool:
        step = Index.below("step", run)
        return not (position(Index.below("run", extent // run) * run + step) - step).variables & step.variables

    return next(filter(is_contiguous, divisors(extent)))


def split_domain(lens: Iterable[int], accesses: Callable[[Index], list[Index]]) -> tuple[int, int]:
    """`(outer, inner)`, with as many of the last axes in `inner` as can be walked without more divisions.

    `accesses` gives the offsets that a flat position leads to.
    """
    lens = [n for n in lens if n > 1] or [1]

    def divisions(inner: int) -> int:
        walk = Index.below("inner", inner)
        found = accesses(Index.below("outer", prod(lens) // inner) * inner + walk)
        return sum(
            access.partition(lambda atom, _: walk.variables <= Index.of(atom).variables)[0].cost for access in found
        )

    inner = min((prod(lens[axis:]) for axis in range(len(lens))), key=divisions)
    return prod(lens) // inner, inner


def lanes_for(target: Machine, length: int, type: ElementType) -> int:
    """A GPU thread moves up to 16 bytes of `type` at once. A core works on two vectors, to hide their latency."""
    if isinstance(target, Cpu):
        return power_of_two_within(min(length, 2 * target.vector_bytes // 4))
    return gcd(length, 8 if type.size == 2 else 4)


def row_mapping(
    target: Machine, inner: int, lengths: list[int], contiguous: bool, type: ElementType
) -> tuple[int, int, bool]:
    """`(threads, lanes, across)` for rows of these lengths, which may be `contiguous` in memory."""
    length = max(lengths)
    if isinstance(target, Gpu):
        if not contiguous and inner >= target.wave:
            return 1, lanes_for(target, inner, type) if length <= 32 else 1, True
        lanes = lanes_for(target, gcd(*lengths), type) if contiguous else 1
        return power_of_two_within(min(length // lanes, target.wave)), lanes, False
    across = inner > length or not contiguous if length < 16 else inner >= 8 and not contiguous
    return 1, lanes_for(target, inner if across else length, type), across
