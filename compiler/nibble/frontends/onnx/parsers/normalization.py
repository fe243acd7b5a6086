"""Normalisations. Statistics are taken in f32 or wider, whatever the data's type."""

from math import prod
from typing import Literal

from onnx import TensorProto

from nibble.builders.basic import along, at_least_f32, equal, move_axis, squeeze, where
from nibble.frontends.onnx.parser import Ints, Node, parses, require
from nibble.frontends.onnx.parsers.reductions import l1_norm, l2_norm, reduce_mean
from nibble.frontends.onnx.types import element_type
from nibble.graph import ElementType, Value, ops


def moments(x: Value, axes: Ints) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance."""
    mean = reduce_mean(x, axes)
    deviations = x - mean
    return mean, deviations, reduce_mean(deviations * deviations, axes)


def standardized(x: Value, axes: Ints, epsilon: float) -> Value:
    _, deviations, variance = moments(x, axes)
    return deviations * ops.Rsqrt()(variance + epsilon)


def _for_statistics(x: Value, stash_type: int = TensorProto.FLOAT) -> Value:
    require(x.type.is_float, f"takes floats, not {x.type}")
    return x.convert(ElementType.F64) if stash_type == TensorProto.DOUBLE else at_least_f32(x)


def _trailing_axes(x: Value, axis: int) -> Ints:
    return tuple(range(x.shape.axis(axis), x.rank))


def _per_channel(parameter: Value, x: Value) -> Value:
    """One value for each channel of `x`, in its type, ready to broadcast."""
    channels = x.lens[1] if x.rank > 1 else 1
    require(parameter.lens == (channels,), f"{list(parameter.lens)} must be one value for each of {channels} channels")
    return along(parameter.convert(x.type), 1, x.rank) if x.rank > 1 else parameter.convert(x.type)


@parses("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> tuple[Value, Value, Value]:
    wide = _for_statistics(x, stash_type)
    mean, deviations, variance = moments(wide, _trailing_axes(x, axis))
    inverse = ops.Rsqrt()(variance + epsilon)
    y = deviations * inverse * scale.convert(wide.type).broadcast_to(x.lens)
    if bias:
        y += bias.convert(wide.type).broadcast_to(x.lens)
    stash = element_type(stash_type or TensorProto.FLOAT)
    return y.convert(x.type), mean.convert(stash), inverse.convert(stash)


@parses("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = TensorProto.FLOAT
) -> Value:
    wide = _for_statistics(x, stash_type)
    inverse = ops.Rsqrt()(reduce_mean(wide * wide, _trailing_axes(x, axis)) + epsilon)
    return (wide * inverse * scale.convert(wide.type).broadcast_to(x.lens)).convert(scale.type)


@parses("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    require(x.rank >= 2, f"the input must be [N, C, spatial...], not of lengths {list(x.lens)}")
    y = standardized(_for_statistics(x), tuple(range(2, x.rank)), epsilon)
    return (y * _per_channel(scale, y) + _per_channel(bias, y)).convert(x.type)


@parses("GroupNormalization")
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = TensorProto.FLOAT
) -> Value:
    """Opset 18 has a scale and a bias for each group, and opset 21 for each channel. Their length tells which."""
    fits = x.rank >= 2 and num_groups > 0 and x.lens[1] % num_groups == 0
    require(fits, f"{num_groups} groups do not divide the channels of {list(x.lens)}")
    groups = _for_statistics(x, stash_type).reshape((x.lens[0], num_groups, prod(x.lens[1:]) // num_groups))
    y = standardized(groups, (2,), epsilon)
    if scale.lens != (num_groups,):
        y = y.reshape(x.lens)
    return (y * _per_channel(scale, y) + _per_channel(bias, y)).reshape(x.lens).convert(x.type)


@parses("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    node: Node,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
) -> tuple[Value, ...]:
    """Without `spatial`, which went in opset 9, the parameters have a value for each element of a sample."""
    wide = _for_statistics(x)
    gain, shift, centre, spread = (
        _per_channel(parameter, wide) if spatial else parameter.convert(wide.type)
        for parameter in (scale, bias, mean, variance)
    )
    running: list[Value] = []
    if training_mode or (node.opset < 14 and node.wants(1)):
        centre, _, spread = moments(wide, (0, *range(2, x.rank)) if spatial else (0,))
        running = [_moving_average(mean, centre, momentum), _moving_average(variance, spread, momentum)]
    y = (wide - centre) * (gain * ops.Rsqrt()(spread + epsilon)) + shift
    return y.convert(x.type), *running


def _moving_average(old: Value, new: Value, momentum: float) -> Value:
    return (old.convert(new.type) * momentum + new.reshape(old.lens) * (1 - momentum)).convert(old.type)


@parses("MeanVarianceNormalization")
def mean_variance_normalization(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    _, deviations, variance = moments(_for_statistics(x), x.shape.axes(axes or range(x.rank)))
    return (deviations / (ops.Sqrt()(variance) + epsilon)).convert(x.type)


@parses("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    wide = _for_statistics(x)
    norm = (l1_norm if p == 1 else l2_norm)(wide, (axis,))
    return where(equal(norm, 0), 0, wide / norm).convert(x.type)


@parses("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    wide = _for_statistics(x)
    others = (0,) * (x.rank - 1)
    squares = ops.Pad(pads=(*others, (size - 1) // 2, *others, size // 2))(move_axis(wide * wide, 1, -1))
    sums = ops.ReduceSum((-1,))(ops.Windows((size,), (1,), (1,))(squares))
    base = move_axis(squeeze(sums, -1), -1, 1) * (alpha / size) + bias
    return (wide / ops.Pow()(base, base.filled(beta))).convert(x.type)
