"""The provider, in real sessions of ONNX Runtime."""

import gc
import os
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nibble
import nibble.provider
import nibble_runtime.saved
from nibble.provider import plugin
from support.command_line import refusal, succeed
from support.onnx_graphs import gaussian, ints, run_onnxruntime
from support.samples import WEIGHTS, dense, dense_model, onnx_model, search_inputs, searching_model
from support.sessions import placement, session

pytestmark = pytest.mark.usefixtures("in_empty_folder")

X = gaussian(1, 8)
CONTEXT = {"ep.context_enable": "1"}


def split_model():
    """Nibble has no Normalizer. The last node reads from both sides of it."""
    graph = """g (float[batch, 8] x) => (float[batch, 16] y, float[batch, 16] n) {
        p = MatMul(x, w)  n = ai.onnx.ml.Normalizer<norm="L1">(p)  y = Mul(p, n) }"""
    model = onnx_model(graph, w=WEIGHTS)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


def assert_matches(opened, model, inputs):
    for got, wanted in zip(opened.run(None, inputs), run_onnxruntime(model, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, strict=True)


def test_one_call_registers_the_provider(model):
    opened = onnxruntime.InferenceSession(model, providers=[nibble.provider.register()])
    assert opened.get_providers()[0] == nibble.provider.register() == "NibbleExecutionProvider"
    for size in (1, 3, 0):
        np.testing.assert_allclose(opened.run(None, {"x": (x := gaussian(size, 8))})[0], dense(x), atol=1e-5)


def test_the_provider_can_be_chosen_as_a_device(model):
    name, options = nibble.provider.register(), onnxruntime.SessionOptions()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
    options.add_provider_for_devices(devices, {"target": "ref"})
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    assert_matches(onnxruntime.InferenceSession(model, options), dense_model(), {"x": X})


def test_a_model_with_an_unsupported_node_is_split_and_matches(caplog):
    caplog.set_level("INFO", "nibble.provider")
    opened = session(split_model(), {"target": "ref"}, profiled=True)
    assert_matches(opened, split_model(), {"x": gaussian(2, 8)})
    assert placement(opened) == ["Nibble", "Normalizer", "Nibble"]
    assert "leaving node '/Normalizer' (Normalizer)" in caplog.text


def test_attention_and_skip_layer_normalization_are_claimed():
    graph = """g (float[2, 5, 8] x, int32[2] lengths) => (float[2, 5, 8] y) {
        a = com.microsoft.Attention<num_heads=2>(x, w, bias, lengths)
        y = com.microsoft.SkipLayerNormalization(a, x, gain, shift) }"""
    model = onnx_model(graph, w=gaussian(8, 24) / 3, bias=gaussian(24), gain=gaussian(8), shift=gaussian(8, seed=1))
    model.opset_import.add(domain="com.microsoft", version=1)
    opened = session(model, {"target": "ref"}, profiled=True)
    assert_matches(opened, model, {"x": gaussian(2, 5, 8), "lengths": np.int32([5, 3])})
    assert placement(opened) == ["Nibble"]


@pytest.mark.parametrize(
    ("body", "placed"),
    [
        ("n = Neg(x)  i = NonZero(n)  y = Cast<to=1>(i)", ["Nibble"]),
        ("r = ReduceMax<keepdims=0>(x)  i = Cast<to=7>(r)  z = Sub(i, i)  y = CumSum(x, z)", ["Nibble", "CumSum"]),
        ("r = RandomUniformLike(x)  f = Floor(r)  y = Add(x, f)", ["RandomUniformLike", "Nibble"]),
        ("s = Cast<to=8>(x)  t = Transpose(s)  y = CastLike(t, x)", ["Cast", "Transpose", "Cast"]),
        ("s = SequenceConstruct(x, x)  y = ConcatFromSequence<axis=0>(s)", ["SequenceConstruct", "ConcatFromSequence"]),
        ("n = Shape(x)  c = ConstantOfShape<value=float[1] {2}>(n)  y = Mul(x, c)", ["Nibble"]),
        ("y = LeakyRelu<alpha=0.3>(x)", ["Nibble"]),
        ('y = Einsum<equation="ij,kj->ik">(x, x)', ["Nibble"]),
        (
            """n = Neg(x)  t = ReduceSum<keepdims=0>(x)  c = Cast<to=9>(t)
            b = If<then_branch=p () => (float q) { q = Abs(n) }, else_branch=r () => (float s) { s = Neg(n) }>(c)
            y = Add(b, n)""",
            ["Nibble"],
        ),
        (
            """t = ReduceSum<keepdims=0>(x)  c = Cast<to=9>(t)
            y = If<then_branch=p () => (float q) { r = RandomUniformLike(x)  q = Floor(r) },
                   else_branch=r () => (float s) { s = Neg(x) }>(c)""",
            ["Nibble", "If", "RandomUniformLike", "Floor"],
        ),
    ],
)
def test_what_is_claimed(body, placed):
    model = onnx_model(f"g (float[batch, 8] x) => (float[a, b] y) {{ {body} }}")
    opened = session(model, {"target": "ref"}, profiled=True)
    assert_matches(opened, model, {"x": gaussian(2, 8)})
    assert placement(opened) == placed


def test_a_length_from_data_is_left_if_its_partition_is_not_symbolic():
    model = onnx_model("g (float[n] x, float[] u) => (int64[1, k] i, float[] y) { i = NonZero(x)  y = Add(x, u) }")
    opened = session(model, {"target": "ref"}, profiled=True)
    assert_matches(opened, model, {"x": gaussian(3), "u": gaussian(2, 3)})
    assert sorted(placement(opened)) == ["Nibble", "NonZero"]


def test_one_program_takes_every_size_and_so_does_its_context(compilations, capfd):
    model = searching_model()
    first = session(model, {}, CONTEXT | {"ep.context_file_path": "ctx.onnx"}, profiled=True)
    compilations.clear()
    for opened, length in product([first, session("ctx.onnx")], [300, 0, 1, 7]):
        assert_matches(opened, model, search_inputs(length))
    assert (set(placement(first)), compilations) == ({"Nibble"}, [])
    assert "has to compile" not in capfd.readouterr().err


def test_inputs_that_the_program_cannot_take_are_compiled_from_the_weights_on_disk(capfd):
    """The symbolic program takes the two lengths to be equal, where ONNX lets one of them be 1."""
    graph = "g (float[m, 64] x, float[n, 300] z) => (float[k, 300] y) { p = MatMul(x, w)  y = Add(p, z) }"
    opened = session(model := onnx_model(graph, w=gaussian(64, 300) / 8))
    [*_, partition] = plugin._partitions.values()
    assert [len(mapping) for mapping in partition.runner.source.file.tensors._spilled] == [64 * 300 * 4]
    for rows, notices in [(3, 0), (1, 1)]:
        assert_matches(opened, model, {"x": gaussian(3, 64), "z": gaussian(rows, 300)})
        assert capfd.readouterr().err.count("this run has to compile") == notices


def test_a_dimension_may_be_given_a_range(model):
    opened = session(model, {"target": "ref", "dim_params": "batch:2:5"})
    assert_matches(opened, dense_model(), {"x": gaussian(5, 8)})
    with pytest.raises(Fail, match=r"input 'x' has length 6 on axis 0, .* 2 to 5"):
        opened.run(None, {"x": gaussian(6, 8)})


def test_a_session_runs_from_several_threads_and_is_then_released(model):
    gc.collect()
    before, opened = len(plugin._partitions), session(model)
    inputs = [gaussian(1 + seed % 2, 8, seed=seed) for seed in range(100)]
    with ThreadPoolExecutor(8) as pool:
        for x, [y] in zip(inputs, pool.map(opened.run, [None] * 100, [{"x": x} for x in inputs]), strict=True):
            np.testing.assert_allclose(y, dense(x), atol=1e-5)
    del opened
    gc.collect()
    assert len(plugin._partitions) == before


def test_an_error_in_a_run_reaches_the_caller():
    opened = session(onnx_model("g (int64[1] i) => (float[1, 16] y) { y = Gather(w, i) }", w=WEIGHTS))
    with pytest.raises(Fail, match="Nibble: input 'i' holds index 8"):
        opened.run(None, {"i": ints(8)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tpu"}, "unknown target 'tpu'"),
        ({"cache": "x"}, "there is no provider option 'cache'"),
        ({"dim_params": "batch:4:1"}, "takes NAME:MIN:MAX, .* not 'batch:4:1'"),
        ({"dim_params": "rows:1:4"}, "no input has a dimension 'rows'; the open ones are 'batch'"),
        ({"device": "-1"}, "device must be a GPU's number, such as 0 or 1, not '-1'"),
        ({"disable_caching": "maybe"}, "must be 0, 1, true or false, not 'maybe'"),
    ],
)
def test_bad_options_fail_the_session(model, options, message):
    with pytest.raises(Fail, match=message):
        session(model, options)


def test_the_target_option(model):
    opened = session(model, {"target": "gfx950"}, CONTEXT, batch=1)
    np.testing.assert_allclose(opened.run(None, {"x": X})[0], dense(X), atol=1e-5)
    with pytest.raises(Fail, match="compiled for gfx950, not cpu"):
        session("m_ctx.onnx", {"target": "cpu"})


@pytest.mark.parametrize(("variable", "value"), [("MAX_DYNAMIC_BATCH", "4"), ("USE_SPECIFIC_BATCH", "1, 4")])
def test_batch_variables(model, monkeypatch, compilations, variable, value):
    monkeypatch.setenv(f"ORT_MIGRAPHX_{variable}", value)
    first = session(model, configuration=CONTEXT)
    compilations.clear()
    for opened, size in product([first, session("m_ctx.onnx")], [1, 2, 3, 4, 5]):
        assert_matches(opened, dense_model(), {"x": gaussian(size, 8)})
    assert not compilations
    assert nibble_runtime.saved.load(next(Path().glob("*.nib"))).executables[0].symbols[0].optimals[-1] == 4


def test_every_kind_of_context_can_be_moved_and_run_without_compiling(model, empty_cache):
    nibble.provider.register()
    kinds = [(a, b, a != b) for a, b in product([True, False], repeat=2)]  # Any two settings meet in every way.
    for number, (has_folder, caches, embeds) in enumerate(kinds):
        shutil.rmtree(empty_cache, ignore_errors=True)
        Path("out").mkdir()
        options = {"disable_caching": str(int(not caches))} | ({"cache_dir": f"cache{number}"} if has_folder else {})
        places = {"ep.context_file_path": "out/ctx.onnx", "ep.context_embed_mode": str(int(embeds))}
        session(model, options, CONTEXT | places, batch=1)
        assert sorted(path.suffix for path in Path("out").iterdir()) == ([".onnx"] if embeds else [".nib", ".onnx"])
        assert Path(f"cache{number}").exists() == (caches and has_folder)
        assert empty_cache.exists() == (caches and not has_folder)
        shutil.move("out", f"moved{number}")
    model.unlink()
    np.save("x.npy", X)
    script = """
import glob, numpy, onnxruntime, nibble.provider, nibble.compilation.workers
nibble.compilation.workers.run = None
providers = [nibble.provider.register()]
sessions = [onnxruntime.InferenceSession(path, providers=providers) for path in glob.glob("moved*/*.onnx")]
numpy.save("y.npy", [session.run(None, {"x": numpy.load("x.npy")})[0] for session in sessions])
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NIBBLE_CACHE_DIR": "new"}, check=True)
    np.testing.assert_allclose(np.load("y.npy"), [dense(X)] * len(kinds), atol=1e-5)
    assert not list(Path("new").glob("*.kernel"))


def test_a_split_context_lies_beside_the_model_and_takes_batches(monkeypatch):
    monkeypatch.setenv("ORT_MIGRAPHX_USE_SPECIFIC_BATCH", "3")
    Path("models").mkdir()
    onnx.save(split_model(), "models/m.onnx")
    session("models/m.onnx", configuration=CONTEXT)
    assert Counter(path.suffix for path in Path("models").iterdir()) == {".onnx": 2, ".nib": 2}
    assert_matches(session("models/m_ctx.onnx"), split_model(), {"x": gaussian(2, 8)})
    assert "only a part of this model is compiled" in refusal("run", "models/m_ctx.onnx")


def test_the_driver_and_the_provider_read_each_others_contexts():
    model = onnx_model("g (float[2] x) => (float[2] z, float[2] y) { y = Neg(x)  z = Exp(y) }")
    onnx.save(model, "m.onnx")
    succeed("compile", "m.onnx", "--cpu", "--ep-context", "ours.onnx")
    inputs = {"x": gaussian(2)}
    assert_matches(session("ours.onnx"), model, inputs)
    assert_matches(session(Path("ours.onnx").read_bytes(), {}, {"ep.context_file_path": "ours.onnx"}), model, inputs)
    wanted = session("m.onnx", configuration=CONTEXT).run(None, inputs)
    np.testing.assert_array_equal(nibble.parse_onnx("m_ctx.onnx").run(inputs), wanted)


def test_an_open_rank_is_compiled_for_each_rank_and_fails_a_context_at_once(compilations, capfd):
    model = onnx_model("g (float[] x) => (float[] y) { y = Neg(x) }")
    with pytest.raises(Fail, match=r"not symbolic: input 'x': .*MAX_DYNAMIC_BATCH or .*USE_SPECIFIC_BATCH"):
        session(model, {"cache_dir": "cache"}, CONTEXT | {"ep.context_file_path": "ctx.onnx"})
    assert (compilations, list(Path().iterdir())) == ([], [])
    opened = session(model)
    for lens, is_new in [((2,), True), ((1, 2), True), ((), True), ((9,), False), ((1, 0), False), ((1, 70), False)]:
        compilations.clear()
        assert_matches(opened, model, {"x": np.asarray(gaussian(*lens))})
        assert is_new or not compilations
    assert capfd.readouterr().err.count("this run has to compile") == 1


def test_no_context_is_written_if_its_program_cannot_be(model, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    nibble.provider.register()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(Fail, match=r"\.nib: cannot write: No space left"):
        session(model, configuration=CONTEXT, batch=1)
    assert list(Path().iterdir()) == [model]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("source", b"QNNExecutionProvider", "QNNExecutionProvider"), ("ep_cache_context", b"../p.nib", "leaves the")],
)
def test_contexts_that_are_refused(model, name, text, message):
    succeed("compile", model, "--cpu", "--batch", 1, "--ep-context", "ctx.onnx")
    changed = onnx.load("ctx.onnx")
    next(attribute for attribute in changed.graph.node[0].attribute if attribute.name == name).s = text
    onnx.save(changed, "ctx.onnx")
    with pytest.raises(Exception, match=message):
        session("ctx.onnx")
