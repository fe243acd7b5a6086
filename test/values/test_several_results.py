"""Kernels that store several results: one launch each, with the reference's values."""

from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest

from nibble.builders.reductions import log_sum_exp
from nibble.graph import ElementType, mx, ops, reference
from nibble.graph.value import broadcast
from nibble.passes.pipeline import fuse_for
from nibble.plan.launches import launches_of
from nibble.targets import get_target
from support.amd import CHIPS, weights
from support.random_graphs import PATTERNS, can_be_judged, random_graph
from support.random_graphs.bounds import Bounds
from support.running import (
    assert_close,
    assert_matches_reference,
    module_of,
    on_every_target,
    random_inputs,
    run,
    tensor,
)

GPUS = [*CHIPS, "sm_90"]


def launches(target, *outputs):
    return len(launches_of(fuse_for(module_of(*outputs), get_target(target))))


def rms_norm(x):
    wide = x.convert(ElementType.F32)
    return (wide * ops.Rsqrt()(ops.ReduceMean((-1,))(wide * wide))).convert(x.type)


def quantized(x):
    scales = mx.block_scales(x, -1)
    return ops.PackFp4(-1)(ops.QuantizeLinear(ElementType.F32)(x, mx.repeat_blocks(scales, -1, x.lens[-1]))), scales


@on_every_target
@pytest.mark.parametrize(("type", "lens"), [("float", (3, 5, 77)), ("half", (1, 4096)), ("bf16", (70, 8))])
def test_a_residual_sum_is_stored_by_its_norm(target, type, lens):
    total = tensor("x", type, *lens) + tensor("y", type, *lens)
    assert launches(target, rms_norm(total), total) == 1
    assert_matches_reference(target, rms_norm(total), total)


@on_every_target
@pytest.mark.parametrize(("lens", "axis"), [((9, 130), 1), ((2, 5, 67), 1)])
def test_a_norm_stores_its_statistics(target, lens, axis):
    total = tensor("x", "float", *lens) + tensor("y", "float", *lens)
    centered = total - (mean := ops.ReduceMean((axis,))(total))
    gain = ops.Rsqrt()(ops.ReduceMean((axis,))(centered * centered))
    assert launches(target, centered * gain, mean, gain, total) == 1
    assert_matches_reference(target, centered * gain, mean, gain, total)


@on_every_target
@pytest.mark.parametrize("lens", [(5, 96), (2, 3, 2880), (1, 32)])
def test_a_norm_is_stored_with_its_sum_and_its_mxfp4(target, lens):
    total = tensor("x", "float", *lens) + tensor("y", "float", *lens)
    outputs = total, rms_norm(total), *quantized(rms_norm(total))
    assert launches(target, *outputs) == launches(target, *outputs[2:]) == launches(target, outputs[2]) == 1
    inputs = random_inputs(module := module_of(*outputs))
    got = run(module, target, inputs)
    for found, want in zip(got[:2], reference.run(module, list(inputs.values())), strict=False):
        assert_close(found, want)
    for found, want in zip(
        got[2:], reference.run(module_of(*quantized(tensor("x", "float", *lens))), [got[1]]), strict=True
    ):
        np.testing.assert_array_equal(found.view(np.uint8), want.view(np.uint8))


@on_every_target
@pytest.mark.parametrize(("type", "m", "n", "k"), [("float", 7, 33, 20), ("half", 200, 136, 128), ("bf16", 3, 64, 256)])
def test_a_product_stores_what_each_of_its_users_computes(target, type, m, n, k):
    factor = weights("w", type, k, n)
    product = ops.Dot()(tensor("x", type, m, k), mx.fake_quantize(factor, 0) if type == "bf16" else factor)
    outputs = ops.Relu()(product).swapped, product, (product + tensor("y", type, m, n)).convert(ElementType.F32)
    assert launches(target, *outputs) == launches(target, *outputs[::2]) == 1
    assert_matches_reference(target, *outputs, tolerance={"float": 1e-5, "half": 2e-3, "bf16": 1.6e-2}[type])


@on_every_target
def test_a_convolution_stores_its_sums_and_their_activation(target):
    sums = ops.Convolution()(tensor("x", "float", 2, 5, 9, 8), weights("w", "float", 7, 5, 1, 1))
    assert_matches_reference(target, sums, ops.Relu()(sums))
    assert launches(target, sums, ops.Relu()(sums)) == launches(target, sums)


def unguarded_log_sum_exp(x, axes):
    largest = ops.ReduceMax(axes)(x)
    return largest + ops.Log()(ops.ReduceSum(axes)(ops.Exp()(x - largest)))


def attention(type, queries, keys, spelling):
    q, k, v = tensor("q", type, 2, queries, 24), tensor("k", type, 2, 24, keys), tensor("v", type, 2, keys, 40)
    scores = ops.Dot()(q, k).convert(ElementType.F32) * 0.25 + tensor("bias", "float", queries, keys)
    return ops.Dot()(ops.Softmax(2)(scores).convert(v.type), v), spelling(scores, (2,)).reshape((2, queries))


@pytest.mark.parametrize("target", ["cpu", *GPUS])
@pytest.mark.parametrize(("queries", "keys", "spelling"), [(70, 130, log_sum_exp), (5, 9, unguarded_log_sum_exp)])
def test_attention_stores_its_log_sum_exp(target, queries, keys, spelling):
    """One row is wholly masked, one has an infinite score, and one has that and a NaN."""
    outputs = attention("half", queries, keys, spelling)
    bias = np.random.default_rng(0).standard_normal((queries, keys), np.float32)
    bias[0], bias[1, 3], bias[2, 1], bias[2, -1] = -inf, inf, nan, inf
    assert target == "cpu" or launches(target, *outputs) == 1
    assert_matches_reference(target, *outputs, tolerance=2e-3, bias=bias)


@pytest.mark.parametrize("target", ["cpu", "gfx950"])
def test_a_result_may_need_both_attention_and_its_log_sum_exp(target):
    values, lse = attention("half", 20, 33, log_sum_exp)
    assert_matches_reference(target, values * ops.Sigmoid()(lse - 2).reshape((2, 20, 1)).convert(values.type))


def test_a_graph_fused_for_a_gpu_runs_on_the_cpu():
    inputs = random_inputs(module := module_of(*attention("half", 20, 33, log_sum_exp)))
    got = run(fuse_for(module, get_target("gfx950")), "cpu", inputs)
    for found, want in zip(got, reference.run(module, list(inputs.values())), strict=True):
        assert_close(found, want, 2e-3)


def test_the_log_sum_exp_of_other_scores_is_not_the_attention_s():
    def other(scores, axes):
        return log_sum_exp(scores.swapped, axes)

    def shifted(scores, axes):
        return ops.Log()(ops.ReduceSum(axes)(ops.Exp()(ops.Sub()(*broadcast(scores, 1))))) + ops.ReduceMax(axes)(scores)

    for spelling in (other, shifted):
        assert_matches_reference("gfx950", *attention("half", 16, 16, spelling), tolerance=2e-3)


def with_more_outputs(seed):
    """A random graph that also gives a third of its inner values."""
    graph, rng = random_graph(seed), np.random.default_rng(seed)
    bounds = Bounds({x: graph.inputs[name] for name, x in graph.module.named_parameters.items()})
    inner = [x for x in graph.module.values if rng.random() < 1 / 3 and x.type.size > 1 and can_be_judged(bounds, x)]
    return replace(graph, module=graph.module.returning(dict.fromkeys([*graph.module.outputs, *inner])))


@pytest.mark.parametrize("seed", range(len(PATTERNS)))
def test_any_values_of_a_random_graph_can_be_outputs(seed):
    graph, target = with_more_outputs(seed), ["cpu", "gfx950", "cpu", "gfx1100", "sm_90"][seed % 5]
    graph.assert_allows(run(graph.module, target, graph.inputs))
