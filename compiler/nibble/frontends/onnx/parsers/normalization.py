"""The standard's normalisation operators."""

from typing import Literal

from onnx import TensorProto

from nibble.builders import normalization
from nibble.builders.arguments import require
from nibble.builders.basic import at_least_f32, equal, where
from nibble.builders.normalization import for_statistics, moments, normalize_by, per_channel, standardized
from nibble.builders.reductions import l1_norm, l2_norm
from nibble.frontends.onnx.parser import Node, parses
from nibble.frontends.onnx.types import element_type
from nibble.graph import ElementType, Value

parses("LRN")(normalization.local_response_normalization)
parses("MeanVarianceNormalization")(normalization.mean_variance_normalization)


def _stashed(x: Value, stash_type: int) -> Value:
    """`x` in f64 if `stash_type` asks for it. The statistics are in f32 or wider anyway."""
    return x.convert(ElementType.F64) if x.type.is_float and stash_type == TensorProto.DOUBLE else x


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
    wide = _stashed(x, stash_type)
    y, mean, inverse = normalization.layer_norm_with_statistics(wide, scale, bias, axis=axis, epsilon=epsilon)
    stash = element_type(stash_type or TensorProto.FLOAT)
    return y.convert(x.type), mean.convert(stash), inverse.convert(stash)


@parses("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = TensorProto.FLOAT
) -> Value:
    wide = at_least_f32(_stashed(x, stash_type))
    return normalization.rms_norm(wide, scale, axis=axis, epsilon=epsilon).convert(scale.type)


@parses("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    require(x.rank >= 2, f"the input must be [N, C, spatial...], not of lengths {list(x.lens)}")
    y = standardized(for_statistics(x), tuple(range(2, x.rank)), epsilon)
    return (y * per_channel(scale, y) + per_channel(bias, y)).convert(x.type)


@parses("GroupNormalization")
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = TensorProto.FLOAT
) -> Value:
    """Group normalisation. Opset 18 has a scale and bias per group, and 21 per channel; their length tells which."""
    wide = _stashed(x, stash_type)
    return normalization.group_norm(wide, scale, bias, groups=num_groups, epsilon=epsilon).convert(x.type)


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
    """Batch normalisation. Without `spatial`, gone in opset 9, the parameters are per element of a sample."""
    wide = for_statistics(x)
    gain, shift, centre, spread = (
        per_channel(parameter, wide) if spatial else parameter.convert(wide.type)
        for parameter in (scale, bias, mean, variance)
    )
    running: list[Value] = []
    if training_mode or (node.opset < 14 and node.wants(1)):
        centre, _, spread = moments(wide, (0, *range(2, x.rank)) if spatial else (0,))
        running = [_moving_average(mean, centre, momentum), _moving_average(variance, spread, momentum)]
    return normalize_by(wide, gain, shift, centre, spread, epsilon).convert(x.type), *running


def _moving_average(old: Value, new: Value, momentum: float) -> Value:
    return (old.convert(new.type) * momentum + new.reshape(old.lens) * (1 - momentum)).convert(old.type)


@parses("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    wide = for_statistics(x)
    norm = (l1_norm if p == 1 else l2_norm)(wide, (axis,))
    return where(equal(norm, 0), 0, wide / norm).convert(x.type)
