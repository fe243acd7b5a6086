"""Every element type through the provider, and the models that `nibble quantize` writes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import nibble
from nibble.frontends.onnx.types import CARRIERS, ELEMENT_TYPES, bit_width, numpy_type, type_name
from nibble.provider.values import OrtElementType, onnx_data_type
from support.onnx_graphs import gaussian, graph_of, run, with_weights
from support.sessions import session

pytestmark = pytest.mark.usefixtures("in_empty_folder")

TYPES = [*ELEMENT_TYPES, *CARRIERS]
NO_FALLBACK = {"session.disable_cpu_ep_fallback": "1"}
UNFOLDED = {"optimization.disable_specified_optimizers": "ConstantFolding"}


def test_the_table_has_each_of_onnxs_types_once():
    assert sorted(map(onnx_data_type, OrtElementType)) == sorted(TensorProto.DataType.values())
    assert onnx_data_type(len(OrtElementType)) == TensorProto.UNDEFINED


def telling_numbers(code):
    """Seven, to end within a byte. They are far apart, and so tell the type from others of its width."""
    dtype = numpy_type(code)
    if code == TensorProto.BOOL:
        return np.array([1, 0, 0, 1, 1, 0, 1], bool)
    info = (ml_dtypes.iinfo if "INT" in type_name(code) else ml_dtypes.finfo)(dtype)
    low, high = max(float(info.min), -(2.0**15)), min(float(info.max), 2.0**15)
    return np.array([high, low, 1, 1, high, 1, high]).astype(dtype)


def model_of(nodes, inputs, outputs, constants=None):
    model = graph_of(nodes, inputs, outputs, constants, opset=25)
    model.ir_version = 13
    return model


@pytest.mark.parametrize("code", TYPES, ids=type_name)
def test_a_constant_of_each_type(code):
    numbers, x = telling_numbers(code), np.ones(7, np.float32)
    nodes = [helper.make_node("Cast", ["c"], ["f"], to=TensorProto.FLOAT), helper.make_node("Mul", ["x", "f"], ["y"])]
    opened = session(model_of(nodes, {"x": x}, ["y"], {"c": numbers}), {"target": "ref"}, NO_FALLBACK | UNFOLDED)
    np.testing.assert_array_equal(opened.run(None, {"x": x})[0], numbers.astype(np.float32))


def cast_bytes(data, source, to, target):
    """The bytes of seven elements after a Cast. They are bound as raw memory, since NumPy lacks most of the types."""
    x, y = (helper.make_tensor_value_info(name, code, [7]) for name, code in (("x", source), ("y", to)))
    model = model_of([helper.make_node("Cast", ["x"], ["y"], to=to)], {}, [])
    model.graph.input.append(x)
    model.graph.output.append(y)
    opened = session(model, {"target": target}, NO_FALLBACK)
    given, result = np.frombuffer(data, np.uint8).copy(), np.zeros(-(-7 * bit_width(to) // 8), np.uint8)
    binding = opened.io_binding()
    binding.bind_input("x", "cpu", 0, source, [7], given.ctypes.data)
    binding.bind_output("y", "cpu", 0, to, [7], result.ctypes.data)
    opened.run_with_iobinding(binding)
    return result.tobytes()


@pytest.mark.parametrize("code", TYPES, ids=type_name)
def test_each_type_as_an_input_and_as_an_output(code):
    """Only for a type that the provider must unpack does it matter what runs the program."""
    numbers, target = telling_numbers(code), "cpu" if code in CARRIERS else "ref"
    other = TensorProto.DOUBLE if code == TensorProto.FLOAT else TensorProto.FLOAT
    packed, wide = numpy_helper.from_array(numbers).raw_data, numbers.astype(numpy_type(other)).tobytes()
    assert cast_bytes(packed, code, other, target) == wide
    assert cast_bytes(wide, other, code, target) == packed


LAYERS = {
    "matmul": ("g (T[batch, 70] x) => (T[batch, 24] y) { y = MatMul(x, w) }", (3, 70), {"w": (70, 24)}),
    "gemm": (
        "g (T[64, 3] x) => (T[3, 8] y) { h = Gemm<transA=1, transB=1>(x, w, b)  r = Relu(h)  y = MatMul(r, v) }",
        (64, 3),
        {"w": (32, 64), "b": (32,), "v": (32, 8)},
    ),
    "conv": ("g (T[1, 40, 4, 4] x) => (T[1, 6, 2, 2] y) { y = Conv(x, w) }", (1, 40, 4, 4), {"w": (6, 40, 3, 3)}),
}


def assert_runs_quantized(layer, activations, target, dtype):
    """The provider takes the whole model, and gives what the model gives without ONNX Runtime."""
    text, lens, weights = LAYERS[layer]
    name = type_name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    model = with_weights(text.replace("T[", f"{name}["), 22, dtype=dtype, **weights)
    nibble.quantize_mxfp4(model, "mx.onnx", activations=activations)
    inputs = {"x": gaussian(*lens).astype(dtype)}
    [got] = session("mx.onnx", {"target": target}, NO_FALLBACK).run(None, inputs)
    [wanted] = run(onnx.load("mx.onnx"), inputs)
    np.testing.assert_allclose(got, wanted, atol=4 * np.finfo(dtype).eps * np.abs(wanted).max(), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("activations", [None, "fp4", "fp8"])
@pytest.mark.parametrize("layer", LAYERS)
def test_what_quantize_writes_runs_in_the_provider(layer, activations, dtype):
    assert_runs_quantized(layer, activations, "ref", dtype)


@pytest.mark.parametrize(
    ("layer", "activations", "target", "dtype"),
    [("gemm", "fp8", "cpu", np.float16), ("conv", None, "cpu", np.float32), ("matmul", "fp4", "gfx950", np.float32)],
)
def test_what_quantize_writes_runs_as_machine_code(layer, activations, target, dtype):
    assert_runs_quantized(layer, activations, target, dtype)
