"""Models as ONNX Runtime's optimiser and quantiser really save them, against ONNX Runtime running the same file."""

import re
from functools import cache

import numpy as np
import pytest
from onnx import AttributeProto, NodeProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import nibble
from nibble.frontends.onnx.binding import attribute_faults
from nibble.frontends.onnx.parser import find_parser
from nibble_runtime.devices.choice import announce_fallback
from support.onnx_graphs import assert_agrees, compiled, gaussian, graph_of, run, run_onnxruntime
from support.onnx_nodes import node, normal
from support.optimized import LEVELS, NETWORKS, network, operators, optimized, quantized

NCHWC = "com.microsoft.nchwc"


@cache
def host_block_size():
    """ONNX Runtime pads a single filter to one block. It is 1 on a machine for which it does not block."""
    model, _ = network("g (float[1, 3, 4, 4] x) => (y) { y = Conv(x, w) }", w=(1, 3, 1, 1))
    return optimized(model, "all").graph.initializer[0].dims[0]


needs_blocks = pytest.mark.skipif("host_block_size() == 1", reason="ONNX Runtime has no NCHWc kernels for this CPU")


def saved(model, level):
    model = optimized(model, level)
    helper.set_model_props(model, {"nchwc_block_size": str(host_block_size())})
    return model


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", NETWORKS)
def test_float_networks(name, level):
    model, inputs = NETWORKS[name]()
    assert_agrees(saved(model, level), inputs)


@pytest.mark.parametrize(("name", "target"), [("residual", "cpu"), ("mobile", "cpu"), ("mobile", "gfx950")])
def test_the_default_level_compiles(name, target):
    model, inputs = NETWORKS[name]()
    assert_agrees(saved(model, "all"), inputs, target)


QUANTIZED = [
    *((name, form) for name in ("residual", "mobile", "signal") for form in ("dynamic", "QDQ", "QOperator")),
    ("decoder", "QDQ"),
    ("transformer", "dynamic"),
    ("transformer", "QOperator"),
]


@pytest.mark.parametrize(("name", "form"), QUANTIZED)
def test_quantized_networks(name, form):
    model, inputs = NETWORKS[name]()
    model = quantized(model, inputs, form)
    for level in LEVELS:
        assert_agrees(saved(model, level), inputs)


@needs_blocks
def test_the_networks_reach_the_operators_that_they_are_for():
    found = {op for make in NETWORKS.values() for level in LEVELS for op in operators(optimized(make()[0], level))}
    blocked = {f"{NCHWC}::{schema.name}" for schema in get_all_operator_schema() if schema.domain == NCHWC}
    fused = {f"com.microsoft::{name}" for name in ("FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu")}
    assert found >= blocked | fused


def test_the_default_attributes_that_onnx_runtime_writes_out_are_accepted():
    for schema in get_all_operator_schema():
        if schema.domain.startswith("com.m") and (parser := find_parser(schema.domain, schema.name, 1)):
            defaults = (AttributeProto.FromString(given._default_value) for given in schema.attributes.values())
            named = NodeProto(attribute=[attribute for attribute in defaults if attribute.name])
            assert [fault for fault in attribute_faults(parser, named) if "required" not in fault] == [], schema.name


@needs_blocks
def test_an_unknown_block_size_is_this_cpu_s_and_that_is_said_once(capsys):
    announce_fallback.cache_clear()
    model, inputs = NETWORKS["residual"]()
    assert_agrees(optimized(model, "all"), inputs)
    [note] = capsys.readouterr().err.splitlines()
    assert re.search(rf"blocks of {host_block_size()} channels.* ORT_ENABLE_EXTENDED.* nchwc_block_size", note)


@needs_blocks
def test_padding_can_prove_the_block_size():
    model, inputs = NETWORKS["mobile"]()
    assert_agrees(optimized(model, "all"), inputs)


def blocked_by_hand(filters, block):
    """A convolution of 32 channels, with its filters in the order that MLAS has for this block size."""
    count = len(filters)
    padded = np.pad(filters, [(0, -count % block), (0, 0), (0, 0), (0, 0)])
    stored = padded.reshape(-1, block, 32 // block, block, 3, 2).transpose(0, 2, 4, 5, 3, 1).reshape(padded.shape)
    nodes = [
        helper.make_node("ReorderInput", ["x"], ["a"], domain=NCHWC),
        helper.make_node("Conv", ["a", "w"], ["b"], domain=NCHWC),
        helper.make_node("ReorderOutput", ["b"], ["y"], domain=NCHWC, channels=count),
    ]
    return graph_of(nodes, inputs := {"x": gaussian(1, 32, 4, 4)}, ["y"], {"w": stored}), inputs


@pytest.mark.parametrize("block", [8, 16])
def test_either_block_size_on_any_machine(block):
    model, inputs = blocked_by_hand(filters := gaussian(19, 32, 3, 2, seed=1) / 16, block)
    np.testing.assert_allclose(run(model, inputs), run_onnxruntime(*node("Conv", inputs["x"], filters)), 1e-5, 1e-5)
    helper.set_model_props(model, {"nchwc_block_size": str(24 - block)})
    with pytest.raises(nibble.Error, match=f"nchwc_block_size is '{24 - block}', but .* need {block}$"):
        compiled(model)


@pytest.mark.parametrize(
    ("domain", "op_type", "advice"),
    [("com.ms.internal.nhwc", "Resize", "ORT_ENABLE_EXTENDED"), ("com.microsoft", "QOrderedGelu", "use the QDQ model")],
)
def test_what_stays_tied_to_a_provider_says_how_to_save_the_model(domain, op_type, advice):
    with pytest.raises(nibble.Error, match=advice):
        compiled(node(op_type, normal(2), domain=domain)[0])
