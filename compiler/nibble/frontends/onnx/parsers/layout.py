"""Operators that rearrange, cut, join and pad tensors."""

from functools import reduce
from operator import mul
from typing import Literal, cast

from nibble.builders import basic
from nibble.builders.arguments import Computed, Ints, Lens, Offsets, require
from nibble.builders.basic import as_matrix, equal, flattened, holding, iota, less, positions, where
from nibble.builders.layout import concat_nonempty, strided_slice, tile
from nibble.frontends.onnx.parser import Node, parses
from nibble.frontends.onnx.types import Item
from nibble.graph import ElementType, Shape, Value, ops
from nibble.graph.value import common_lens, empty, scalar
from nibble_runtime.sizes import NeedsValue, assume, is_fixed, maximum, minimum, proved

parses("Concat")(concat_nonempty)
parses("Slice")(strided_slice)
parses("Tile")(tile)


@parses("Identity", "MemcpyFromHost", "MemcpyToHost")
def identity(x: Item) -> Item:
    return x


@parses("Reshape")
def reshape(x: Value, shape: Computed, *, node: Node, allowzero: bool = False) -> Value:
    known = node.folder.followed(shape)
    if None in known:
        return ops.Reshape(_computed_target(x, shape, known, node, allowzero))(x)
    lens = cast(Lens, known)
    if allowzero and 0 in lens:
        require(-1 not in lens and assume(x.shape.elements <= 0), f"lengths {list(x.lens)} do not fill {list(lens)}")
        return empty(Shape(x.type, lens))
    return x.reshape(ops.Reshape(lens)(x).lens)


def _computed_target(x: Value, shape: Value, known: tuple[int | None, ...], node: Node, allowzero: bool) -> Lens:
    """The target of a reshape, of which data decides a part. A kernel resolves each 0 and -1 before it is measured."""
    given = flattened(shape.convert(ElementType.I64))
    if not allowzero:
        given = where(equal(given, 0), holding((*x.lens, *(0,) * len(known))[: len(known)]), given)
    if -1 not in known:
        others = reduce(mul, basic.split(where(equal(given, -1), 1, given), 0, [1] * len(known)))
        given = where(equal(given, -1), scalar(x.shape.elements, ElementType.I64) / others, given)
    lens = [node.folder.measured(given.slice(0, i, i + 1)) if n is None else n for i, n in enumerate(known)]
    if allowzero and 0 in lens:
        raise NeedsValue("needs the lengths that go with a length of 0")
    return tuple(lens)


@parses("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return as_matrix(x, axis if axis == x.rank else x.shape.axis(axis))


@parses("Squeeze")
def squeeze(x: Value, axes: Ints = ()) -> Value:
    if not axes and (open_lens := [n for n in x.lens if not (is_fixed(n) or proved(n > 1))]):
        raise NeedsValue(f"without axes, needs to know whether {open_lens[0]} is 1")
    return x.reshape(ops.Squeeze(axes)(x).lens)


@parses("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    return basic.unsqueeze(x, *axes)


@parses("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return x.transpose(reversed(range(x.rank)) if perm is None else perm)


@parses("Expand")
def expand(x: Value, shape: Computed, *, node: Node) -> Value:
    known = node.folder.followed(shape)
    own = ((1,) * len(known) + x.lens)[x.rank :]
    wanted = [
        _computed_expansion(flattened(shape).slice(0, i, i + 1), own[i], node) if n is None else n
        for i, n in enumerate(known)
    ]
    return x.broadcast_to(common_lens(x.lens, wanted))


def _computed_expansion(wanted: Value, length: int, node: Node) -> int:
    """The length that an axis gets, if data decides it. One that is longer than 1 stays, if 1 is `wanted`."""
    if length == 1:
        return node.folder.measured(wanted)
    wanted = wanted.convert(ElementType.I64)
    measured = node.folder.measured(where(equal(wanted, 1), length, wanted))
    require(assume(measured <= length) and assume(measured >= length), f"an axis of length {length} cannot grow")
    return length


@parses("Split")
def split(x: Value, split: Lens = (), *, node: Node, axis: int = 0, num_outputs: int | None = None) -> list[Value]:
    length, count = x.lens[x.shape.axis(axis)], len(node.outputs)
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but the node has {count} outputs")
    if not split:
        size = -(-length // count)
        split = tuple(minimum(size, maximum(length - i * size, 0)) for i in range(count - 1))
        split = (*split, length - sum(split))
    rule = f"{list(split)} does not split a length of {length} into {count} outputs"
    require(len(split) == count and all(assume(n >= 0) for n in split), rule)
    require(assume(sum(split) <= length) and assume(sum(split) >= length), rule)
    return basic.split(x, axis, split)


@parses("Pad")
def pad(
    x: Value,
    pads: Offsets,
    constant_value: Value | None = None,
    axes: Ints | None = None,
    *,
    node: Node,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0.0,
) -> Value:
    """Pads `x`. A negative count removes elements, before any are added."""
    axes = x.shape.axes(range(x.rank) if axes is None else axes)
    require(len(pads) == 2 * len(axes), f"pads {list(pads)} must be two counts for each of {len(axes)} axes")
    added = [0] * 2 * x.rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        length = x.lens[axis] + before + after
        require(length >= 0, f"pads {list(pads)} remove more than the lengths {list(x.lens)}")
        end = maximum(x.lens[axis] + minimum(after, 0), 0)
        x = x.slice(axis, minimum(maximum(-before, 0), end), end)
        added[axis] = minimum(maximum(before, 0), length)
        added[x.rank + axis] = length - added[axis] - x.lens[axis]
    if not any(added):
        return x
    if mode == "wrap":
        return _pad_by_wrapping(x, ops.Pad(pads=tuple(added)).widths())
    op = ops.Pad(ops.PadMode[mode], tuple(added), value)
    if mode == "constant" and constant_value and constant_value.shape.elements:
        return _pad_with(x, op, constant_value.reshape(()), node)
    return op(x)


def _pad_with(x: Value, op: ops.Pad, fill: Value, node: Node) -> Value:
    """Pads with `fill`. The operator's own value is a float, so serves only for a constant that one holds exactly."""
    if node.is_constant(fill) and float(number := node.contents(fill).item()) == number:
        return op.replace(value=float(number))(x)
    return where(op.replace(value=0.0)(basic.full(x.lens, True, ElementType.BOOL)), op(x), fill)


def _pad_by_wrapping(x: Value, widths: list[tuple[int, int]]) -> Value:
    for axis, (before, after) in enumerate(widths):
        if before or after:
            indices = iota(before + x.lens[axis] + after) - before
            x = ops.Gather(axis)(x, ops.Mod()(indices, indices.filled(x.lens[axis])))
    return x


@parses("CenterCropPad")
def center_crop_pad(x: Value, shape: Lens, *, axes: Ints | None = None) -> Value:
    axes = x.shape.axes(range(x.rank) if axes is None else axes)
    require(len(shape) == len(axes), f"shape {list(shape)} must have one length for each of {len(axes)} axes")
    added = [0] * 2 * x.rank
    for axis, wanted in zip(axes, shape, strict=True):
        surplus, lack = maximum(x.lens[axis] - wanted, 0), maximum(wanted - x.lens[axis], 0)
        x = x.slice(axis, surplus // 2, surplus // 2 + wanted - lack)
        added[axis], added[x.rank + axis] = lack // 2, lack - lack // 2
    return ops.Pad(pads=tuple(added))(x) if any(added) else x


@parses("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    b = blocksize
    require(x.rank == 4 and b > 0 and x.lens[1] % b**2 <= 0, f"blocks of {b} × {b} do not divide {list(x.lens)}")
    n, c, h, w = x.lens[0], x.lens[1] // b**2, *x.lens[2:]
    if mode == "DCR":
        return x.reshape((n, b, b, c, h, w)).transpose((0, 3, 4, 1, 5, 2)).reshape((n, c, h * b, w * b))
    return x.reshape((n, c, b, b, h, w)).transpose((0, 1, 4, 2, 5, 3)).reshape((n, c, h * b, w * b))


@parses("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    b = blocksize
    fits = x.rank == 4 and b > 0 and x.lens[2] % b + x.lens[3] % b <= 0
    require(fits, f"blocks of {b} × {b} do not divide {list(x.lens)}")
    n, c, h, w = *x.lens[:2], x.lens[2] // b, x.lens[3] // b
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape((n, c, h, b, w, b)).transpose(order).reshape((n, c * b * b, h, w))


@parses("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    require(x.rank >= 2, f"the input must have at least 2 axes, not {x.rank}")
    diagonal = positions(x.lens, -1) - positions(x.lens, -2)
    offset = k.reshape(()) if k else 0
    return where(less(diagonal, offset) if upper else less(offset, diagonal), 0, x)
