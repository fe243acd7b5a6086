"""Products of one matrix with different weights become one, whatever form the weights have."""

import numpy as np
import pytest

from nibble.compilation.compiler import compile_module
from nibble.devtools.quantization.report import native_nodes
from nibble.graph import ElementType, mx, ops, originating, reference
from nibble.graph.value import literal
from nibble.passes.concat_constants import joined
from nibble.passes.pipeline import fuse_for
from nibble.targets import get_target
from support.running import assert_matches_reference, module_of, on_every_target, tensor


def gaussian(*lens):
    return literal(np.random.default_rng(lens).standard_normal(lens, np.float32))


def projections(x, widths, quantize=lambda weights: mx.fake_quantize(weights, 0)):
    return [ops.Dot()(x, quantize(gaussian(x.lens[1], n))) + gaussian(n) for n in widths]


def products(target, results):
    kernels = [value.op for value in fuse_for(module_of(*results), get_target(target)).values]
    inside = [x for kernel in kernels if isinstance(kernel, ops.KernelCall) for x in kernel.module.values]
    return [x.lens[1] for x in inside if isinstance(x.op, ops.Dot | ops.QuantDot)]


@on_every_target
@pytest.mark.parametrize(("k", "activations"), [(64, False), (64, True), (45, False)])
def test_mxfp4_weights_are_joined(target, k, activations):
    x = tensor("x", "float", 5, k)
    results = projections(mx.fake_quantize(x, 1) if activations else x, [24, 7, 9])
    assert products(target, results) == [40]
    assert_matches_reference(target, *results)


def test_the_joined_product_names_every_node():
    x, results = mx.fake_quantize(tensor("x", "float", 5, 64), 1), []
    for name, n in ("q", 8), ("k, v", 16):
        with originating(name):
            results += projections(x, [n])
    module, target = module_of(*results), get_target("gfx950")
    assert native_nodes(module, target) == {"q", "k, v"}
    assert ("q", "k, v") in [launch.origins for launch in compile_module(module, target).launches]


def test_weights_that_are_made_in_different_ways_stay_apart():
    x = tensor("x", "float", 5, 64)
    results = projections(x, [24]) + projections(
        x, [8], lambda weights: mx.fake_quantize(weights, 0, ElementType.E4M3FN)
    )
    assert sorted(products("cpu", results)) == [8, 24]
    assert_matches_reference("cpu", *results)


def random_parts(rng):
    parts = [gaussian(rng.choice([1, 2, 4]), 4, 2) for _ in range(2)]
    steps = [
        ops.Neg(),
        lambda x: x.transpose((*range(1, x.rank), 0)),
        lambda x: x.reshape((-1, x.lens[-1])),
        lambda x: x.reshape((x.lens[0], 1, -1)),
        lambda x: x.broadcast_to((2, *x.lens)),
        lambda x: x.slice(0, 0, 1),
        lambda x: x.slice(1, 0, 1),
        lambda x: x * gaussian(x.lens[-1]),
    ]
    for step in rng.choice(steps, 3):
        parts = list(map(step, parts))
    return parts


def test_joining_is_concatenating_or_is_declined():
    cases = [random_parts(np.random.default_rng(seed)) for seed in range(200)]
    tried = [(joined(parts, axis), parts, axis) for parts in cases for axis in range(parts[0].rank)]
    accepted = [case for case in tried if case[0]]
    assert len(tried) > len(accepted) > 100
    for whole, parts, axis in accepted:
        np.testing.assert_array_equal(*reference.evaluate([whole]), np.concatenate(reference.evaluate(parts), axis))


@on_every_target
@pytest.mark.parametrize("quantize", [lambda weights: weights, lambda weights: mx.fake_quantize(weights, 0)])
def test_gate_and_up_projections_are_joined(target, quantize):
    x = tensor("x", "float", 5, 64)
    gate, up = (ops.Dot()(x, quantize(literal(gaussian(64, 40).op.data * gain))) for gain in (0.1, -0.3))
    gated = gate * ops.Sigmoid()(gate) * up
    assert products(target, [gated]) == [80]
    assert_matches_reference(target, gated)


def test_products_whose_arithmetic_does_not_meet_keep_their_epilogues():
    first, second = projections(tensor("x", "float", 5, 64), [24, 8])
    assert products("cpu", [ops.Relu()(first), ops.Tanh()(second)]) == [24, 8]
