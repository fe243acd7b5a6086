"""The classification losses."""

from dataclasses import dataclass
from typing import Literal

from nibble.builders.arguments import AttributeGroup, require, require_lens
from nibble.builders.arithmetic import log1p
from nibble.builders.basic import at_least_f32, equal, full, squeeze, take, unsqueeze, where
from nibble.builders.indexing import gather_elements
from nibble.builders.reductions import reduce_sum
from nibble.frontends.onnx.parser import parses
from nibble.graph import ElementType, Value, ops


@dataclass(frozen=True, kw_only=True)
class LossAttributes(AttributeGroup):
    ignore_index: int | None = None
    reduction: Literal["none", "sum", "mean"] = "mean"


@parses("NegativeLogLikelihoodLoss")
def negative_log_likelihood(x: Value, labels: Value, weights: Value | None = None, *, given: LossAttributes) -> Value:
    """The negative log-likelihood loss. Its mean is weighted, and leaves the ignored labels out."""
    require(x.rank >= 2 and x.type.is_float, f"takes floats of [N, C, ...], not {x.type} of {list(x.lens)}")
    require(labels.type.is_integer, f"labels must be integers, not {labels.type}")
    require_lens("the labels", labels, (x.lens[0], *x.lens[2:]))
    require_lens("the weights", weights, x.lens[1:2])
    labels, wide, ignore_index = labels.convert(ElementType.I64), at_least_f32(x), given.ignore_index
    ignored = full(labels.lens, False, ElementType.BOOL) if ignore_index is None else equal(labels, ignore_index)
    classes = where(ignored, 0, labels)
    shares = take(at_least_f32(weights), classes) if weights else full(labels.lens, 1, wide.type)
    losses = where(ignored, 0, -squeeze(gather_elements(wide, unsqueeze(classes, 1), axis=1), 1) * shares)
    if given.reduction == "none":
        return losses.convert(x.type)
    loss = _total(losses) / _total(where(ignored, 0, shares)) if given.reduction == "mean" else _total(losses)
    return loss.convert(x.type)


def _total(x: Value) -> Value:
    return reduce_sum(x, tuple(range(x.rank))).reshape(())


@parses("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Value, labels: Value, weights: Value | None = None, *, given: LossAttributes
) -> tuple[Value, Value]:
    logarithms = _log_probabilities(at_least_f32(scores))
    loss = negative_log_likelihood(logarithms, labels, weights, given=given)
    return loss.convert(scores.type), logarithms.convert(scores.type)


def _log_probabilities(scores: Value) -> Value:
    """Log-softmax along axis 1. The largest weight, 1, is kept out of the sum, in which a tiny loss would vanish."""
    shifted = scores - ops.ReduceMax((1,))(scores)
    is_largest = equal(shifted, 0)
    ties = ops.ReduceSum((1,))(is_largest.convert(scores.type)) - 1
    return shifted - log1p(ops.ReduceSum((1,))(where(is_largest, 0, ops.Exp()(shifted))) + ties)
