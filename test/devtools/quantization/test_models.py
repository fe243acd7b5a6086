"""`quantize_mxfp4` on small models."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import nibble
from nibble.devtools.quantization import files
from nibble.frontends.onnx.model import load
from nibble.graph import ops
from support import running
from support.microscaling import E4M3, FP4, rounded
from support.onnx_graphs import compiled, gaussian, run, run_onnxruntime, with_weights, written
from support.running import assert_close, on_every_target


def weights_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def with_rounded(model, **axes):
    """The float model with these weights rounded by the floor rule."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in copy.graph.initializer:
        if tensor.name in axes:
            array = numpy_helper.to_array(tensor)
            tensor.raw_data = rounded(array, axes[tensor.name]).astype(array.dtype).tobytes()
    return copy


def network():
    """Of an old opset, so that its nodes must be converted."""
    return with_weights(
        """net (float[batch, 3, 64] x) => (float[batch, 3, 10] y) {
            [up] a = MatMul(x, w_up)
            [gate] b = MatMul(x, w_gate)
            c = Softmax<axis = 1>(a)
            mean = ReduceMean<axes = [2]>(b)
            d = Sub(b, mean)
            e = Mul(c, d)
            f = Mul(e, gain)
            [down] y = MatMul(f, w_down)
        }""",
        opset=11,
        w_up=(64, 96),
        w_gate=(64, 96),
        gain=(96,),
        w_down=(96, 10),
    )


def correlated(count, seed=0):
    return {"x": gaussian(count, 3, 6, seed=seed) @ gaussian(6, 64, seed=99) / 10}


def evaluated(model, inputs):
    """By ONNX's own reference, after its strictest check."""
    onnx.checker.check_model(model, full_check=True)
    [result] = ReferenceEvaluator(model).run(None, inputs)
    return result


def exemptions(model, **options):
    return {layer.name: layer.exemption for layer in nibble.quantize_mxfp4(model, **options).report.layers}


def test_the_output_is_standard_onnx_with_packed_weights():
    model, inputs = network(), {"x": gaussian(2, 3, 64)}
    result = nibble.quantize_mxfp4(model, method="floor")
    assert model == network()
    assert {node.domain for node in result.model.graph.node} == {""}
    assert result.model.graph.input == model.graph.input
    stored = {tensor.name: (tensor.data_type, len(tensor.raw_data)) for tensor in result.model.graph.initializer}
    assert stored.pop("w_up/elements") == (TensorProto.FLOAT4E2M1, 64 * 96 // 2)
    assert stored.pop("w_up/scales") == (TensorProto.FLOAT8E8M0, 64 * 96 // 32)
    assert [name for name, (type, _) in stored.items() if type == TensorProto.FLOAT] == ["gain"]

    [right] = run_onnxruntime(with_rounded(model, w_up=0, w_gate=0, w_down=0), inputs)
    assert_close(evaluated(result.model, inputs), right)
    assert_close(*run(result.model, inputs), right)


@pytest.mark.parametrize("method", ["floor", "least-error", "gptq"])
@pytest.mark.parametrize("activations", [None, "fp4", "fp8"])
def test_onnx_s_reference_gives_our_values(method, activations):
    calibration, inputs = [correlated(8)] * (method == "gptq"), correlated(2, seed=1)
    model = nibble.quantize_mxfp4(network(), method=method, activations=activations, calibration=calibration).model
    assert_close(*run(model, inputs), evaluated(model, inputs))


@on_every_target
@pytest.mark.parametrize(("activations", "element"), [(None, None), ("fp4", FP4), ("fp8", E4M3)])
def test_a_ragged_layer_on_every_target(target, activations, element):
    model = with_weights("g (float[2, 3, 71] x) => (float[2, 3, 9] y) { y = MatMul(x, w) }", w=(71, 9))
    x = gaussian(2, 3, 71)
    x[0, 1], x[1, 2, 40] = 0, np.inf if element else 1
    quantized = nibble.quantize_mxfp4(model, method="floor", activations=activations).model
    [y] = running.run(load(quantized).module(), target, {"x": x})
    assert_close(y, (rounded(x, 2, element) if element else x) @ rounded(weights_of(model)["w"], 0))


@pytest.mark.parametrize("activations", ["fp4", "fp8"])
def test_the_scales_of_activations_are_read_back_as_the_graph_s_own(activations):
    module = load(nibble.quantize_mxfp4(network(), activations=activations).model).module()
    assert sum(isinstance(value.op, ops.MxScale) for value in module.values) == 2  # Two layers share one.


PRODUCTS = {  # The node, then the lengths of the activations and the weights, and the axis of each that is summed over.
    "gemm": ("y = Gemm<alpha = 2.0>(x, w)", (3, 40), (40, 5), 1, 0),
    "transposed gemm": ("y = Gemm<transA = 1, transB = 1>(x, w)", (40, 3), (5, 40), 0, 1),
    "vector": ("y = MatMul(x, w)", (40,), (40, 5), 0, 0),
    "batch of weights": ("y = MatMul(x, w)", (2, 3, 40), (2, 40, 5), 2, 1),
    "transposed weights": ("t = Transpose(w) u = Identity(t) y = MatMul(x, u)", (3, 40), (5, 40), 1, 1),
    "permuted weights": ("t = Transpose<perm = [1, 2, 0]>(w) y = MatMul(x, t)", (2, 3, 40), (5, 2, 40), 2, 2),
    "convolution": ("y = Conv<pads = [1, 1, 1, 1]>(x, w)", (1, 40, 4, 5), (6, 40, 2, 3), 1, 1),
    "grouped convolution": ("y = Conv<group = 2>(x, w)", (2, 64, 5), (6, 32, 3), 1, 1),
}


def one_product(text, x_lens, w_lens):
    y_lens = ", ".join("?" * len(x_lens))
    return with_weights(f"g (float{list(x_lens)} x) => (float[{y_lens}] y) {{ {text} }}", w=w_lens)


@pytest.mark.parametrize("name", PRODUCTS)
def test_blocks_run_along_the_sum(name):
    text, x_lens, w_lens, x_axis, w_axis = PRODUCTS[name]
    model, x = one_product(text, x_lens, w_lens), gaussian(*x_lens)
    quantized = nibble.quantize_mxfp4(model, method="floor", activations="fp4").model
    [right] = run_onnxruntime(with_rounded(model, w=w_axis), {"x": rounded(x, x_axis)})
    assert_close(evaluated(quantized, {"x": x}), right)
    assert_close(*run(quantized, {"x": x}), right)


@pytest.mark.parametrize("name", ["transposed gemm", "permuted weights", "grouped convolution"])
def test_calibration_sees_what_is_summed(name):
    """Only input 7 is ever on, so only its weights count."""
    text, x_lens, w_lens, x_axis, w_axis = PRODUCTS[name]
    model, x = one_product(text, x_lens, w_lens), gaussian(*x_lens)
    np.moveaxis(x, x_axis, 0)[np.arange(x_lens[x_axis]) % w_lens[w_axis] != 7] = 0
    [outcome] = nibble.quantize_mxfp4(model, method="floor", calibration={"x": x}).report.outcomes
    w = weights_of(model)["w"]
    used, change = w.take(7, w_axis), (rounded(w, w_axis) - w).take(7, w_axis)
    assert outcome.output_error == pytest.approx(np.linalg.norm(change) / np.linalg.norm(used), 1e-4)


def test_fused_attention():
    text = """g (float[1, 4, 32] x) => (float[1, 4, 32] y) { y = com.microsoft.Attention<num_heads = 2>(x, w, b) }"""
    model = with_weights(text, 12, ', "com.microsoft": 1', w=(32, 96), b=(96,))
    inputs = {"x": gaussian(1, 4, 32) / 4}
    quantized = nibble.quantize_mxfp4(model, method="floor").model
    assert_close(*run(quantized, inputs), *run_onnxruntime(with_rounded(model, w=0), inputs))


@pytest.mark.parametrize("activations", [None, "fp4"])
def test_a_half_model_stays_one(activations):
    text = "g (float16[3, 64] x) => (float16[3, 8] y) { y = MatMul(x, w) }"
    model, inputs = with_weights(text, dtype=np.float16, w=(64, 8)), {"x": gaussian(3, 64).astype(np.float16)}
    result = nibble.quantize_mxfp4(model, activations=activations, target="gfx950")
    assert_close(*run(result.model, inputs, "gfx950"), evaluated(result.model, inputs))
    assert result.report.layers[0].native == bool(activations)


def test_weights_in_constant_nodes_and_functions():
    model = written(
        """g (float[2, 64] x) => (float[2, 20] y) { y = mine.Linear(x) }
        <domain: "mine", opset_import: ["": 18]>
        Linear (x) => (y) { w = Constant<value = float[1] {0}>() y = MatMul(x, w) }""",
        imports=', "mine": 1',
    )
    x, w = gaussian(2, 64), gaussian(64, 20, seed=1)
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(w))
    result = nibble.quantize_mxfp4(model, method="floor")
    assert_close(evaluated(result.model, {"x": x}), x @ rounded(w, 0))
    assert result.report.bytes_after == w.size * 4.25 / 8


def test_shared_weights_are_stored_once_and_new_names_are_fresh():
    text = "g (float[2, 64] x) => (float[2, 64] y) { a = MatMul(x, w) v = Identity(w) y = MatMul(a, v) }"
    model, x = with_weights(text, w=(64, 64)), gaussian(2, 64)
    model.graph.node[0].output[0] = model.graph.node[2].input[0] = "w/elements"
    result, w = nibble.quantize_mxfp4(model, method="floor"), rounded(weights_of(model)["w"], 0)
    assert_close(evaluated(result.model, {"x": x}), x @ w @ w)
    assert (result.report.bytes_after, result.report.bits_per_value) == (w.size * 4.25 / 8, 4.25)


def test_patterns_match_the_names_of_nodes_and_of_weights():
    assert exemptions(network(), exclude="w_g") == {"up": "", "gate": "excluded", "down": ""}
    found = exemptions(network(), include=["?p", "d*n"], exclude=["down"])
    assert found == {"up": "", "gate": "not included", "down": "excluded"}
    model = nibble.quantize_mxfp4(network(), exclude="gate").model
    np.testing.assert_array_equal(weights_of(model)["w_gate"], weights_of(network())["w_gate"])


def test_layers_that_would_not_gain_are_left_unless_they_are_included():
    model = with_weights(
        """g (int64[3] ids) => (float[3, 50] y) {
            x = Gather(table, ids)
            [down] a = MatMul(x, narrow)
            [up] b = MatMul(a, wide)
            [spoilt] c = MatMul(b, infinite)
            t = Transpose(table)
            [head] y = MatMul(c, t)
        }""",
        table=(50, 32),
        narrow=(32, 8),
        wide=(8, 32),
    )
    model.graph.initializer.append(numpy_helper.from_array(np.full((32, 32), np.inf, np.float32), "infinite"))
    unfit = {"down": "", "spoilt": "its weights are not all finite"}
    assert exemptions(model) == unfit | {"up": "less than a block of 32 inputs", "head": "its weights have another use"}
    assert exemptions(model, include="*") == unfit | {"up": "", "head": ""}
    assert weights_of(nibble.quantize_mxfp4(model, include="head").model).keys() >= {"table", "table/elements"}


def test_the_report_s_errors_are_the_real_ones():
    model = with_weights("g (float[batch, 3, 64] x) => (float[batch, 3, 16] y) { y = MatMul(x, w) }", w=(64, 16))
    batches, w, errors = [correlated(8), correlated(2, seed=1), correlated(8, seed=2)], weights_of(model)["w"], {}
    x = np.concatenate([batch["x"] for batch in batches])
    for method in ("floor", "least-error", "gptq"):
        result = nibble.quantize_mxfp4(model, method=method, calibration=iter(batches))
        [outcome] = result.report.outcomes
        change = evaluated(result.model, {"x": np.eye(66, 64, dtype=np.float32).reshape(22, 3, 64)}).reshape(66, 16)
        change = change[:64] - w
        assert outcome.weight_error == pytest.approx(np.linalg.norm(change) / np.linalg.norm(w), 1e-4)
        assert outcome.output_error == pytest.approx(np.linalg.norm(x @ change) / np.linalg.norm(x @ w), 1e-3)
        errors[method] = outcome.output_error
    assert errors["gptq"] < errors["floor"] / 2


def test_a_long_batch_is_cut_to_the_model_s_own():
    model = with_weights("g (float[2, 3, 64] x) => (float[2, 3, 16] y) { y = MatMul(x, w) }", w=(64, 16))
    x = correlated(6)["x"]
    whole, parts = [{"x": x}], [{"x": part} for part in np.split(x, 3)]
    assert (
        nibble.quantize_mxfp4(model, calibration=whole).model == nibble.quantize_mxfp4(model, calibration=parts).model
    )


@pytest.mark.parametrize(
    ("target", "activations", "native"),
    [("gfx950", "fp4", True), ("gfx950", None, False), ("sm_90", "fp4", False), ("cpu", "fp4", False)],
)
def test_the_report_says_which_products_are_native(target, activations, native):
    report = nibble.quantize_mxfp4(network(), activations=activations, exclude="down", target=target).report
    assert [layer.native for layer in report.layers] == [native, native, False]


def test_a_model_whose_shapes_depend_on_its_inputs():
    text = "g (float[128] x, int64[2] lens) => (float[?, 8] y) { a = Reshape(x, lens) y = MatMul(a, w) }"
    inputs = {"x": gaussian(128), "lens": np.array([2, 64])}
    result = nibble.quantize_mxfp4(
        with_weights(text, w=(64, 8)), activations="fp4", calibration=inputs, target="gfx950"
    )
    assert result.report.layers[0].native is None
    assert_close(np.asarray(*compiled(result.model).run(inputs)), evaluated(result.model, inputs))


def test_external_data_is_read_and_a_large_model_gets_its_own(tmp_path, monkeypatch):
    inputs, inside = correlated(1), nibble.quantize_mxfp4(network(), exclude="gate").model
    onnx.save(network(), tmp_path / "float.onnx", save_as_external_data=True, size_threshold=0)
    monkeypatch.setattr(files, "MOST_BYTES_INSIDE", 1000)
    (folder := tmp_path / "elsewhere").mkdir()
    nibble.quantize_mxfp4(tmp_path / "float.onnx", folder / "mx.onnx", exclude="gate")
    assert (folder / "mx.onnx").stat().st_size < 4000 < (folder / "mx.onnx.data").stat().st_size
    np.testing.assert_array_equal(evaluated(onnx.load(folder / "mx.onnx"), inputs), evaluated(inside, inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "method must be one of floor, least-error, gptq, not 'best'"),
        ({"method": "gptq"}, "gptq needs calibration inputs"),
        ({"activations": True}, "activations must be one of fp4, fp8, not True"),
        ({"include": "gain"}, "the pattern 'gain' matches no layer; the first is \"up\""),
        ({"exclude": "*"}, "every layer is left out"),
        ({"calibration": [correlated(1), {"y": 1}]}, r"batch 2: it must map each of the inputs \['x'\]"),
        ({"calibration": gaussian(1, 3, 64)}, "batch 1: it must map"),
        ({"calibration": {"x": gaussian(3, 64)}}, r"must have shape \['batch', 3, 64\], not \[3, 64\]"),
        ({"calibration": {"x": gaussian(0, 3, 64)}}, "input 'x' is empty"),
        ({"calibration": {"x": np.ones((8, 3, 64))}}, "must hold float32, not float64"),
        ({"calibration": {"x": gaussian(8, 3, 64) * np.inf}}, 'make "x" NaN or infinite'),
    ],
)
def test_refusals(options, message):
    with pytest.raises(nibble.Error, match=message):
        nibble.quantize_mxfp4(network(), **options)


def test_a_quantised_model_has_nothing_left_to_quantise():
    with pytest.raises(nibble.Error, match="nothing to quantise"):
        nibble.quantize_mxfp4(nibble.quantize_mxfp4(network()).model)


def test_onnx_runtime_s_operators_in_the_standard_s_domain_stay_as_they_are():
    text = "g (float[2, 64] x) => (float[2, 8] y) { a = SimplifiedLayerNormalization(x, gain) y = MatMul(a, w) }"
    model, inputs = with_weights(text, opset=14, gain=(64,), w=(64, 8)), {"x": gaussian(2, 64)}
    quantized = nibble.quantize_mxfp4(model).model
    assert [(entry.domain, entry.version) for entry in quantized.opset_import] == [("", 24)]
    assert_close(*run(quantized, inputs), *run_onnxruntime(with_rounded(model, w=0), inputs))


def test_a_name_that_is_not_utf_8_is_refused():
    with pytest.raises(nibble.Error, match="only if its names are UTF-8"):
        nibble.quantize_mxfp4(network().SerializeToString().replace(b"w_up", b"w\xffup"))
