"""Shortens axes. Those that must change together form a group: the k of a product, or both sides of a transpose."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from math import gcd, prod

import numpy as np

from nibble.devtools.reducer.case import Case
from nibble.graph import Array, Module, Shape, ShapeError, Value, ops
from nibble.graph.value import literal, parameter

Axis = tuple[Value, int]


def groups(module: Module) -> list[list[Axis]]:
    group_of = {(value, axis): [(value, axis)] for value in module.values for axis in range(value.rank)}
    for a, b in (pair for value in module.values for pair in _ties(value)):
        small, large = sorted((group_of[a], group_of[b]), key=len)
        if small is not large:
            large.extend(small)
            group_of.update(dict.fromkeys(small, large))
    return list({id(group): group for group in group_of.values()}.values())


def units(group: Collection[Axis]) -> int:
    """Into how many equal parts every axis of the group divides."""
    return gcd(*(value.lens[axis] for value, axis in group))


def _ties(value: Value) -> Iterator[tuple[Axis, Axis]]:
    """Pairs of axes, of `value` or its inputs, whose lengths keep their ratio."""
    match value:
        case Value(ops.Transpose(permutation), [x]):
            yield from (((value, axis), (x, source)) for axis, source in enumerate(permutation))
        case Value(ops.Broadcast(start), [x]):
            yield from _equal(x, value, start)
        case Value(ops.Multibroadcast(), [x]):
            yield from _equal(x, value, value.rank - x.rank)
        case Value(ops.Reshaping(), [x]):
            yield from _leading(x, value)
        case Value(ops.PackFp4() | ops.Unpack(), [x]):
            yield from (((x, axis), (value, axis)) for axis in range(x.rank))
        case Value(ops.Dot() | ops.QuantDot(), [a, b, *scales]):
            m, n = value.rank - 2, value.rank - 1
            yield from (((x, axis), (value, axis)) for x in (a, b) for axis in range(m))
            yield from [((a, m), (value, m)), ((b, n), (value, n)), ((a, n), (b, m))]
            yield from (tie for x, scale in zip((a, b), scales, strict=False) for tie in _equal(scale, x))
        case Value(ops.Convolution(), [x, filters]):
            yield from [((x, 1), (filters, 1)), ((filters, 0), (value, 1))]
            yield from (tie for tie in _equal(x, value) if tie[0] != (x, 1))
        case Value(ops.Gather(axis), [table, indices]):
            sources = [(table, a) for a in range(table.rank)]
            sources[axis : axis + 1] = [(indices, a) for a in range(indices.rank)]
            yield from ((source, (value, a)) for a, source in enumerate(sources))
        case _:
            yield from (tie for x in value.inputs if x.rank == value.rank for tie in _equal(x, value))


def _equal(x: Value, y: Value, start: int = 0) -> Iterator[tuple[Axis, Axis]]:
    """`x` lies along `y` from the axis `start` on."""
    pairs = enumerate(zip(x.lens, y.lens[start:], strict=False))
    return (((x, axis), (y, start + axis)) for axis, (a, b) in pairs if a == b)


def _leading(x: Value, y: Value) -> Iterator[tuple[Axis, Axis]]:
    """A reshape splits and merges runs of axes. The first axis of each run can change, and the others stay."""
    starts = [{prod(v.lens[:axis]): (v, axis) for axis in range(v.rank) if v.lens[axis] > 1} for v in (x, y)]
    return ((axis, starts[1][before]) for before, axis in starts[0].items() if before in starts[1])


def shortened(case: Case, group: Collection[Axis], kept: int, from_end: bool) -> Case:
    """Each axis of `group` keeps `kept` of its `units`: the first ones, or the last. Raises `ShapeError`."""
    whole, chosen = units(group), set(group)

    def lens_of(value: Value) -> tuple[int, ...]:
        return tuple(n // whole * kept if (value, axis) in chosen else n for axis, n in enumerate(value.lens))

    def copy(value: Value, inputs: list[Value]) -> Value:
        new = _resized(value, inputs, lens := lens_of(value), from_end)
        if any(new.lens[axis] != n for axis, n in enumerate(lens) if (value, axis) in chosen):
            raise ShapeError("this length follows from others, as that of a convolution's result does")
        return new

    named = case.module.named_parameters
    given = case.given and {name: _part(array, lens_of(named[name]), from_end) for name, array in case.given.items()}
    return replace(case, given=given).rebuilt(list(case.module.outputs), copy)


def _resized(value: Value, inputs: list[Value], lens: tuple[int, ...], from_end: bool) -> Value:
    match value.op:
        case ops.Parameter() | ops.Literal() if lens == value.lens:
            return value
        case ops.Parameter(name, shape):  # Strides that are not the usual ones may matter, so they stay.
            return parameter(name, Shape(shape.type, lens, None if shape.is_standard else shape.strides))
        case ops.Literal(data, type):
            return literal(_part(data, lens, from_end), type)
        case ops.Broadcasting():
            return value.op.replace(out_lens=lens)(*inputs)
        case ops.Reshape():
            return value.op.replace(dims=lens)(*inputs)
        case ops.Slice(axes, starts):
            return value.op.replace(ends=tuple(x + lens[axis] for axis, x in zip(axes, starts, strict=True)))(*inputs)
    return value.op(*inputs)


def _part(array: Array, lens: tuple[int, ...], from_end: bool) -> Array:
    window = (slice(old - new, old) if from_end else slice(new) for old, new in zip(array.shape, lens, strict=True))
    return np.array(array[tuple(window)], order="C")
