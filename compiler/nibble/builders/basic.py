"""The small steps that builders and front ends are written in, each a few of the graph's operators."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate, groupby, pairwise
from math import prod

import numpy as np

from nibble.builders.limits import check_computed
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import broadcast, literal, scalar
from nibble_runtime.sizes import is_fixed

_speculative: ContextVar[bool] = ContextVar("speculative", default=False)


def at_least_f32(x: Value) -> Value:
    """Widens a float narrower than f32 to f32, for sums and chains of steps. Any other type stays as it is."""
    return x.convert(ElementType.F32) if x.type.is_float and x.type.size < 4 else x


def as_wide_float(x: Value) -> Value:
    """`x` as a float of 32 bits or more. An integer becomes f64."""
    return at_least_f32(x) if x.type.is_float else x.convert(ElementType.F64)


def full(lens: Iterable[int], number: float, type: ElementType) -> Value:
    return scalar(number, type).broadcast_to(lens)


def iota(length: int, type: ElementType = ElementType.I64) -> Value:
    """The vector 0, 1, ..., `length - 1`."""
    if not is_fixed(length):
        return ops.Iota(0, length)().convert(type)
    check_computed(length, "a table of positions")
    return literal(np.arange(length), type)


def holding(lengths: Sequence[int]) -> Value:
    """The vector of these lengths, in i64."""
    parts: list[Value] = []
    for fixed, run in groupby(lengths, is_fixed):
        alike = list(run)
        parts += [literal(alike, ElementType.I64)] if fixed else [ops.Iota(length, 1)() for length in alike]
    return concat(parts, 0) if parts else literal((), ElementType.I64)


def along(x: Value, axis: int, rank: int) -> Value:
    """The elements of `x` on one of `rank` axes, ready to broadcast over the others."""
    return x.reshape([x.shape.elements if i == axis % rank else 1 for i in range(rank)])


def positions(lens: Sequence[int], axis: int) -> Value:
    """Each element's index on `axis`, ready to broadcast to `lens`."""
    return along(iota(lens[axis]), axis, len(lens))


def less(a: Value | float, b: Value | float) -> Value:
    return ops.Less()(*broadcast(a, b)).convert(ElementType.BOOL)


def equal(a: Value | float, b: Value | float) -> Value:
    return ops.Equal()(*broadcast(a, b)).convert(ElementType.BOOL)


def both(a: Value, b: Value) -> Value:
    return ops.LogicalAnd()(*broadcast(a, b))


def either(a: Value, b: Value) -> Value:
    return ops.LogicalOr()(*broadcast(a, b))


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    """Selects `a` or `b` elementwise. At least one of them is a value, and gives a plain number its type."""
    return ops.Where()(*broadcast(condition, *broadcast(a, b)))


def maximum(a: Value | float, b: Value | float) -> Value:
    return ops.Max()(*broadcast(a, b))


def minimum(a: Value | float, b: Value | float) -> Value:
    return ops.Min()(*broadcast(a, b))


def clamp(x: Value, low: Value | float, high: Value | float) -> Value:
    return ops.Clip()(*broadcast(x, low, high))


def squeeze(x: Value, *axes: int) -> Value:
    return x.reshape(ops.Squeeze(axes)(x).lens) if axes else x


def unsqueeze(x: Value, *axes: int) -> Value:
    return x.reshape(ops.Unsqueeze(axes)(x).lens)


def flattened(x: Value) -> Value:
    return x.reshape((x.shape.elements,))


def as_matrix(x: Value, axis: int) -> Value:
    """`x` as a matrix, with the axes before `axis` as its rows and the others as its columns."""
    return x.reshape((prod(x.lens[:axis]), prod(x.lens[axis:])))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(x.shape.axis(destination), order.pop(x.shape.axis(source)))
    return x.transpose(order)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else ops.Concat(axis)(*parts)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def pick(x: Value, axis: int, index: int) -> Value:
    """One slice of `x`, without `axis`."""
    return squeeze(x.slice(axis, index, index + 1), axis)


def split(x: Value, axis: int, lengths: Iterable[int]) -> list[Value]:
    return [x.slice(axis, start, end) for start, end in pairwise(accumulate(lengths, initial=0))]


@contextmanager
def speculating() -> Iterator[None]:
    """Marks what is built inside as possibly discarded, so that an index out of range there is no error."""
    token = _speculative.set(True)
    try:
        yield
    finally:
        _speculative.reset(token)


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    """A gather at indices that come from the model."""
    return ops.Gather(axis)(x, _clamped_if_speculative(indices, x.lens[x.shape.axis(axis)]))


def scatter_rows(
    data: Value, rows: Value, updates: Value, reduction: ops.ScatterReduction = ops.ScatterReduction.none
) -> Value:
    if not updates.shape.elements:
        return data
    return ops.Scatter(reduction)(data, _clamped_if_speculative(rows, data.lens[0]), updates)


def _clamped_if_speculative(indices: Value, length: int) -> Value:
    return clamp(indices.convert(ElementType.I64), -length, length - 1) if _speculative.get() else indices
