"""ONNX Runtime's fused layers: against it where it has a CPU kernel, and otherwise against their definitions."""

import numpy as np
import pytest

from support.onnx_graphs import assert_agrees, run, run_onnxruntime
from support.onnx_nodes import contrib, int32, node, normal, several


@pytest.mark.parametrize(("op_type", "biased"), [("Gelu", 0), ("BiasGelu", 1), ("FastGelu", 1), ("QuickGelu", 0)])
def test_gelus(op_type, biased):
    assert_agrees(*contrib(op_type, normal(2, 3, 8) * 3, *several(biased, 8)))


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize(
    ("op_type", "vectors"),
    [("SkipLayerNormalization", count) for count in (1, 2, 3)] + [("SkipSimplifiedLayerNormalization", 2)],
)
def test_skip_norms(op_type, vectors, skip):
    assert_agrees(*contrib(op_type, normal(2, 3, 8) + 1, normal(*skip), *several(vectors, 8), outputs=4))


@pytest.mark.parametrize("target", ["ref", "cpu"])
@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_float16_sum_past_the_range_is_still_normalised(op_type, target):
    x = np.tile(np.float16([60000, -60000]), (1, 2, 4))
    [y] = run(*contrib(op_type, x, x, np.ones(8, np.float16)), target)
    np.testing.assert_array_equal(y, np.sign(x), strict=True)


@pytest.mark.parametrize("axis", [-1, 1])
def test_simplified_layer_normalization(axis):
    x = normal(2, 3, 8)
    assert_agrees(*node("SimplifiedLayerNormalization", x, normal(*x.shape[axis:]), axis=axis, outputs=2))


@pytest.mark.parametrize("positions", [None, int32([[4, 1, 0]])])
@pytest.mark.parametrize("mask", [None, int32([[1, 1, 1], [1, 0, 0]])])
@pytest.mark.parametrize("segments", [(None, None), (int32([[0, 1, 1], [0, 0, 1]]), normal(2, 8))])
def test_embed_layer_normalization(segments, mask, positions):
    ids, tables = int32([[3, 9, 0], [5, 5, 1]]), (normal(10, 8), normal(5, 8), segments[1])
    operands = ids, segments[0], *tables, *several(2, 8), mask, positions
    assert_agrees(*contrib("EmbedLayerNormalization", *operands, outputs=3))


@pytest.mark.parametrize("options", [{"transA": 1}, {"transB": 1, "alpha": 0.5}, {"transBatchA": 1, "transBatchB": 1}])
def test_fused_matmul(options):
    assert_agrees(*contrib("FusedMatMul", *several(2, 2, 2, 2, 2), **options))


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, 1e-5, 1e-5)


def test_bias_add_and_split_gelu():
    (x, skip), bias = several(2, 2, 3, 8), normal(8)
    assert_close(*run(*contrib("BiasAdd", x, bias, skip)), x + bias + skip)
    left, right = np.split(x + bias, 2, -1)
    assert_close(*run(*contrib("BiasSplitGelu", x, bias)), left * run_onnxruntime(*contrib("Gelu", right))[0])


def test_group_norms():
    x, skip, (gamma, beta, bias) = normal(2, 3, 4, 6), normal(2, 6), several(3, 6)
    total = x + skip[:, None, None] + bias
    groups = total.reshape(2, 12, 2, 3)
    centred = groups - groups.mean((1, 3), keepdims=True)
    y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(x.shape) * gamma + beta
    got = run(*contrib("SkipGroupNorm", x, gamma, beta, skip, bias, groups=2, activation=1, outputs=2))
    assert_close(got, [y / (1 + np.exp(-y)), total])
    planes = contrib("GroupNorm", np.moveaxis(total, -1, 1), gamma, beta, groups=2, activation=0, channels_last=0)
    assert_close(*run(*planes), np.moveaxis(y, -1, 1))


def test_nhwc_conv():
    x, filters, options = normal(1, 4, 5, 6), normal(6, 2, 3, 2), {"group": 2, "pads": [1, 0, 0, 1]}
    [wanted] = run_onnxruntime(*node("Conv", x, filters, normal(6), **options))
    got = run(*contrib("NhwcConv", np.moveaxis(x, 1, -1), np.moveaxis(filters, 1, -1), normal(6), **options))
    assert_close(*got, np.moveaxis(wanted, 1, -1))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_swiglu():
    gate, up = several(2, 3, 4)
    assert_close(*run(*contrib("SwiGLU", gate, up)), gate * sigmoid(gate) * up)
    options = {"limit": 0.5, "activation_alpha": 1.7, "activation_beta": 1.0}
    [y] = run(*contrib("SwiGLU", np.concatenate([gate, up], -1), **options))
    low = np.minimum(gate, 0.5)
    assert_close(y, low * sigmoid(1.7 * low) * (np.clip(up, -0.5, 0.5) + 1))


def test_swiglu_can_round_as_the_nodes_that_it_replaces():
    gate, up = normal(2, 64).astype(np.float16)
    [activated] = run(*contrib("QuickGelu", gate, alpha=1.0))
    np.testing.assert_array_equal(*run(*contrib("SwiGLU", gate, up, round_activation=1)), activated * up, strict=True)


@pytest.mark.parametrize("scale", [[], [np.float32(0.25)]])
def test_scaled_silu(scale):
    assert_agrees(*contrib("ScaledSiLU", normal(3, 4), *scale, alpha=1.5))


@pytest.mark.parametrize(
    ("lens", "axis", "is_inner"), [((2, 1, 1, 5), -1, 1), ((1, 3, 4, 5), 3, 0), ((4, 5), 2, 0), ((2, 1, 4, 5), 2, 1)]
)
def test_bias_softmax(lens, axis, is_inner):
    x, bias = normal(2, 3, 4, 5), normal(*lens)
    [wanted] = run_onnxruntime(*node("Softmax", x + bias, axis=axis, opset=11))
    assert_close(*run(*contrib("BiasSoftmax", x, bias, axis=axis, is_inner_broadcast=is_inner)), wanted)


def test_bias_dropout():
    (x, residual), bias = several(2, 4, 8), normal(8)
    y, mask = run(*contrib("BiasDropout", x, bias, residual, outputs=2))
    assert_close(y, x + bias + residual)
    assert mask.dtype == bool and mask.all()
    y, mask = run(*contrib("BiasDropout", x, bias, residual, np.float32(0.5), np.True_, outputs=2, seed=1))
    assert_close(y, 2 * (x + bias) * mask + residual)
    assert 0 < mask.sum() < mask.size


@pytest.mark.parametrize(
    ("is_bidirectional", "first_row", "first_column"),
    [
        (1, [0, 5, 6, 6, 6, 7, 7, 7, 7, 7], [0, 1, 2, 2, 2, 3, 3, 3, 3, 3]),
        (0, [0] * 10, [0, 1, 2, 3, 4, 4, 5, 6, 7, 7]),
    ],
)
def test_relative_position_bias(is_bidirectional, first_row, first_column):
    """Each head's entries are the buckets' numbers, plus 8 for each head before it."""
    table, length = np.arange(24, dtype=np.float32).reshape(8, 3), np.array(10)
    [y] = run(
        *contrib("RelativePositionBias", table, length, length, max_distance=10, is_bidirectional=is_bidirectional)
    )
    assert y.shape == (1, 3, 10, 10)
    assert ((y[0, 2, 0] - 16).tolist(), y[0, 0, :, 0].tolist()) == (first_row, first_column)
    np.testing.assert_array_equal(y[..., 1:, 1:], y[..., :-1, :-1])


@pytest.mark.parametrize("step", [[], [np.int32(3)]])
def test_range(step):
    assert_agrees(*contrib("Range", np.int32(2), np.int32(9), *step))


@pytest.mark.parametrize("op_type", ["MemcpyFromHost", "MemcpyToHost"])
def test_copies_between_providers_change_nothing(op_type):
    np.testing.assert_array_equal(*run(*node(op_type, normal(3))), normal(3))
