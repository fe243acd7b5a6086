"""The GPU's schedules for rows, windows and transposes, on every choice that their attributes allow."""

import numpy as np
import pytest

from nibble.builders.convolution import ConvWindow, conv, conv_transpose
from nibble.builders.normalization import group_norm, standardized
from nibble.graph import ops
from nibble.graph.value import literal
from nibble.passes.layout import to_first, to_last
from support.running import assert_matches_reference, on_every_target, tensor
from support.symbolic import assert_matches_at, symbol


def weights(type, *lens):
    return literal(np.random.default_rng(0).standard_normal(lens)).convert(type)


@on_every_target
def test_rows_that_a_workgroup_or_several_share(target):
    long, odd, columns = (
        tensor("long", "float", 1, 40000),
        tensor("odd", "half", 1, 33013),
        tensor("c", "float", 700, 12),
    )
    assert_matches_reference(
        target,
        ops.Softmax(1)(long),
        standardized(long + 3, (1,), 1e-5),
        ops.Argmax(1, True)(odd),
        ops.Softmax(1)(tensor("held", "half", 3, 2056)),
        ops.Softmax(0)(columns),
        ops.ReduceSum((1,))(tensor("middle", "double", 2, 2501, 18)),
    )


@on_every_target
def test_transposes(target):
    x, y = tensor("x", "half", 40, 72), tensor("y", "float", 3, 13, 5, 7)
    orders = (0, 2, 3, 1), (3, 1, 0, 2)
    outputs = x.swapped + tensor("z", "half", 72, 40), tensor("b", "int8", 12, 22).swapped, *map(y.transpose, orders)
    assert_matches_reference(target, *outputs)


@on_every_target
def test_depthwise_and_narrow_groups_in_both_layouts(target):
    first, last = tensor("first", "float", 2, 8, 11, 9), to_first(tensor("last", "half", 2, 5, 11, 16))

    def convolved(x, outputs, group, side, **window):
        filters = weights(x.type, outputs, x.lens[1] // group, side, side)
        return conv(x, filters, window=ConvWindow(group=group, pads=(side // 2,) * 4, **window))

    assert_matches_reference(
        target,
        convolved(first, 16, 8, 3, strides=(2, 1)),
        convolved(first, 6, 2, 3, dilations=(1, 2)),
        to_last(convolved(last, 16, 16, 5)),
        to_last(convolved(last, 16, 4, 3)),
        convolved(tensor("grey", "half", 1, 1, 6, 7), 8, 1, 3),
        to_last(group_norm(last, weights(last.type, 16), weights(last.type, 16), groups=4)),
        to_last(ops.Pooling(ops.PoolingMode.max, (1, 1), lengths=(3, 3))(last)),
    )


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_transposed_convolutions_whose_phases_are_shifted(target):
    x = tensor("x", "float", 2, 8, 5, 6)
    doubling, uneven = ConvWindow(strides=(2, 2), pads=(1,) * 4), ConvWindow(strides=(3, 1), pads=(4, 1, 0, 2), group=2)
    y = conv_transpose(x, weights(x.type, 8, 8, 4, 4), window=doubling)
    assert_matches_reference(target, conv_transpose(y, weights(x.type, 8, 3, 6, 3), window=uneven))


@on_every_target
def test_symbolic_lengths(target):
    n, m = symbol("n", 1, 1 << 16, 40000), symbol("m", 1, 64)
    image = tensor("image", "float", 1, 2, m, 6)
    outputs = [
        ops.Softmax(0)(tensor("long", "float", n)),
        ops.ReduceSum((0,))(tensor("columns", "float", m * 9, 8)),
        tensor("x", "half", 16, m).swapped,
        conv(image, weights(image.type, 2, 1, 3, 3), window=ConvWindow(group=2, pads=(1,) * 4)),
    ]
    assert_matches_at(target, outputs, {"n": 1, "m": 1}, {"n": 4500, "m": 19})
