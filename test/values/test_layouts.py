"""Whole layers, through the passes that fold, merge and transpose them."""

import numpy as np
import pytest

from nibble.graph import ElementType, ops, reference
from nibble.graph.value import literal
from nibble.passes.pipeline import fuse_for
from nibble.plan.launches import launches_of
from nibble.targets import get_target
from support.running import assert_close, assert_matches_reference, module_of, on_every_target, random_inputs, tensor


def weights(*lens):
    return literal(np.random.default_rng(lens).standard_normal(lens), ElementType.F32)


def convolved(x, filters, window=1, stride=1, group=1):
    rank = x.rank - 2
    op = ops.Convolution((window // 2,) * rank, (stride,) * rank, (1,) * rank, group)
    return op(x, weights(filters, x.lens[1] // group, *[window] * rank))


def normalized(x):
    centre, gain, shift = (weights(i, x.lens[1], *[1] * (x.rank - 2)).slice(0, 0, 1) for i in (1, 2, 3))
    return (x - centre) * gain + shift


def small_resnet():
    x = ops.Relu()(normalized(convolved(tensor("x", "float", 2, 3, 14, 18), 8, 7, 2)))
    x = ops.Pooling(ops.PoolingMode.max, (1, 1), stride=(2, 2), lengths=(3, 3))(x)
    x = ops.Relu()(normalized(convolved(x, 16, 3, 2)) + convolved(x, 16, 1, 2))
    return ops.Dot()(ops.ReduceMean((2, 3))(x).reshape((2, 16)), weights(16, 10))


@on_every_target
def test_small_resnet(target):
    assert_matches_reference(target, small_resnet())


def test_resnet_is_channels_last_throughout_with_no_kernel_for_transposing():
    calls = launches_of(fuse_for(module_of(small_resnet()), get_target("gfx950")))
    stored = [(2, 7, 9, 8), (2, 4, 5, 1, 1, 8), (2, 2, 3, 16), (2, 2, 3, 16), (2, 1, 1, 16), (2, 10)]
    assert [call.results[0].lens for call in calls] == stored


@on_every_target
@pytest.mark.parametrize("group", [2, 12])
def test_grouped_and_depthwise(target, group):
    assert_matches_reference(target, convolved(tensor("x", "float", 2, 12, 5, 6), 12, 3, group=group))


def random_layer(rng, x):
    axis = int(rng.integers(x.rank))
    ones = (1,) * (x.rank - 2)
    layers = [
        lambda: convolved(x, int(rng.integers(1, 5)), int(rng.integers(1, 4)), int(rng.integers(1, 3))),
        lambda: convolved(x, x.lens[1], 3, group=x.lens[1]),
        lambda: normalized(x),
        lambda: x + normalized(x),
        lambda: x * weights(*x.lens),
        lambda: x - ops.ReduceMax((axis,))(x),
        lambda: ops.Concat(axis)(x, -x),
        lambda: ops.Reverse((axis,))(x.pad_end(axis, 2, 0.5)).slice(axis, 1, 3),
        lambda: ops.Gather(axis)(x, literal(rng.integers(x.lens[axis], size=3))),
        lambda: ops.Pooling(ops.PoolingMode.average, ones, stride=ones, lengths=(2,) * len(ones), dilations=ones)(x),
        lambda: x.reshape((*x.lens[:2], -1)),
        lambda: x.transpose(rng.permutation(x.rank).tolist()),
    ]
    return layers[rng.integers(len(layers))]()


@pytest.mark.parametrize("seed", range(40))
def test_passes_keep_the_values_of_random_layers(seed):
    rng = np.random.default_rng(seed)
    values = [convolved(tensor("x", "float", 2, 3, *(4, 5, 3)[: 1 + seed % 3]), 4, 3)]
    for _ in range(6):
        values.append(random_layer(rng, values[-1]))
    module = module_of(values[-1], values[rng.integers(6)])
    inputs = list(random_inputs(module).values())
    fused = fuse_for(module, get_target(["cpu", "gfx950"][seed % 2]))
    for got, want in zip(reference.run(fused, inputs), reference.run(module, inputs), strict=True):
        assert_close(got, want)


@on_every_target
def test_projections_of_one_input_share_a_product(target):
    x = tensor("x", "float", 2, 5, 16)
    q, k, v = (ops.Dot()(x, weights(16, n).broadcast_to((2, 16, n))) for n in (8, 24, 4))
    outputs = q + weights(8), k, weights(4) + v
    assert launches_of(fuse_for(module_of(*outputs), get_target(target)))[0].results[0].lens == (10, 36)
    assert_matches_reference(target, *outputs)


@pytest.mark.parametrize("indices", [1, [2, 0], [[1], [3]]])
def test_a_gather_of_any_rank_along_the_last_axis_follows_a_convolution(indices):
    y = ops.Gather(2)(convolved(tensor("x", "float", 2, 3, 4), 5), literal(indices))
    module = module_of(y)
    inputs = list(random_inputs(module).values())
    assert_close(*(reference.run(x, inputs)[0] for x in (fuse_for(module, get_target("cpu")), module)))
