"""`nibble verify` on MiniLM, where one flipped rounding has six layers to grow in."""

import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx.helper import make_node, make_opsetid

from support.command_line import succeed

pytestmark = pytest.mark.models

QUARK = "com.amd.quark"
MXFP4 = {"block_size": 32, "element_dtype": "fp4_e2m1", "rounding_mode": 2}


@pytest.fixture(scope="module")
def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def quantized(model):
    """Both operands of every product with weights become MXFP4, in blocks along the sum."""
    weights, nodes = {tensor.name for tensor in model.graph.initializer}, []
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights:
            for place, axis in enumerate([-1, 0]):
                name = f"{node.name}/quantized{place}"
                inputs = [node.input[place]]
                nodes.append(make_node("MXQuantizeDequantize", inputs, [name], name, domain=QUARK, axis=axis, **MXFP4))
                node.input[place] = name
        nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.opset_import.append(make_opsetid(QUARK, 1))
    return model


def test_the_float_model_agrees_with_onnx_runtime(minilm):
    options = ["--dim-param", "@sequence_length", 128, "--against", "onnxruntime", "--rms-tol", 1e-5]
    print(succeed("verify", minilm, "--cpu", *options).text)


@pytest.mark.parametrize(("target", "tokens"), [("cpu", 128), ("gfx950", 16)])
def test_the_mxfp4_model_passes(minilm, target, tokens):
    onnx.save(quantized(onnx.load(minilm)), "mx.onnx")
    report = succeed("verify", "mx.onnx", "--target", target, "--dim-param", "@sequence_length", tokens).text
    print(report)
    assert "the program holds fp4x2" in report
