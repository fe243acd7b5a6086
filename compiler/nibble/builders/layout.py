"""Tiling, joining and slicing, at positions that are numbers or symbolic lengths."""

from math import prod
from typing import cast

from nibble.builders.arguments import Ints, Lens, Offsets, require
from nibble.builders.basic import clamp, concat, flattened
from nibble.builders.folding import Folder
from nibble.graph import ElementType, Value, ops
from nibble_runtime.sizes import LONGEST, assume, is_fixed, maximum, minimum, proved, upper_bound


def tile(x: Value, repeats: Lens) -> Value:
    require(len(repeats) == x.rank, f"repeats {list(repeats)} must have one entry for each of {x.rank} axes")
    pairs = list(zip(repeats, x.lens, strict=True))
    spread = x.reshape(n for length in x.lens for n in (1, length)).broadcast_to(n for pair in pairs for n in pair)
    return spread.reshape(map(prod, pairs))


def concat_nonempty(first: Value, *rest: Value, axis: int) -> Value:
    """Concatenates, leaving out an empty part whatever its other lengths, which exporters are careless about."""
    parts = [x for x in (first, *rest) if x.shape.elements] or [first, *rest]
    return concat(parts, parts[0].shape.axis(axis))


def offsets_in(x: Value, folder: Folder) -> Offsets:
    """The positions that `x` holds. One that is measured is clamped first, as models write "to the end" as 2⁶³ - 1."""
    if None not in (known := folder.followed(x)):
        return cast(Offsets, known)
    wide = flattened(x.convert(ElementType.I64))
    return tuple(
        folder.measured(clamp(wide.slice(0, i, i + 1), -LONGEST, LONGEST), -LONGEST) if n is None else n
        for i, n in enumerate(known)
    )


def strided_slice(x: Value, starts: Offsets, ends: Offsets, axes: Ints = (), steps: Ints = ()) -> Value:
    axes, steps = x.shape.axes(axes or range(len(starts))), steps or (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps must be equally long")
    require(all(steps), "a step must not be 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.lens[axis]
        if step > 0 and not is_fixed(start) and end - start == 1 and proved(start >= 0) and assume(end <= length):
            low, high = start, end  # One position, as a loop picks it. Clamped, its length could be 0 as well as 1.
        elif step > 0:
            low, high = _position(start, length, 0, length), _position(end, length, 0, length)
        else:  # ONNX moves a start before the front onto the first element, where Python gives nothing.
            low, high = _position(end, length, -1, length - 1) + 1, _position(start, length, 0, length - 1) + 1
        x = _stepped(x.slice(axis, minimum(low, high), high), axis, step)
    return x


def _position(index: int, length: int, least: int, most: int) -> int:
    """`index`, counted from the end if it is negative, and clamped."""
    if is_fixed(index) and not is_fixed(length) and abs(index) >= LONGEST:
        return most if index > 0 else minimum(least, most)
    return minimum(maximum(index + minimum(maximum(-index, 0), 1) * length, least), most)


def _stepped(x: Value, axis: int, step: int) -> Value:
    """Every `step`th element along `axis`, from the last one if `step` is negative."""
    if proved(x.lens[axis] <= 1):
        return x
    x = ops.Reverse((axis,))(x) if step < 0 else x
    return ops.Step((axis,), (min(abs(step), upper_bound(x.lens[axis])),))(x) if abs(step) > 1 else x
