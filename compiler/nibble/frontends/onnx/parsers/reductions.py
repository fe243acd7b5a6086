"""Reductions along axes. Narrow floats are widened first, so that a square or a sum cannot overflow on the way."""

from collections.abc import Callable

from nibble.builders.basic import at_least_f32, squeeze, where
from nibble.frontends.onnx.parser import Ints, parses
from nibble.graph import ElementType, Value, ops

Reduction = Callable[[Value, Ints], Value]
"""Keeps the reduced axes, with length 1."""


def reduces(op_type: str) -> Callable[[Reduction], Reduction]:
    def register(reduction: Reduction) -> Reduction:
        @parses(op_type)
        def parse(x: Value, axes: Ints = (), *, keepdims: bool = True, noop_with_empty_axes: bool = False) -> Value:
            axes = x.shape.axes(axes if axes or noop_with_empty_axes else range(x.rank))
            result = reduction(x, axes).convert(x.type)
            return result if keepdims else squeeze(result, *axes)

        return reduction

    return register


def _apply(op: type[ops.Reduce], x: Value, axes: Ints) -> Value:
    return op(axes)(x) if axes else x


def _floating(x: Value) -> Value:
    return at_least_f32(x) if x.type.is_float else x.convert(ElementType.F64)


@reduces("ReduceSum")
def reduce_sum(x: Value, axes: Ints) -> Value:
    return _apply(ops.ReduceSum, x, axes)


@reduces("ReduceMean")
def reduce_mean(x: Value, axes: Ints) -> Value:
    return _apply(ops.ReduceMean, x, axes)


@reduces("ReduceProd")
def reduce_prod(x: Value, axes: Ints) -> Value:
    return _apply(ops.ReduceProd, x, axes)


@reduces("ReduceMax")
def reduce_max(x: Value, axes: Ints) -> Value:
    return _apply(ops.ReduceMax, x, axes)


@reduces("ReduceMin")
def reduce_min(x: Value, axes: Ints) -> Value:
    return _apply(ops.ReduceMin, x, axes)


@reduces("ReduceSumSquare")
def sum_of_squares(x: Value, axes: Ints) -> Value:
    wide = at_least_f32(x)
    return reduce_sum(wide * wide, axes)


@reduces("ReduceL1")
def l1_norm(x: Value, axes: Ints) -> Value:
    return reduce_sum(ops.Abs()(at_least_f32(x)), axes)


@reduces("ReduceL2")
def l2_norm(x: Value, axes: Ints) -> Value:
    return ops.Sqrt()(sum_of_squares(_floating(x), axes))


@reduces("ReduceLogSum")
def log_sum(x: Value, axes: Ints) -> Value:
    return ops.Log()(reduce_sum(_floating(x), axes))


@reduces("ReduceLogSumExp")
def log_sum_exp(x: Value, axes: Ints) -> Value:
    """Shifted by the largest element so that nothing overflows, unless that is itself infinite."""
    wide = _floating(x)
    largest = reduce_max(wide, axes)
    shift = where(ops.IsInf()(largest), 0, largest)
    return log_sum(ops.Exp()(wide - shift), axes) + shift


def arg_extreme(op: type[ops.ArgExtreme]) -> Callable[..., Value]:
    def parse(x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Value:
        result = op(axis, select_last_index)(x)
        return result if keepdims else squeeze(result, axis)

    return parse


parses("ArgMax")(arg_extreme(ops.Argmax))
parses("ArgMin")(arg_extreme(ops.Argmin))
