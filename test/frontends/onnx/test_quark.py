"""Quark's MX operator."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import nibble
from nibble.frontends.onnx.model import load
from support.onnx_graphs import gaussian, graph_of, run


def quantize(source, result, axis, op_type="MXQuantizeDequantize", domain="com.amd.quark", **changes):
    attributes = {"axis": axis, "block_size": 32, "element_dtype": "fp4_e2m1", "rounding_mode": 2} | changes
    return helper.make_node(op_type, [source], [result], domain=domain, **attributes)


def rounded(x, axis):
    """The OCP rule, one block at a time."""
    blocks = []
    for block in np.split(x, range(32, x.shape[axis], 32), axis):
        scale = 2 ** (np.floor(np.log2(abs(block).max(axis, keepdims=True))) - 2)
        blocks.append(np.clip(block / scale, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scale)
    return np.concatenate(blocks, axis)


@pytest.mark.parametrize("op_type", ["MXQuantizeDequantize", "MXFixNeuron"])
@pytest.mark.parametrize("domain", ["com.amd.quark", ""])
@pytest.mark.parametrize("axis", [0, -1])
def test_each_spelling_on_ragged_blocks(op_type, domain, axis):
    inputs = {"x": gaussian(35, 71)}
    [y] = run(graph_of([quantize("x", "y", axis, op_type, domain)], inputs, ["y"]), inputs)
    np.testing.assert_array_equal(y, rounded(inputs["x"], axis))


@pytest.mark.parametrize("target", ["ref", "cpu", "gfx950"])
def test_a_product_over_a_ragged_block(target):
    inputs, weights = {"x": gaussian(3, 71)}, {"w": gaussian(5, 71, seed=1)}
    nodes = [quantize("x", "a", 1), quantize("w", "b", 1), helper.make_node("Gemm", ["a", "b"], ["y"], transB=1)]
    [y] = run(graph_of(nodes, inputs, ["y"], weights), inputs, target)
    np.testing.assert_allclose(y, rounded(inputs["x"], 1) @ rounded(weights["w"], 1).T, atol=1e-5)


def test_an_infinity_passes_through_alone_but_spoils_its_block_in_a_product():
    inputs = {"x": np.ones((32, 2), np.float32)}
    inputs["x"][5, 0] = np.inf
    nodes = [
        quantize("x", "q", 0),
        helper.make_node("Transpose", ["q"], ["t"]),
        helper.make_node("MatMul", ["t", "w"], ["y"]),
    ]
    q, y = run(graph_of(nodes, inputs, ["q", "y"], {"w": np.ones((32, 1), np.float32)}), inputs)
    np.testing.assert_array_equal(q, inputs["x"])
    np.testing.assert_array_equal(y, [[np.nan], [32]])


@pytest.mark.parametrize("change", [{"block_size": 16}, {"element_dtype": "int8"}, {"rounding_mode": 0}])
def test_other_formats_are_refused_by_name(change):
    with pytest.raises(nibble.Error, match=f"{next(iter(change))}=.* is not supported"):
        load(graph_of([quantize("x", "y", 0, **change)], {"x": gaussian(32)}, ["y"]))
