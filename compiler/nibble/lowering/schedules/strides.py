"""Analyses the strides with which a kernel walks its arguments."""

from collections.abc import Callable, Iterable
from math import prod

from nibble.graph import Value, ops
from nibble.graph.access import reads
from nibble.graph.index import Index, Point, offset
from nibble.lowering.integers import divisors
from nibble_runtime.sizes import hint, upper_bound


def offsets(value: Value, point: Point) -> list[Index]:
    """Lists the offsets that a kernel reads to compute `value` at `point`, that of the largest argument first."""
    found = [(x, place) for x, place in reads(value, point) if isinstance(x.op, ops.Parameter)]
    return [offset(place, x.shape.strides) for x, place in sorted(found, key=lambda read: -hint(read[0].shape.span))]


def stride_along(position: Index, index: Index) -> int:
    """Estimates how far apart in memory two neighbours along the variable `index` are."""

    def at(step: int) -> int:
        values = {name: Index.of(step if name in index.variables else 0) for name in position.variables}
        return hint(position.substitute(values).constant)

    steps = min(upper_bound(index.high), 4)
    return abs(at(steps) - at(0)) // steps if steps else 1 << 62


def contiguous_run(position: Callable[[Index], Index], extent: int) -> int:
    """Finds the longest equal runs that `extent` indices fall into, such that each run lies side by side in memory."""

    def is_contiguous(run: int) -> bool:
        step = Index.below("step", run)
        return not (position(Index.below("run", extent // run) * run + step) - step).variables & step.variables

    return next(filter(is_contiguous, divisors(extent)))


def split_domain(lens: Iterable[int], accesses: Callable[[Index], list[Index]]) -> tuple[int, int]:
    """Splits a domain as `(outer, inner)`, with as many last axes in `inner` as need no more divisions.

    `accesses` gives the offsets that a flat position leads to.
    """
    lens = [n for n in lens if n != 1] or [1]

    def divisions(inner: int) -> int:
        walk = Index.below("inner", inner)
        found = accesses(Index.below("outer", prod(lens) // inner) * inner + walk)
        return sum(x.partition(lambda atom, _: walk.variables <= Index.of(atom).variables)[0].cost for x in found)

    inner = min((prod(lens[axis:]) for axis in range(len(lens))), key=divisions)
    return prod(lens) // inner, inner
