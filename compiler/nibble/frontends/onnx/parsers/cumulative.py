"""Running sums and products along an axis."""

from collections.abc import Callable
from math import inf
from operator import mul

from nibble.builders.arithmetic import log1p
from nibble.builders.basic import at_least_f32, equal, maximum, where
from nibble.frontends.onnx.parser import parses
from nibble.graph import Value, ops


@parses("CumSum")
def cumulative_sum(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return ops.PrefixScanSum(axis, bool(exclusive), bool(reverse))(at_least_f32(x)).convert(x.type)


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
    for step in range(max(x.lens[axis] - 1, 0).bit_length()):
        x = combine(x, _shifted(x, axis, 1 << step, backwards, neutral))
    return x


def _shifted(x: Value, axis: int, distance: int, backwards: bool, fill: float) -> Value:
    pads = [0] * 2 * x.rank
    pads[axis + x.rank * backwards] = distance
    start = distance * backwards
    return ops.Pad(pads=tuple(pads), value=fill)(x).slice(axis, start, start + x.lens[axis])
