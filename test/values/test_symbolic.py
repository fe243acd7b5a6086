"""Kernels of symbolic lengths, each compiled once and run at sizes either side of its vectors, tiles and variants."""

import numpy as np
import pytest

from nibble.builders.basic import iota, less, unsqueeze, where
from nibble.graph import ElementType, ops
from nibble.graph.mx import fake_quantize
from nibble.graph.value import literal
from support.running import on_every_target, tensor
from support.symbolic import assert_matches_at, symbol

B, N, P = symbol("b", 0, 8), symbol("n"), symbol("p")

ROWS = [{"b": b, "n": n} for b, n in [(3, 131), (1, 1), (0, 5), (2, 0), (1, 32), (1, 33), (2, 7)]]
JOINED = [{"n": n, "p": p} for n, p in [(37, 70), (1, 0), (0, 3), (0, 0), (1, 64), (5, 2)]]


def weights(type, *lens):
    return literal(np.random.default_rng(1).standard_normal(lens) / lens[0] ** 0.5, ElementType.parse(type))


@on_every_target
@pytest.mark.parametrize("type", ["float", "half"])
def test_maps_broadcast_and_transpose(target, type):
    x, row, column = tensor("x", type, B, N), tensor("row", type, N), tensor("column", type, B, 1)
    assert_matches_at(target, [ops.Relu()(x * row + column), ops.Contiguous()(x.swapped)], *ROWS)


@on_every_target
def test_reshapes_that_divide_by_a_symbol(target):
    x = tensor("x", "float", B, N, 6)
    heads = x.reshape((B, N, 2, 3)).transpose((0, 2, 1, 3)).reshape((B * 2, N * 3))
    assert_matches_at(target, [-heads, -ops.Reverse((1,))(ops.Step((1,), (2,))(x))], *ROWS)


@on_every_target
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_reductions_of_any_length_even_none(target, axes):
    x = tensor("x", "float", B, N, 3)
    assert_matches_at(target, [ops.ReduceSum(axes)(x), ops.ReduceMax(axes)(x + 1)], *ROWS)


@on_every_target
def test_softmax_mean_and_scan_along_a_symbolic_axis(target):
    x = tensor("x", "float", B, N)
    assert_matches_at(target, [ops.Softmax(1)(x), x - ops.ReduceMean((1,))(x), ops.PrefixScanSum(1)(x)], *ROWS)


@on_every_target
def test_a_norm_of_few_rows_and_of_many(target):
    x = tensor("x", "half", B, N, 1024)
    assert_matches_at(target, [x - ops.ReduceMean((2,))(x)], {"b": 1, "n": 257}, {"b": 2, "n": 128}, {"b": 1, "n": 1})


@on_every_target
def test_a_concatenation_or_a_pad_never_reads_an_empty_part(target):
    past, new = tensor("past", "float", 2, P, 8), tensor("new", "float", 2, N, 8)
    joined = ops.Concat(1)(past, new)
    padded = ops.Pad(pads=(0, 1, 0, 0, N, 0), value=5)(past)
    assert_matches_at(target, [joined, padded, -joined.slice(1, P, P + N)], *JOINED)


@on_every_target
def test_lengths_become_data(target):
    table, x = tensor("table", "float", N + P, 4), tensor("x", "float", N, 4)
    assert_matches_at(target, [ops.Gather(0)(table, iota(N) + P) * (2 * N + 1) + x], *JOINED)


@on_every_target
@pytest.mark.parametrize("type", ["float", "half"])
def test_rows_times_weights_in_every_variant(target, type):
    x = tensor("x", type, B, N, 96)
    y = ops.Dot()(x, weights(type, 96, 80).broadcast_to((B, 96, 80))) + weights(type, 80)
    assert_matches_at(target, [y], {"b": 5, "n": 230}, {"b": 1, "n": 16}, {"b": 1, "n": 17}, *ROWS)


@on_every_target
@pytest.mark.parametrize("type", ["float", "half"])
def test_a_product_of_symbolic_m_n_and_k(target, type):
    y = ops.Dot()(tensor("a", type, 2, N, P), tensor("b", type, 2, P, B * 5))
    sizes = [(8, 37, 200), (1, 1, 1), (3, 5, 0), (0, 2, 2), (7, 33, 64), (2, 1, 97)]
    assert_matches_at(target, [y], *({"b": b, "n": n, "p": p} for b, n, p in sizes))


@on_every_target
@pytest.mark.parametrize("type", ["float", "half"])
def test_causal_attention_over_a_growing_past(target, type):
    q, k, v = (tensor(name, type, 2, n, 32) for name, n in [("q", N), ("k", P + N), ("v", P + N)])
    future = less(unsqueeze(iota(N) + P, 1), iota(P + N))
    y = ops.Dot()(ops.Softmax(2)(where(future, -np.inf, ops.Dot()(q, k.swapped) * 0.25)), v)
    assert_matches_at(target, [y], *JOINED)


@on_every_target
@pytest.mark.parametrize("type", ["float", "half"])
def test_convolution_and_pooling_of_any_image(target, type):
    x = tensor("x", type, B, 8, N, symbol("p", 1, 64))
    y = ops.Convolution((1, 1), (2, 2))(x, weights(type, 16, 8, 3, 3))
    pooled = ops.Pooling(ops.PoolingMode.average, (1, 1), lengths=(3, 3))(ops.Relu()(y))
    sizes = [(2, 19, 22), (1, 1, 1), (0, 4, 4), (3, 8, 5)]
    assert_matches_at(target, [pooled], *({"b": b, "n": n, "p": p} for b, n, p in sizes))


@on_every_target
def test_mxfp4_activations_and_weights_with_symbolic_rows(target):
    y = ops.Dot()(fake_quantize(tensor("x", "float", N, 256), 1), fake_quantize(weights("float", 256, 64), 0))
    assert_matches_at(target, [y], *({"n": n} for n in (140, 1, 0, 17)))


@on_every_target
def test_lengths_and_divisors_that_their_bounds_allow_to_be_negative(target):
    x = tensor("x", "float", N, P)
    inner = ops.Contiguous()(x.slice(0, 2, N).slice(1, N, P).swapped)
    assert_matches_at(target, [inner, x + (P - 9) // (N - 4)], {"n": 5, "p": 40}, {"n": 2, "p": 2}, {"n": 3, "p": 20})
