"""gfx90a's MFMA flushes 16-bit subnormals. Narrower floats reach it as normal numbers, so they lose nothing."""

import numpy as np
import pytest

from nibble.graph import ElementType, ops
from support.amd import CHIPS, product, scaled_product
from support.running import assert_matches_reference, module_of, run, tensor


@pytest.mark.parametrize("chip", CHIPS)
def test_subnormal_f16_operands_count_as_zero_only_on_gfx90a(chip):
    inputs = {"a": np.full((16, 32), 2.0**-15, "f2"), "b": np.ones((16, 32), "f2")}
    [result] = run(module_of(product("half", 16, 16, 32)), chip, inputs)
    np.testing.assert_array_equal(result, 0 if chip == "gfx90a" else 2.0**-10)


@pytest.mark.parametrize("type", ["fp8e4m3fn", "fp8e5m2", "fp8e4m3fnuz", "fp8e5m2fnuz"])
def test_gfx90a_keeps_subnormal_fp8(type):
    tiny = np.resize(np.arange(1, 4, dtype="u1"), (16, 32)).view(ElementType.parse(type).dtype)
    assert_matches_reference("gfx90a", product(type, 16, 16, 32), a=tiny, b=tiny)


@pytest.mark.parametrize("type", ["fp4x2", "fp8e4m3fn"])
def test_gfx90a_keeps_subnormal_mx_elements_under_a_small_scale(type):
    result, given = scaled_product(type, "fp4x2", 16, 16, 64)
    halves = np.full((16, 32), 0x11, "u1")
    a = halves if type == "fp4x2" else np.ones((16, 64), "u1").view(ElementType.E4M3FN.dtype)
    given["a_scale"] = np.full((16, 2), 2.0**-100).astype(ElementType.E8M0.dtype)
    assert_matches_reference("gfx90a", result, a=a, b=halves, **given)


@pytest.mark.parametrize("chip", CHIPS)
def test_attention_counts_many_keys_whose_weights_are_subnormal_in_f16(chip):
    """One key leads by 10, and the others together hold a sixth of the weight."""
    q, k, v = tensor("q", "half", 1, 16, 16), tensor("k", "half", 1, 16, 4096), tensor("v", "half", 1, 4096, 16)
    keys = np.zeros(k.lens, "f2")
    keys[0, 0, 0] = 10
    output = ops.Dot()(ops.Softmax(2)(ops.Dot()(q, k)), v)
    assert_matches_reference(chip, output, q=np.ones(q.lens, "f2"), k=keys, v=np.ones(v.lens, "f2"))
