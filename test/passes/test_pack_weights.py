"""Packing changes how weights are stored, and never what they are."""

import numpy as np
import pytest

from nibble.compilation import stages
from nibble.graph import ops, reference
from nibble.passes.pack_weights import pack_weights
from nibble.targets import get_target
from support.quantized import int4_weights, mxfp4_weights, uint4_weights
from support.running import module_of, tensor


def product_with(weights):
    return module_of(ops.Dot()(tensor("a", "half", 3, weights.lens[0]), weights))


@pytest.mark.parametrize(
    "weights",
    [int4_weights("half", 72, 5), uint4_weights("half", 72, 5, block=128), mxfp4_weights("half", 72, 6, False)],
    ids=["signed bytes", "padded rows", "pairs along n"],
)
def test_packed_weights_keep_their_values_and_are_widened_in_registers(weights):
    [product] = pack_weights(module := product_with(weights)).outputs
    assert product.inputs[1] is not weights
    np.testing.assert_array_equal(*reference.evaluate([product.inputs[1], weights]))
    assert "nvidia.widening" in stages.emit(module, get_target("sm_90"), "kernel")


@pytest.mark.parametrize(
    "weights",
    [int4_weights("half", 64, 8, levels=17), int4_weights("half", 64, 8, block=16), uint4_weights("half", 64, 8)],
    ids=["17 levels", "blocks of 16", "packed already"],
)
def test_other_weights_are_left(weights):
    module = product_with(weights)
    assert sorted(x.op.name for x in pack_weights(module).values) == sorted(x.op.name for x in module.values)
