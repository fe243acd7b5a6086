"""Products with uint4 weights, which a few rows widen in registers and more rows in a panel."""

import numpy as np
import pytest

from nibble.compilation import stages
from nibble.graph import mx, ops
from nibble.targets import get_target
from support.quantized import uint4_weights
from support.running import assert_matches_reference, module_of, tensor


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v2"])
def test_few_rows_and_many_at_ragged_edges(target):
    shapes = [(1, 70, 96, 32, True), (7, 130, 384, 128, False), (23, 5, 320, 64, True)]
    products = [
        ops.Dot()(tensor(f"a{m}", "float", m, k), uint4_weights("float", k, n, *how)) for m, n, k, *how in shapes
    ]
    assert stages.emit(module_of(*products), get_target(target), "kernel").count('"cpu.uint4"') == len(products)
    assert_matches_reference(target, *products)


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v2"])
def test_rows_of_int8_are_multiplied_as_integers_without_overflow(target):
    scales = mx.repeat_blocks(tensor("scales", "float", 7, 3), 1, 192, 64)
    product = ops.Dot()(ops.DequantizeLinear()(tensor("a", "int8", 7, 192), scales), uint4_weights("float", 192, 70))
    assert 'load = "int8"' in stages.emit(module_of(product), get_target(target), "kernel")
    numbers = np.random.default_rng(0).integers(-128, 128, (7, 192), np.int8)
    numbers[:2] = [[-128], [127]]
    assert_matches_reference(target, product, a=numbers)
