"""Reductions along axes. Narrow floats are widened first, so that a square or a sum cannot overflow on the way."""

from collections.abc import Callable
from functools import partial

from nibble.builders.arguments import Ints
from nibble.builders.basic import as_wide_float, at_least_f32, where
from nibble.graph import Value, ops

Reduction = Callable[[Value, Ints], Value]
"""A reduction of a tensor along some axes, which it keeps with length 1."""


def _apply(op: type[ops.Reduce], x: Value, axes: Ints) -> Value:
    return op(axes)(x) if axes else x


reduce_sum: Reduction = partial(_apply, ops.ReduceSum)
reduce_mean: Reduction = partial(_apply, ops.ReduceMean)
reduce_prod: Reduction = partial(_apply, ops.ReduceProd)
reduce_max: Reduction = partial(_apply, ops.ReduceMax)
reduce_min: Reduction = partial(_apply, ops.ReduceMin)


def sum_of_squares(x: Value, axes: Ints) -> Value:
    wide = at_least_f32(x)
    return reduce_sum(wide * wide, axes)


def l1_norm(x: Value, axes: Ints) -> Value:
    return reduce_sum(ops.Abs()(at_least_f32(x)), axes)


def l2_norm(x: Value, axes: Ints) -> Value:
    return ops.Sqrt()(sum_of_squares(as_wide_float(x), axes))


def log_sum(x: Value, axes: Ints) -> Value:
    return ops.Log()(reduce_sum(as_wide_float(x), axes))


def log_sum_exp(x: Value, axes: Ints) -> Value:
    """`log(sum(exp(x)))`, shifted by the largest element so that nothing overflows, unless that is infinite."""
    wide = as_wide_float(x)
    largest = reduce_max(wide, axes)
    shift = where(ops.IsInf()(largest), 0, largest)
    return log_sum(ops.Exp()(wide - shift), axes) + shift
