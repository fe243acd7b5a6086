"""The Reduce operators, ArgMax and ArgMin, and running sums and products."""

from collections.abc import Callable
from functools import partial
from math import inf
from operator import mul

from nibble.builders import reductions
from nibble.builders.arguments import Ints
from nibble.builders.arithmetic import log1p
from nibble.builders.basic import at_least_f32, equal, maximum, squeeze, where
from nibble.builders.reductions import Reduction
from nibble.frontends.onnx.parser import parses
from nibble.graph import Value, ops
from nibble_runtime.sizes import minimum, upper_bound


def reduce_axes(
    reduction: Reduction, x: Value, axes: Ints = (), *, keepdims: bool = True, noop_with_empty_axes: bool = False
) -> Value:
    axes = x.shape.axes(axes if axes or noop_with_empty_axes else range(x.rank))
    result = reduction(x, axes).convert(x.type)
    return result if keepdims else squeeze(result, *axes)


def arg_extreme(
    op: type[ops.ArgExtreme], x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Value:
    result = op(axis, select_last_index)(x)
    return result if keepdims else squeeze(result, axis)


parses("ArgMax")(partial(arg_extreme, ops.Argmax))
parses("ArgMin")(partial(arg_extreme, ops.Argmin))
parses("ReduceSum")(partial(reduce_axes, reductions.reduce_sum))
parses("ReduceMean")(partial(reduce_axes, reductions.reduce_mean))
parses("ReduceProd")(partial(reduce_axes, reductions.reduce_prod))
parses("ReduceMax")(partial(reduce_axes, reductions.reduce_max))
parses("ReduceMin")(partial(reduce_axes, reductions.reduce_min))
parses("ReduceSumSquare")(partial(reduce_axes, reductions.sum_of_squares))
parses("ReduceL1")(partial(reduce_axes, reductions.l1_norm))
parses("ReduceL2")(partial(reduce_axes, reductions.l2_norm))
parses("ReduceLogSum")(partial(reduce_axes, reductions.log_sum))
parses("ReduceLogSumExp")(partial(reduce_axes, reductions.log_sum_exp))


@parses("CumSum")
def cumulative_sum(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return ops.PrefixScanSum(axis, bool(exclusive), bool(reverse))(x)


@parses("CumProd")
def cumulative_product(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    axis = x.shape.axis(axis)
    return _running(mul, 1, _shifted(at_least_f32(x), axis, int(exclusive), reverse, 1), axis, reverse).convert(x.type)


@parses("LogCumSumExp")
def log_cumulative_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return _running(_log_add_exp, -inf, at_least_f32(x), x.shape.axis(axis), False).convert(x.type)


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = where(equal(a, b), 0, ops.Abs()(a - b))  # Equal infinities have no difference.
    return maximum(a, b) + log1p(ops.Exp()(-gap))


def _running(combine: Callable[[Value, Value], Value], neutral: float, x: Value, axis: int, backwards: bool) -> Value:
    """An inclusive scan in logarithmic steps, each of which doubles the run of elements that a result covers."""
    for step in range(max(upper_bound(x.lens[axis]) - 1, 0).bit_length()):
        x = combine(x, _shifted(x, axis, minimum(1 << step, x.lens[axis]), backwards, neutral))
    return x


def _shifted(x: Value, axis: int, distance: int, backwards: bool, fill: float) -> Value:
    pads = [0] * 2 * x.rank
    pads[axis + x.rank * backwards] = distance
    start = distance * backwards
    return ops.Pad(pads=tuple(pads), value=fill)(x).slice(axis, start, start + x.lens[axis])
