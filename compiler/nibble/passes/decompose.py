"""Spells composite operators in the few that kernels are built from, so that fusion can cut between the steps."""

from math import prod

import numpy as np

from nibble.graph import ElementType, Module, Value, ops
from nibble.graph.value import broadcast, literal
from nibble.passes.rewriting import rewrite
from nibble.passes.serial import expand_exclusive_scan
from nibble.passes.simplify import drop_empty
from nibble_runtime.sizes import is_fixed, maximum, proved

WIDEST_CONCAT = 8
"""The most inputs of one concatenation. A kernel reads them all for each element, so wider ones become trees."""


def in_accumulator_type(x: Value) -> Value:
    return x.convert(x.type.accumulator)


def inline_kernel(value: Value) -> Value | None:
    return value.op.module.inline(*value.inputs)[value.op.result] if isinstance(value.op, ops.KernelCall) else None


def expand_softmax(value: Value) -> Value | None:
    match value:
        case Value(ops.Softmax(axis) | ops.LogSoftmax(axis), [x]):
            shifted = in_accumulator_type(x) - ops.ReduceMax((axis,))(in_accumulator_type(x))
            weights = ops.Exp()(shifted)
            total = ops.ReduceSum((axis,))(weights)
            result = weights * ops.Recip()(total) if isinstance(value.op, ops.Softmax) else shifted - ops.Log()(total)
            return result.convert(x.type)
    return None


def expand_reduction(value: Value) -> Value | None:
    """Leaves only sums, products, maxima and minima, each in an accumulator's type."""
    match value:
        case Value(ops.ReduceMean(axes), [x]):
            wide = in_accumulator_type(x) if x.type.is_float else x.convert(ElementType.F64)
            return (ops.ReduceSum(axes)(wide) / prod(x.lens[axis] for axis in axes)).convert(x.type)
        case Value(ops.ReduceAll(axes) | ops.ReduceAny(axes), [x]):
            extreme = ops.ReduceMin if isinstance(value.op, ops.ReduceAll) else ops.ReduceMax
            return extreme(axes)(x.convert(ElementType.BOOL)).convert(x.type)
        case Value(ops.Reduce(), [x]) if x.lens == value.lens:
            return x
        case Value(ops.Reduce() as op, [x]) if x.type is not x.type.accumulator:
            return op(in_accumulator_type(x)).convert(x.type)
        case Value(ops.ArgExtreme(axis, last), [x]):
            extreme = ops.ReduceMax if isinstance(value.op, ops.Argmax) else ops.ReduceMin
            found = ops.Equal()(*broadcast(in_accumulator_type(x), extreme((axis,))(in_accumulator_type(x)))).convert(
                ElementType.BOOL
            )
            found = ops.LogicalOr()(found, ops.IsNan()(x)) if x.type.is_float else found
            narrowest = ElementType.I32 if proved(x.lens[axis] < 1 << 31) else ElementType.I64
            places = ops.Broadcast(axis, x.lens)(ops.Iota(0, x.lens[axis])().convert(narrowest))
            candidates = ops.Where()(*broadcast(found, places, 0 if last else x.lens[axis]))
            return (ops.ReduceMax if last else ops.ReduceMin)((axis,))(candidates).convert(value.type)
    return None


def expand_pooling(value: Value) -> Value | None:
    if not isinstance(op := value.op, ops.Pooling):
        return None
    [x] = value.inputs

    def pooled(reduce: type[ops.Reduce], data: Value, padding: float, overhang: float) -> Value:
        padded = ops.spatial_pad(op.overhang(x.lens), overhang)(ops.spatial_pad(op.padding, padding)(data))
        return reduce(op.window_axes)(op.windows(padded)).reshape(data.lens[:2] + value.lens[2:])

    if op.mode is ops.PoolingMode.max:
        return pooled(ops.ReduceMax, x, *[ops.extremes(x.type)[0]] * 2)
    if op.mode is ops.PoolingMode.lpnorm:
        total = pooled(ops.ReduceSum, ops.Pow()(*broadcast(ops.Abs()(in_accumulator_type(x)), op.lp_order)), 0, 0)
        return ops.Pow()(*broadcast(total, 1 / op.lp_order)).convert(x.type)
    ones = literal(1, x.type.accumulator).broadcast_to((1, 1, *x.lens[2:]))
    are_whole = (op.count_include_pad or not any(op.padding)) and not any(op.overhang(x.lens))
    counts = prod(op.lengths) if are_whole else pooled(ops.ReduceSum, ones, op.count_include_pad, 0)
    return (pooled(ops.ReduceSum, in_accumulator_type(x), 0, 0) / counts).convert(x.type)


def expand_movement(value: Value) -> Value | None:
    match value:
        case Value(ops.Pad(mode) as pad, [x]) if mode is not ops.PadMode.constant:
            for axis, widths in enumerate(pad.widths()):
                x = ops.Gather(axis)(x, _pad_sources(mode, widths, x.lens[axis])) if any(widths) else x
            return x
        case Value(ops.Concat() as concat, parts) if len(parts) > WIDEST_CONCAT:
            return concat(*(concat(*parts[i : i + WIDEST_CONCAT]) for i in range(0, len(parts), WIDEST_CONCAT)))
    return None


def _pad_sources(mode: ops.PadMode, widths: tuple[int, int], length: int) -> Value:
    """The position that each element of a padded axis is copied from."""
    if is_fixed(length, *widths):
        return literal(ops.Pad(mode, widths).evaluate(np.arange(length, dtype=np.int32)))
    places = ops.Iota(-widths[0], sum(widths) + length)()
    if mode is ops.PadMode.edge:
        return ops.Clip()(*broadcast(places, 0, length - 1))
    phase = ops.Mod()(*broadcast(places, maximum(2 * length - 2, 1)))
    return ops.Min()(phase, 2 * length - 2 - phase)


def pad_empty_sum(value: Value) -> Value | None:
    """Gives a product whose K may be 0 a zero to add, since a kernel loads its first step unasked."""
    if not isinstance(value.op, ops.Dot | ops.QuantDot) or proved((k := value.inputs[0].lens[-1]) > 0):
        return None
    if k in value.lens or any(proved(k >= length) for length in value.lens):  # An empty result is not launched.
        return None
    fills = enumerate((0, 0, 1, 1)[: len(value.inputs)])
    return value.op(*(value.inputs[i].pad_end(-1 - i % 2, maximum(k, 1) - k, fill) for i, fill in fills))


RULES = (
    drop_empty,
    inline_kernel,
    expand_softmax,
    expand_reduction,
    expand_pooling,
    expand_movement,
    pad_empty_sum,
    expand_exclusive_scan,
)


def decompose(module: Module, keep_softmax: bool = False) -> Module:
    return rewrite(module, *(rule for rule in RULES if not (keep_softmax and rule is expand_softmax)))
