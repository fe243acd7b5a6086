"""The Reduce operators, ArgMax and ArgMin."""

from collections.abc import Callable

from nibble.builders import reductions
from nibble.builders.arguments import Ints
from nibble.builders.basic import squeeze
from nibble.builders.reductions import Reduction
from nibble.frontends.onnx.parser import parses
from nibble.graph import Value, ops


def reducing(reduction: Reduction) -> Callable[..., Value]:
    def parse(x: Value, axes: Ints = (), *, keepdims: bool = True, noop_with_empty_axes: bool = False) -> Value:
        axes = x.shape.axes(axes if axes or noop_with_empty_axes else range(x.rank))
        result = reduction(x, axes).convert(x.type)
        return result if keepdims else squeeze(result, *axes)

    return parse


def arg_extreme(op: type[ops.ArgExtreme]) -> Callable[..., Value]:
    def parse(x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Value:
        result = op(axis, select_last_index)(x)
        return result if keepdims else squeeze(result, axis)

    return parse


parses("ArgMax")(arg_extreme(ops.Argmax))
parses("ArgMin")(arg_extreme(ops.Argmin))
parses("ReduceSum")(reducing(reductions.reduce_sum))
parses("ReduceMean")(reducing(reductions.reduce_mean))
parses("ReduceProd")(reducing(reductions.reduce_prod))
parses("ReduceMax")(reducing(reductions.reduce_max))
parses("ReduceMin")(reducing(reductions.reduce_min))
parses("ReduceSumSquare")(reducing(reductions.sum_of_squares))
parses("ReduceL1")(reducing(reductions.l1_norm))
parses("ReduceL2")(reducing(reductions.l2_norm))
parses("ReduceLogSum")(reducing(reductions.log_sum))
parses("ReduceLogSumExp")(reducing(reductions.log_sum_exp))
