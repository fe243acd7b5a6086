"""Kinds of fault that users of other compilers have reported, each on generated code."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import nibble
from support.onnx_graphs import assert_agrees, gaussian, graph_of, ints, one_node, run, written


@pytest.fixture(params=["ref", "cpu", "gfx950"])
def target(request):
    return request.param


def test_asymmetric_padding(target):
    model = written("""g (float[1, 2, 5, 6] x, float[3, 2, 2, 3] w) => (a, b, c, d) {
        a = Conv <pads = [0, 2, 1, 0], strides = [2, 1]> (x, w)
        b = Conv <auto_pad = "SAME_LOWER"> (x, w)
        c = AveragePool <kernel_shape = [3, 2], pads = [2, 0, 0, 1]> (x)
        d = MaxPool <kernel_shape = [2, 3], pads = [0, 0, 1, 2], strides = [2, 2], ceil_mode = 1> (x)
    }""")
    assert_agrees(model, {"x": gaussian(1, 2, 5, 6) - 2, "w": gaussian(3, 2, 2, 3)}, target)


def test_external_data_is_found_from_any_working_directory(target, tmp_path, monkeypatch):
    x, w = gaussian(2, 40), gaussian(40, 8, seed=1)
    model, inputs = one_node("MatMul", [x], [w])
    (tmp_path / "a model").mkdir()
    onnx.save(model, tmp_path / "a model" / "m.onnx", save_as_external_data=True, location="w é.bin", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    program = nibble.parse_onnx("a model/m.onnx")
    monkeypatch.chdir("/")
    program.compile(nibble.get_target(target))
    np.testing.assert_allclose(program.run(inputs)[0], x @ w, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_norms_of_narrow_floats_do_not_overflow(target, dtype):
    x, scale = (gaussian(2, 2, 64) * 3000).astype(dtype), np.ones(64, dtype)
    nodes = [
        helper.make_node("LayerNormalization", ["x", "scale"], ["layer"]),
        helper.make_node("RMSNormalization", ["x", "scale"], ["rms"]),
        helper.make_node("LpNormalization", ["x"], ["unit"]),
        helper.make_node("ReduceL2", ["x", "last"], ["length"]),
        helper.make_node("Abs", ["x"], ["magnitude"]),
        helper.make_node("ReduceMean", ["magnitude", "last"], ["mean"]),
    ]
    outputs = ["layer", "rms", "unit", "length", "mean"]
    model = graph_of(nodes, {"x": x}, outputs, {"scale": scale, "last": ints(-1)}, opset=23)
    exact = x.astype(np.float64)
    length, centred = np.linalg.norm(exact, axis=-1, keepdims=True), exact - exact.mean(-1, keepdims=True)
    wanted = [
        centred / centred.std(-1, keepdims=True),
        exact / length * 8,
        exact / length,
        length,
        abs(exact).mean(-1, keepdims=True),
    ]
    for got, right in zip(run(model, {"x": x}, target), wanted, strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(got.astype(np.float64), right, float(ml_dtypes.finfo(dtype).eps), 1e-6)


def test_initializers_listed_as_inputs_are_not_asked_for(target):
    model = written("""g (float[2] w, float[2, 2] x, int64[1] lens) => (y) <float[2] w = {1, 2}, int64[1] lens = {4}> {
        t = Mul(x, w)
        y = Reshape(t, lens)
    }""")
    assert nibble.parse_onnx_buffer(model.SerializeToString()).get_parameter_names() == ["x"]
    assert run(model, {"x": np.ones((2, 2), np.float32)}, target)[0].tolist() == [1, 2, 1, 2]


def test_any_characters_in_names(target):
    names = ["a.b", "a_b", "a/b:0", '%"x"\\', "@0", "0", "名前 =", "new\nline"]
    inputs = {name: gaussian(3, seed=seed) for seed, name in enumerate(names)}
    nodes = [helper.make_node("Sub", [a, b], [f"../{a}"], name=b) for a, b in zip(names, names[::-1], strict=True)]
    assert_agrees(graph_of(nodes, inputs, [f"../{name}" for name in names]), inputs, target)


def test_scalars_keep_rank_0(target):
    model = written("""g (float s, int64 i, bool c, float[3, 2] x) => (a, b, d, e) {
        a = Mul(s, s)
        b = Gather(x, i)
        d = Where(c, x, s)
        e = ReduceMax <keepdims = 0> (x)
    }""")
    inputs = {"s": np.array(1.5, np.float32), "i": np.array(-1), "c": np.array(False), "x": gaussian(3, 2)}
    assert_agrees(model, inputs, target)


def test_models_that_differ_only_in_weights_or_constants_share_no_results(target):
    x = gaussian(2, 8)
    for seed, alpha in [(1, 1.0), (2, 1.0), (2, 0.5)]:
        assert_agrees(*one_node("Gemm", [x], [gaussian(8, 8, seed=seed), np.float32(seed)], alpha=alpha), target)


def test_empty_tensors(target):
    model = written("""g (float[2, 0] e, float[0, 3] f, float[2, 3] x) => (a, b, c, d, g, h)
        <int64[1] one = {1}, int64[2] lens = {0, 7}> {
        a = MatMul(e, f)
        b = Concat <axis = 1> (e, x, e)
        c = ReduceSum(e, one)
        d = Softmax(f)
        g = Slice(x, one, one)
        h = Reshape <allowzero = 1> (e, lens)
    }""")
    assert_agrees(model, {"e": gaussian(2, 0), "f": gaussian(0, 3), "x": gaussian(2, 3)}, target)
