"""DeformConv: a convolution whose taps each read the input at a learned offset, interpolating linearly."""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from math import prod
from operator import add, mul

from nibble.builders.arguments import Ints, require
from nibble.builders.basic import at_least_f32, both, clamp, less, pick, positions, where
from nibble.builders.convolution import add_bias, check_filters
from nibble.builders.indexing import gather_elements, offsets
from nibble.builders.products import matmul
from nibble.frontends.onnx.parser import parses
from nibble.graph import ElementType, Value, ops
from nibble.graph.shape import row_major


@parses("DeformConv")
def deformable_convolution(
    x: Value,
    filters: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_filters(x, filters, kernel_shape)
    (batch, channels, *spatial), window = x.lens, filters.lens[2:]
    rank, ones = len(window), (1,) * len(window)
    plain = ops.Convolution(pads or (0,) * 2 * rank, strides or ones, dilations or ones, group)
    result = plain(x, filters).lens
    output_lens = result[2:]
    wanted = (batch, offset_group * prod(window) * rank, *output_lens)
    require(offset.lens == wanted, f"the offsets must have lengths {list(wanted)}, not {list(offset.lens)}")

    taps = (batch, offset_group, 1, prod(window) * prod(output_lens))
    shifts = at_least_f32(offset).reshape((batch, offset_group, *window, rank, *output_lens))
    regular = (_tap_positions(plain, window + output_lens, axis).convert(shifts.type) for axis in range(rank))
    coordinates = [(pick(shifts, 2 + rank, axis) + at).reshape(taps) for axis, at in enumerate(regular)]
    grouped = at_least_f32(x).reshape((batch, offset_group, channels // offset_group, *spatial))
    samples = _interpolate(grouped, coordinates)
    if mask:
        samples *= at_least_f32(mask).reshape(taps)
    depth = prod(filters.lens[1:])
    patches = samples.convert(x.type).reshape((batch, group, depth, prod(output_lens)))
    return add_bias(matmul(filters.reshape((group, result[1] // group, depth)), patches).reshape(result), bias)


def _tap_positions(plain: ops.Convolution, lens: Ints, axis: int) -> Value:
    """Where on `axis` an ordinary convolution reads, for `lens` of `[window..., outputs...]`."""
    tap, output = positions(lens, axis), positions(lens, len(lens) // 2 + axis)
    return tap * plain.dilation[axis] + output * plain.stride[axis] - plain.padding[axis]


def _interpolate(x: Value, coordinates: list[Value]) -> Value:
    """`x` of `[N, groups, C, spatial...]` at points of `[N, groups, 1, points]`. Beyond its edges it is zero."""
    spatial = x.lens[3:]
    flat, lens = x.reshape((*x.lens[:3], prod(spatial))), (*x.lens[:3], coordinates[0].lens[3])
    terms = []
    for corner in product(*map(_neighbours, coordinates, spatial)):
        indices, weights, inside = zip(*corner, strict=True)
        values = gather_elements(flat, offsets(indices, row_major(spatial)).broadcast_to(lens), axis=3)
        terms.append(reduce(mul, weights, where(reduce(both, inside), values, 0)))
    return reduce(add, terms)


def _neighbours(coordinate: Value, length: int) -> Iterator[tuple[Value, Value, Value]]:
    """The index on each side of `coordinate`, its weight, and whether it is inside the image."""
    below = ops.Floor()(coordinate)
    for pixel, weight in ((below, 1 - (coordinate - below)), (below + 1, coordinate - below)):
        inside = both(less(-1, pixel), less(pixel, length))
        yield clamp(pixel.convert(ElementType.I64), 0, length - 1), where(inside, weight, 0), inside
