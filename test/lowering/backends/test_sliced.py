"""Products with few results and a long K, whose threads each take slices of it."""

import pytest

from nibble.compilation import stages
from nibble.graph import ops
from nibble.targets import get_target
from support.quantized import uint4_weights
from support.running import assert_matches_reference, module_of, tensor


@pytest.mark.parametrize("target", ["gfx1100", "sm_90"])
def test_both_layouts_and_decoded_weights_at_ragged_edges(target):
    a = tensor("a", "float", 3, 601)
    products = [
        ops.Relu()(ops.Dot()(a, tensor("rows", "float", 5, 601).swapped)),
        ops.Dot()(tensor("columns", "float", 601, 2).swapped, tensor("b", "float", 601, 37)),
        ops.Dot()(tensor("row", "float", 1, 544), uint4_weights("float", 544, 6)),
    ]
    if target != "sm_90":  # A machine with that GPU may have no MLIR.
        assert stages.emit(module_of(*products), get_target(target), "kernel").count('"gpu.sliced"') == len(products)
    assert_matches_reference(target, *products)
