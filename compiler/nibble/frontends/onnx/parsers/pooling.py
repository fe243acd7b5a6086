"""Pooling over windows and over whole images."""

from dataclasses import dataclass
from math import prod

from nibble.builders.arguments import Ints, require
from nibble.builders.basic import at_least_f32, both, either, equal, less, positions, unsqueeze
from nibble.builders.convolution import Window
from nibble.builders.indexing import gather_elements, offsets
from nibble.builders.reductions import reduce_max, reduce_mean, reduce_sum
from nibble.frontends.onnx.parser import Node, parses
from nibble.graph import ElementType, Value, ops
from nibble.graph.shape import row_major


@dataclass(frozen=True, kw_only=True)
class PoolWindow(Window):
    kernel_shape: Ints
    ceil_mode: bool = False

    def pooling(self, mode: ops.PoolingMode) -> ops.Pooling:
        lengths, ones = self.kernel_shape, (1,) * len(self.kernel_shape)
        counts, padding_mode = self.padding(len(lengths))
        ceil_mode = bool(self.ceil_mode) and self.auto_pad != "VALID"
        return ops.Pooling(mode, counts, padding_mode, self.strides or ones, lengths, self.dilations or ones, ceil_mode)


@parses("AveragePool")
def average_pool(x: Value, *, window: PoolWindow, count_include_pad: bool = False) -> Value:
    return window.pooling(ops.PoolingMode.average).replace(count_include_pad=bool(count_include_pad))(x)


@parses("LpPool")
def lp_pool(x: Value, *, window: PoolWindow, p: int = 2) -> Value:
    return window.pooling(ops.PoolingMode.lpnorm).replace(lp_order=p)(at_least_f32(x)).convert(x.type)


@parses("MaxPool")
def max_pool(x: Value, *, node: Node, window: PoolWindow, storage_order: bool = False) -> tuple[Value, ...]:
    op = window.pooling(ops.PoolingMode.max).normalized(x.shape)
    largest = op(x)
    return (largest, _argmax_indices(largest, x, op, storage_order)) if node.wants(1) else (largest,)


def _argmax_indices(largest: Value, x: Value, op: ops.Pooling, column_major: bool) -> Value:
    """For each window, the index in the flattened `x` of its first largest element."""

    def windows(data: Value, outside: float) -> Value:
        padded = ops.spatial_pad(op.overhang(x.lens), outside)(ops.spatial_pad(op.padding, outside)(data))
        return op.windows(padded).reshape((*largest.lens, prod(op.lengths)))

    spatial = x.lens[2:]
    strides = row_major(x.lens)[:2] + (row_major(spatial[::-1])[::-1] if column_major else row_major(spatial))
    indices = windows(offsets([positions(x.lens, axis) for axis in range(x.rank)], strides).broadcast_to(x.lens), -1)
    data = windows(x, 0)
    is_largest = equal(data, unsqueeze(largest, -1))
    if x.type.is_float:
        is_largest = either(is_largest, ops.IsNan()(data))
    first = ops.Argmax(-1)(both(is_largest, less(-1, indices)).convert(ElementType.U8))
    return gather_elements(indices, first, axis=-1).reshape(largest.lens)


def _spatial_axes(x: Value) -> Ints:
    require(x.rank >= 2, f"the input must be [N, C, spatial...], not of lengths {list(x.lens)}")
    return tuple(range(2, x.rank))


@parses("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return reduce_mean(x, _spatial_axes(x))


@parses("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduce_max(x, _spatial_axes(x))


@parses("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    require(p > 0, f"p must be positive, not {p}")
    magnitudes = ops.Abs()(at_least_f32(x))
    total = reduce_sum(ops.Pow()(magnitudes, magnitudes.filled(p)), _spatial_axes(x))
    return ops.Pow()(total, total.filled(1 / p)).convert(x.type)
