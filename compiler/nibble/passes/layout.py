"""Runs convolutions channels-last, and with them whatever follows, for as long as it has a channel axis.

A convolution's axes are always `[N, C, spatial...]`, so the layout shows as a transpose on either side of it. The one
after it is sunk through the operators that follow, until it meets the one before the next convolution and they cancel.
"""

from collections.abc import Callable
from functools import cache

from nibble.graph import Module, Value, ops
from nibble.graph.ops.views import inverse
from nibble.graph.value import literal
from nibble.passes.simplify import simplify_reshapes


def channels_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def to_last(x: Value) -> Value:
    return x.transpose(channels_last(x.rank))


def to_first(x: Value) -> Value:
    return x.transpose(inverse(channels_last(x.rank)))


def layout_convolution(module: Module, copy_padded: bool = False) -> Module:
    """Moves convolutions to channels-last. With `copy_padded`, an input is first stored padded and in that layout."""
    moved: set[Value] = set()  # The new values that are computed channels-last.
    as_matrix = cache(_as_matrix)  # Layers may share their filters.

    def change(_: Value, value: Value) -> Value:
        if isinstance(value.op, ops.Convolution):
            is_last = value.inputs[0] in moved or value.inputs[0].shape.strides[1] == 1
            copy = copy_padded and (any(value.op.padding) or not is_last)
            last: Value | None = _convolution(value.op, value, copy, as_matrix)
        else:
            last = None if moved.isdisjoint(value.inputs) else _sunk(value)
        if last:
            moved.add(value := to_first(last))
        return value

    return simplify_reshapes(module.mapped(change))


def _convolution(op: ops.Convolution, value: Value, copy: bool, as_matrix: Callable[[Value], Value]) -> Value:
    x, filters = value.inputs
    if copy:
        x = to_first(ops.Layout(tuple(range(x.rank)))(to_last(ops.spatial_pad(op.padding)(x))))
        op = op.replace(padding=(0,) * len(op.padding))
    if 1 < op.group == value.lens[1] == x.lens[1]:
        return _depthwise(op, x, filters, value)
    return to_last(op(x, as_matrix(filters)))


def _depthwise(op: ops.Convolution, x: Value, filters: Value, value: Value) -> Value:
    """Spells a depthwise convolution as a weighted pooling: with one filter a channel there is no matrix."""
    windows = to_last(op.windows(filters.lens)(ops.spatial_pad(op.padding)(x)))
    weights = _stored(to_last(filters.reshape((1, op.group, *filters.lens[2:]))))
    products = windows.convert(value.type.accumulator) * weights.convert(value.type.accumulator)
    sums = ops.ReduceSum(tuple(range(x.rank - 1, windows.rank - 1)))(products)
    return sums.reshape(to_last(value).lens).convert(value.type)


def _as_matrix(filters: Value) -> Value:
    """Stores constant filters as the matrix `[K, window... * C]`, whose rows run as the patches do, and views that."""
    last = to_last(filters)
    return to_first(_stored(last.reshape((last.lens[0], -1))).reshape(last.lens))


def _stored(view: Value) -> Value:
    """A view of a literal as a literal of its own. Anything else stays as it is."""
    if not isinstance(view.op, ops.View):
        return view
    source = _stored(view.inputs[0]).op
    return literal(view.op.evaluate(source.data), view.type) if isinstance(source, ops.Literal) else view


def _sunk(value: Value) -> Value | None:
    """`to_last(value)`, computed from `to_last` of its inputs, if the operator keeps the batch and channel axes."""
    if value.rank < 2:
        return None
    order = channels_last(value.rank)
    match value.op, value.inputs:
        case ops.Elementwise() as op, inputs:
            return op(*map(to_last, inputs))
        case ops.Reduce(axes) | ops.Slice(axes) | ops.Step(axes) | ops.Reverse(axes) as op, [x]:
            return op.replace(axes=tuple(map(order.index, axes)))(to_last(x))
        case ops.Concat(axis), parts:
            return ops.Concat(order.index(axis))(*map(to_last, parts))
        case ops.Gather(axis), [x, indices] if indices.rank == 1:
            return ops.Gather(order.index(axis))(to_last(x), indices)
        case ops.Pad(pads=pads) as pad, [x]:
            return pad.replace(pads=tuple(pads[side + axis] for side in (0, x.rank) for axis in order))(to_last(x))
        case ops.Multibroadcast(), [x] if x.rank == value.rank:
            return to_last(x).broadcast_to(to_last(value).lens)
        case ops.Reshape(), [x] if x.lens[:2] == value.lens[:2]:
            return to_last(x).reshape(to_last(value).lens)
        case ops.Windows(lengths), [x] if len(lengths) == x.rank - 2:
            return to_last(value)
    return None
