"""Recipes of quantised products: integers, QDQ, fp8 and MX."""

import numpy as np

from nibble.builders.integer import Codes, integer_convolution, integer_dot
from nibble.graph import ElementType, mx, ops
from nibble.graph.value import literal
from support.random_graphs.arithmetic import norm, unary
from support.random_graphs.builder import F32, I8, LENGTHS, U8
from support.random_graphs.movement import view
from support.random_graphs.products import MATRICES, epilogue, matrix, projections, times
from support.random_graphs.windows import convolution_for, float_image, image

FP4, E8M0 = ElementType.FP4X2, ElementType.E8M0
OCP_FP8, FNUZ_FP8 = [ElementType.E4M3FN, ElementType.E5M2], [ElementType.E4M3FNUZ, ElementType.E5M2FNUZ]
MX_ELEMENTS = [FP4, FP4, FP4, *OCP_FP8]


def codes(g, data):
    return Codes.of(data, g.weight(data.type, []) if g.chance() else None)


def integer_matmul(g):
    x = g.input(g.pick([I8, U8]), g.lens(g.pick(MATRICES)))
    x = view(g, x) if g.chance() else x
    return integer_dot(codes(g, x), codes(g, g.weight(g.pick([I8, U8]), [x.lens[-1], g.pick(LENGTHS)])))


def integer_conv(g):
    x = image(g, g.pick([I8, U8]))
    op, lens = convolution_for(g, x)
    return integer_convolution(op, codes(g, x), codes(g, g.weight(g.pick([I8, U8]), lens)))


def fp8_matmul(g):
    (m, k, n), types = g.lens(3, 50_000), g.pick([OCP_FP8, FNUZ_FP8])
    a = g.input(g.pick(types), [m, k]) if g.chance() else g.input(g.float, [m, k]).convert(g.pick(types))
    return ops.QuantDot()(a, g.weight(g.pick(types), [k, n]))


def scale_and_zero_point(g, type, code_type, lens):
    """For the whole tensor, along an axis, or in blocks. Those that vary along a sum rule out an integer product."""
    axis, block, form = g.between(0, len(lens) - 1), g.pick([2, 4, 16]), g.pick(["tensor", "tensor", "axis", "block"])
    stored = [n if form == "block" or (form == "axis" and i == axis) else 1 for i, n in enumerate(lens)]
    if form == "block":
        stored[axis] = -(-lens[axis] // block)
    zero_point = g.stored(g.array(code_type, stored)) if g.chance(0.6) else literal(np.zeros(stored), code_type)
    both = g.positive(type, stored, 1 / 128), zero_point
    return [mx.repeat_blocks(x, axis, lens[axis], block) if form == "block" else x.broadcast_to(lens) for x in both]


def dequantized(g, type, lens):
    data = g.weight(g.pick([I8, U8]), lens)
    return ops.DequantizeLinear()(data, *scale_and_zero_point(g, type, data.type, lens))


def fake_quantized(g, x):
    parameters = scale_and_zero_point(g, x.type, g.pick([I8, U8]), x.lens)
    return g.leak(ops.DequantizeLinear()(g.leak(ops.QuantizeLinear()(x, *parameters)), *parameters))


def qdq_matmul(g):
    x = fake_quantized(g, g.operand(MATRICES, floats=True))
    x = view(g, x) if g.chance(0.3) else x

    def weights(width):
        return dequantized(g, x.type, [x.lens[-1], width])

    return projections(g, x, weights) if g.chance(0.3) else times(x, weights(g.pick(LENGTHS)))


def qdq_conv(g):
    x = fake_quantized(g, float_image(g))
    op, lens = convolution_for(g, x)
    return op(x, dequantized(g, x.type, lens))


def mx_operand(g, rows, depth):
    """Elements `[rows, depth]` and a scale for each. In a near miss, the blocks are short or the scales arbitrary."""
    element, block = g.pick(MX_ELEMENTS), 16 if g.near_miss() else 32
    data = g.stored(g.array(element, [rows, depth // 2 if element is FP4 else depth]), element)
    lens = [rows, -(-depth // block)]
    powers = g.random.randint(122, 127, lens, np.int64).astype(np.uint8).view(E8M0.dtype)
    scales = g.pick(
        [g.stored(powers), g.stored(powers), literal(powers.astype(np.float32)), g.positive(F32, lens, 0.1)]
    )
    scales = mx.repeat_blocks(scales, 1, depth, block)
    return ops.UnpackFp4(1)(data) if element is FP4 else data, scales.convert(F32) if g.chance(0.2) else scales


def mx_sizes(g):
    return g.pick([1, 3, 8, 16, 33, 70]), g.pick([32, 64, 96, 128, 256, 40, 130]), g.pick([8, 16, 17, 32, 64, 96])


def scaled_matmul(g):
    m, k, n = mx_sizes(g)
    (a, scale_a), (b, scale_b) = mx_operand(g, m, k), mx_operand(g, n, k)
    y = ops.QuantDot()(a, b.swapped, scale_a, scale_b.swapped)
    return epilogue(g, y) if g.chance() else y


def mx_weights(g):
    """Float activations times MX weights."""
    m, k, n = mx_sizes(g)
    x = g.input(g.float, [m, k])

    def weights(width):
        return ops.DequantizeLinear()(*mx_operand(g, width, k)).convert(x.type).swapped

    return projections(g, x, weights) if g.chance(0.2) else times(x, weights(n))


def mx_layers(g):
    """Both sides are quantised in the graph. In a near miss, the blocks do not run along the sum."""
    m, k, _ = mx_sizes(g)
    x, element = g.input(g.float, [m, k]), g.pick(MX_ELEMENTS)
    x = g.pick([unary, norm])(g, x) if g.chance() else x
    for _ in range(g.between(1, 2)):
        weights = mx.fake_quantize(matrix(g, x, g.pick([17, 32, 64])), -2, element)
        x = times(g.leak(mx.fake_quantize(x, 0 if g.near_miss() else -1, element)), weights)
        x = unary(g, x) if g.chance(0.3) else x
    return x
