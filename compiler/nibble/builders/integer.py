"""Matrix products and convolutions of 8-bit integers with zero points, accumulated in i32.

Matrix instructions multiply int8 by int8. So uint8 is shifted down by 128 together with its zero point, and the zero
points are applied afterwards: `Σ (a - za)(b - zb) = Σ ab - za Σ b - zb Σ (a - za)`.
"""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from nibble.builders.arguments import require, require_lens
from nibble.builders.basic import unsqueeze
from nibble.builders.convolution import ConvWindow, check_filters
from nibble.builders.quantization import check_zero_point
from nibble.graph import ElementType, Value, ops
from nibble.graph.access import beneath_views
from nibble.graph.value import broadcast, common_lens, literal

BYTE_TYPES = (ElementType.I8, ElementType.U8)


@dataclass(frozen=True)
class Codes:
    """int8 `data` that stands for `data - zero_point`. The zero point is i32, broadcasts, and is None for 0."""

    data: Value
    zero_point: Value | None

    @staticmethod
    def of(data: Value, zero_point: Value | None = None) -> "Codes":
        shift = 128 if data.type is ElementType.U8 else 0
        signed = (data.convert(ElementType.I32) - shift).convert(ElementType.I8) if shift else data
        zero_point = zero_point or literal(0, data.type)
        if (number := _constant_number(zero_point)) is None:
            return Codes(signed, zero_point.convert(ElementType.I32) - shift)
        return Codes(signed, None if number == shift else literal(number - shift, ElementType.I32))

    def sums(self, *axes: int) -> Value:
        return ops.ReduceSum(axes)(self.data.convert(ElementType.I32))


def _constant_number(x: Value) -> float | None:
    """The number in every element of `x`, if it is a constant of one number."""
    source = beneath_views(x).op
    if not isinstance(source, ops.Literal) or not source.data.size:
        return None
    first = source.data.flat[0]
    return first.item() if (source.data == first).all() else None


def checked_codes(x: Value, zero_point: Value | None) -> Codes:
    require(x.type in BYTE_TYPES, f"takes int8 or uint8, not {x.type}")
    check_zero_point(x, zero_point)
    return Codes.of(x, zero_point)


def per_tensor(parameter: Value) -> Value:
    require(parameter.shape.elements == 1, f"a scale or zero point {list(parameter.lens)} must be a single number")
    return parameter.reshape(())


def integer_dot(a: Codes, b: Codes) -> Value:
    """The i32 product of two stacks of matrices, whose zero points do not vary along K."""
    total = _quant_dot(a.data, b.data)
    if a.zero_point:
        total -= a.zero_point * b.sums(-2)
    if b.zero_point:
        total -= b.zero_point * (a.sums(-1) - a.zero_point * a.data.lens[-1] if a.zero_point else a.sums(-1))
    return total


def _quant_dot(a: Value, b: Value) -> Value:
    """The int8 matrix product. A batch of matrices times one shared matrix is one taller product."""
    if b.rank == 2:
        return ops.QuantDot()(a.reshape((prod(a.lens[:-1]), a.lens[-1])), b).reshape((*a.lens[:-1], b.lens[1]))
    batch = common_lens(a.lens[:-2], b.lens[:-2])
    return ops.QuantDot()(a.broadcast_to(batch + a.lens[-2:]), b.broadcast_to(batch + b.lens[-2:]))


def conv_integer(
    x: Value,
    filters: Value,
    x_zero_point: Value | None = None,
    filter_zero_point: Value | None = None,
    *,
    window: ConvWindow,
) -> Value:
    check_filters(x, filters, window.kernel_shape)
    require_lens("the filters' zero point", filter_zero_point, (), (1,), filters.lens[:1])
    op = window.convolution(x.rank - 2)
    image = checked_codes(x, x_zero_point and per_tensor(x_zero_point))
    return integer_convolution(op, image, checked_codes(filters, filter_zero_point))


def integer_convolution(convolution: ops.Convolution, x: Codes, filters: Codes) -> Value:
    """The i32 convolution. `x` has one zero point, and `filters` at most one for each filter."""
    lens = filters.data.lens
    op = ops.QuantConvolution(**convolution.attributes()).normalized(x.data.shape, filters.data.shape)
    if x.zero_point and any(op.padding):
        x = replace(x, data=_padded(x.data, op.padding, x.zero_point))
        op = op.replace(padding=(0,) * len(op.padding))
    total = op(x.data, filters.data)
    if x.zero_point:
        total -= x.zero_point * per_filter(filters.sums(*range(1, len(lens))), total)
    if filters.zero_point:
        windows = op(x.data, literal(1, ElementType.I8).broadcast_to((op.group, *lens[1:])))
        windows = windows - x.zero_point * prod(lens[1:]) if x.zero_point else windows
        batch, groups, *spatial = windows.lens
        shared = unsqueeze(windows, 2).broadcast_to((batch, groups, lens[0] // groups, *spatial))
        total -= per_filter(filters.zero_point, total) * shared.reshape(total.lens)
    return total


def per_filter(x: Value, result: Value) -> Value:
    """A number for each filter, or one for all, ready to broadcast over a convolution's `result`."""
    return x.reshape((x.shape.elements, *(1,) * (result.rank - 2)))


def _padded(data: Value, padding: tuple[int, ...], zero_point: Value) -> Value:
    """`data` padded with the zero point, which is the code for 0."""
    if (number := _constant_number(zero_point)) is not None:
        return ops.spatial_pad(padding, number)(data)
    inside = ops.spatial_pad(padding)(literal(np.True_).broadcast_to(data.lens))
    return ops.Where()(*broadcast(inside, ops.spatial_pad(padding)(data), zero_point.convert(data.type)))
