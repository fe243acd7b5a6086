"""Spells scans and sorts in the operators that kernels are built from."""

import numpy as np

from nibble.graph import ElementType, Value, ops
from nibble.graph.value import broadcast, literal


def expand_scan(value: Value) -> Value | None:
    """Leaves only inclusive forward scans, each in an accumulator's type."""
    match value:
        case Value(ops.PrefixScanSum() as scan, [x]) if x.type is not x.type.accumulator:
            return scan(x.convert(x.type.accumulator)).convert(x.type)
        case Value(ops.PrefixScanSum(axis, reverse=True) as scan, [x]):
            return ops.Reverse((axis,))(scan.replace(reverse=False)(ops.Reverse((axis,))(x)))
        case Value(ops.PrefixScanSum(axis, exclusive=True), [x]):
            shifted = ops.Pad(pads=tuple(int(i == axis) for i in range(2 * x.rank)))(x).slice(axis, 0, x.lens[axis])
            return ops.PrefixScanSum(axis)(shifted)
    return None


def expand_argsort(value: Value) -> Value | None:
    """Sorts by a bitonic network.

    Every round is the same kernel, in which an element stays or yields to its partner.
    """
    if not isinstance(value.op, ops.Argsort):
        return None
    [x] = value.inputs
    length, descending = x.lens[-1], value.op.descending
    keys = x.reshape((-1,))
    starts = literal(np.arange(0, x.shape.elements, length).reshape(-1, 1))
    places = np.arange(length)

    def truth(x: Value) -> Value:
        return x.convert(ElementType.BOOL)

    def comes_first(i: Value, j: Value) -> Value:
        a, b = (ops.Gather(0)(keys, index + starts) for index in ((j, i) if descending else (i, j)))
        less, equal = truth(ops.Less()(a, b)), truth(ops.Equal()(a, b))
        if x.type.is_float:
            less = ops.LogicalOr()(less, ops.Greater()(ops.IsNan()(b), ops.IsNan()(a)))
            equal = ops.LogicalOr()(equal, ops.LogicalAnd()(ops.IsNan()(a), ops.IsNan()(b)))
        return ops.Where()(equal, truth(ops.Less()(i, j)), less)

    order = literal(places).broadcast_to((starts.lens[0], length))
    for level in range((length - 1).bit_length()):
        for mask in [(2 << level) - 1, *(1 << step for step in reversed(range(level)))]:
            partners = np.where(places ^ mask < length, places ^ mask, places)
            other = ops.Gather(1)(order, literal(partners, ElementType.I32))
            keeps = ops.Equal()(*broadcast(comes_first(order, other), literal(places < partners)))
            order = ops.Where()(keeps, order, other)
    return order.reshape(value.lens)
