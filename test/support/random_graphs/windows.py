"""Recipes of convolutions and pooling."""

from math import prod

from nibble.builders.convolution import ConvWindow, conv_transpose
from nibble.graph import ops
from nibble.graph.value import literal
from support.random_graphs.arithmetic import binary, norm, reduction, softmax, unary, where
from support.random_graphs.movement import view

IMAGES = (3, 4, 4, 5)


def image(g, type):
    spatial = [g.between(2, 9) for _ in range(g.pick(IMAGES) - 2)]
    return g.input(type, [g.between(1, 2), g.pick([1, 3, 4, 6, 8, 16, 32]), *spatial])


def float_image(g):
    return g.operand(IMAGES, floats=True) if g.results and g.chance(0.7) else image(g, g.float)


def window(g, x):
    """Lengths, padding, strides and dilations."""
    lengths, strides, dilations = (
        tuple(g.pick(options) for _ in x.lens[2:]) for options in ([1, 2, 3, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2])
    )
    is_padded = g.chance(0.7)
    return lengths, tuple(g.between(0, n - 1) * is_padded for n in lengths * 2), strides, dilations


def convolution_for(g, x):
    """An operator, dense, grouped or depthwise, and the lengths of its filters."""
    channels = x.lens[1]
    group = g.pick([1, 1, channels, g.divisor(channels)])
    count = group * g.pick([1, 2, 3, 8, 17, 32] if group == 1 else [1, 1, 2, 3])
    lengths, *placement = window(g, x)
    return ops.Convolution(*placement, group), [count, channels // group, *lengths]


def convolution(g, x=None):
    x = x or float_image(g)
    op, lens = convolution_for(g, x)
    return op(x, g.weight(x.type, lens, prod(lens[1:]) ** -0.5))


def transposed_convolution(g):
    """The graph has no such operator, so this is what the front ends make of one."""
    x = float_image(g)
    op, (count, _, *lengths) = convolution_for(g, x)
    filters = g.weight(x.type, [x.lens[1], count // op.group, *lengths], 0.3)
    pads = tuple(min(n, 1) for n in op.padding) if min(x.lens[2:]) > 2 else ()
    extra = tuple(g.between(0, stride - 1) for stride in op.stride)
    sliding = ConvWindow(dilations=op.dilation, group=op.group, pads=pads, strides=op.stride)
    return conv_transpose(x, filters, window=sliding, output_padding=extra)


def pooling(g, x=None):
    x, mode = x or float_image(g), g.pick([ops.PoolingMode.average, ops.PoolingMode.max])
    lengths, padding, stride, dilations = window(g, x)
    op = ops.Pooling(mode, padding, stride=stride, lengths=lengths, dilations=dilations)
    return op.replace(ceil_mode=g.chance(), count_include_pad=g.chance(), dyn_global=g.chance(0.2))(x)


def batch_norm(g):
    """A convolution and then arithmetic with constants, which folds into the filters if it is the same per channel."""
    x = float_image(g)
    op, lens = convolution_for(g, x)
    y = op(x, literal(g.array(x.type, lens, 0.3)))
    for _ in range(g.between(2, 4)):
        along = g.collapsed(y.lens) if g.near_miss() else [lens[0], *[1] * (y.rank - 2)]
        numbers = g.positive(y.type, along, g.pick([0.5, -0.5]))
        y = g.leak(y)
        y = numbers - y if g.near_miss() else g.pick([y + numbers, y - numbers, y * numbers, numbers * y, y / numbers])
    return y


def channels_last(g):
    """A convolution, and operators through which the layout pass must sink its transpose."""
    y = convolution(g)
    for _ in range(g.between(1, 3)):
        y = g.pick([view, view, unary, binary, where, reduction, norm, softmax, pooling, convolution])(g, g.leak(y))
    return y
