"""Matrix products, convolutions, Einsum and determinants."""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from math import prod
from operator import add, mul

from nibble.builders import products
from nibble.builders.arguments import Ints, require, require_equal
from nibble.builders.basic import at_least_f32, both, clamp, equal, full, less, pick, positions, where
from nibble.builders.convolution import add_bias, check_filters, conv, conv_transpose
from nibble.builders.indexing import gather_elements, offsets
from nibble.builders.limits import check_steps
from nibble.builders.products import einsum, matmul
from nibble.frontends.onnx.parser import Node, parses
from nibble.graph import ElementType, Value, ops
from nibble.graph.shape import row_major

parses("Conv")(conv)
parses("ConvTranspose")(conv_transpose)
parses("Einsum")(einsum)
parses("MatMul")(matmul)


@parses("Gemm")
def gemm(a: Value, b: Value, c: Value | None = None, *, node: Node, given: products.GemmAttributes) -> Value:
    if node.opset < 29 or b.rank != 2:
        products.require_matrices(a, b)
    return products.gemm(a, b, c, given)


@parses("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination with partial pivoting. Taking out a pivot row of odd index flips the sign."""
    require(x.rank >= 2 and x.lens[-1] == x.lens[-2], f"the last two axes of {list(x.lens)} must be equally long")
    check_steps(x.lens[-1])
    matrix = at_least_f32(x)
    result = full((*x.lens[:-2], 1, 1), 1, matrix.type)
    for size in range(x.lens[-1], 0, -1):
        chosen = ops.Argmax(-2)(ops.Abs()(matrix.slice(-1, 0, 1)))
        row = gather_elements(matrix, chosen.broadcast_to((*x.lens[:-2], 1, size)), axis=-2)
        pivot = row.slice(-1, 0, 1)
        result *= where(ops.Mod()(chosen, chosen.filled(2)), -pivot, pivot)
        lens = (*x.lens[:-2], size - 1, size)
        others = positions(lens, -2)
        rest = gather_elements(matrix, where(less(others, chosen), others, others + 1).broadcast_to(lens), axis=-2)
        matrix = (rest - rest.slice(-1, 0, 1) / where(equal(pivot, 0), 1, pivot) * row).slice(-1, 1, size)
    return result.reshape(x.lens[:-2]).convert(x.type)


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
    """A convolution whose taps each read the input at a learned offset, interpolating linearly."""
    check_filters(x, filters, kernel_shape)
    (batch, channels, *spatial), window = x.lens, filters.lens[2:]
    rank, ones = len(window), (1,) * len(window)
    plain = ops.Convolution(pads or (0,) * 2 * rank, strides or ones, dilations or ones, group)
    result = plain(x, filters).lens
    output_lens = result[2:]
    wanted = (batch, offset_group * prod(window) * rank, *output_lens)
    require_equal(offset.lens, wanted, f"the offsets must have lengths {list(wanted)}, not {list(offset.lens)}")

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
