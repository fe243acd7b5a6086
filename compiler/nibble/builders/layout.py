"""Tiling, joining and slicing, at positions that are known when the graph is built."""

from math import prod

from nibble.builders.arguments import Ints, require
from nibble.builders.basic import concat
from nibble.graph import Value, ops


def tile(x: Value, repeats: Ints) -> Value:
    require(len(repeats) == x.rank, f"repeats {list(repeats)} must have one entry for each of {x.rank} axes")
    pairs = list(zip(repeats, x.lens, strict=True))
    spread = x.reshape(n for length in x.lens for n in (1, length)).broadcast_to(n for pair in pairs for n in pair)
    return spread.reshape(map(prod, pairs))


def concat_nonempty(first: Value, *rest: Value, axis: int) -> Value:
    """Concatenates, leaving out an empty part whatever its other lengths, which exporters are careless about."""
    parts = [x for x in (first, *rest) if x.shape.elements] or [first, *rest]
    return concat(parts, parts[0].shape.axis(axis))


def strided_slice(x: Value, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Value:
    axes, steps = x.shape.axes(axes or range(len(starts))), steps or (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps must be equally long")
    require(all(steps), "a step must not be 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.lens[axis]
        # Going backwards, ONNX moves a start before the front onto the first element, where Python gives nothing.
        x = slice_range(x, axis, range(length)[max(start, -length) : end : step])
    return x


def slice_range(x: Value, axis: int, picked: range) -> Value:
    if not picked:
        return x.slice(axis, 0, 0)
    low, high = sorted((picked[0], picked[-1]))
    x = x.slice(axis, low, high + 1)
    if len(picked) > 1 and picked.step < 0:
        x = ops.Reverse((axis,))(x)
    return ops.Step((axis,), (abs(picked.step),))(x) if len(picked) < x.lens[axis] else x
