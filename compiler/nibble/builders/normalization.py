"""Normalisation layers. Statistics are taken in f32 or wider, and the result has the type of the input."""

from math import prod

from nibble.builders.arguments import Ints, require, require_equal
from nibble.builders.basic import along, at_least_f32, move_axis, squeeze
from nibble.builders.reductions import reduce_mean
from nibble.graph import Value, ops


def for_statistics(x: Value) -> Value:
    """`x`, which must hold floats, in f32 or wider."""
    require(x.type.is_float, f"takes floats, not {x.type}")
    return at_least_f32(x)


def moments(x: Value, axes: Ints) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance."""
    mean = reduce_mean(x, axes)
    deviations = x - mean
    return mean, deviations, reduce_mean(deviations * deviations, axes)


def standardized(x: Value, axes: Ints, epsilon: float) -> Value:
    _, deviations, variance = moments(x, axes)
    return deviations * ops.Rsqrt()(variance + epsilon)


def _trailing_axes(x: Value, axis: int) -> Ints:
    return tuple(range(x.shape.axis(axis), x.rank))


def per_channel(parameter: Value, x: Value) -> Value:
    """One value for each channel of `x`, in its type, ready to broadcast."""
    channels = x.lens[1] if x.rank > 1 else 1
    require_equal(
        parameter.lens, [channels], f"{list(parameter.lens)} must be one value for each of {channels} channels"
    )
    return along(parameter.convert(x.type), 1, x.rank) if x.rank > 1 else parameter.convert(x.type)


def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    """`x / sqrt(mean(x²) + epsilon) * scale`, over the axes from `axis` on."""
    return rms_norm_with_statistics(x, scale, axis=axis, epsilon=epsilon)[0]


def rms_norm_with_statistics(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> tuple[Value, Value]:
    """The result of `rms_norm`, and the inverse of the root mean square."""
    wide = for_statistics(x)
    inverse = ops.Rsqrt()(reduce_mean(wide * wide, _trailing_axes(x, axis)) + epsilon)
    return (wide * inverse * scale.convert(wide.type).broadcast_to(x.lens)).convert(x.type), inverse


def layer_norm(x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over the axes from `axis` on."""
    return layer_norm_with_statistics(x, scale, bias, axis=axis, epsilon=epsilon)[0]


def layer_norm_with_statistics(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Value, Value, Value]:
    """The result of `layer_norm`, the mean, and the inverse of the standard deviation."""
    wide = for_statistics(x)
    mean, deviations, variance = moments(wide, _trailing_axes(x, axis))
    inverse = ops.Rsqrt()(variance + epsilon)
    y = deviations * inverse * scale.convert(wide.type).broadcast_to(x.lens)
    if bias:
        y += bias.convert(wide.type).broadcast_to(x.lens)
    return y.convert(x.type), mean, inverse


def group_norm(x: Value, scale: Value, bias: Value, *, groups: int, epsilon: float = 1e-5) -> Value:
    """Group normalisation of `[N, C, spatial...]`, with a scale and a bias for each channel or for each group."""
    fits = x.rank >= 2 and groups > 0 and x.lens[1] % groups == 0
    require(fits, f"{groups} groups do not divide the channels of {list(x.lens)}")
    y = standardized(for_statistics(x).reshape((x.lens[0], groups, prod(x.lens[1:]) // groups)), (2,), epsilon)
    if scale.lens != (groups,):
        y = y.reshape(x.lens)
    return (y * per_channel(scale, y) + per_channel(bias, y)).reshape(x.lens).convert(x.type)


def batch_norm(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *, epsilon: float = 1e-5) -> Value:
    """Batch normalisation for inference, with stored statistics for each channel."""
    wide = for_statistics(x)
    scale, bias, mean, variance = (per_channel(parameter, wide) for parameter in (scale, bias, mean, variance))
    return normalize_by(wide, scale, bias, mean, variance, epsilon).convert(x.type)


def normalize_by(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    """The arithmetic of a batch norm, on operands of one type that broadcast together."""
    return (x - mean) * (scale * ops.Rsqrt()(variance + epsilon)) + bias


def mean_variance_normalization(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    _, deviations, variance = moments(for_statistics(x), x.shape.axes(axes or range(x.rank)))
    return (deviations / (ops.Sqrt()(variance) + epsilon)).convert(x.type)


def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    wide = for_statistics(x)
    others = (0,) * (x.rank - 1)
    squares = ops.Pad(pads=(*others, (size - 1) // 2, *others, size // 2))(move_axis(wide * wide, 1, -1))
    sums = ops.ReduceSum((-1,))(ops.Windows((size,), (1,), (1,))(squares))
    base = move_axis(squeeze(sums, -1), -1, 1) * (alpha / size) + bias
    return (wide / ops.Pow()(base, base.filled(beta))).convert(x.type)
