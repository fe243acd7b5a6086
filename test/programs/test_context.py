import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import nibble
from support.command_line import attempt, refusal, succeed
from support.onnx_graphs import gaussian, run_onnxruntime
from support.samples import dense, onnx_model, reducing_model, search_inputs, searching_model
from support.sessions import session

X = gaussian(1, 8)


@pytest.fixture
def context(model):
    Path("out").mkdir()
    succeed("compile", model, "--cpu", "--batch", 1, "--ep-context", "out/ctx.onnx")
    return Path("out/ctx.onnx")


def attributes(path):
    [node] = onnx.load(path).graph.node
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def edit(path, **texts):
    model = onnx.load(path)
    for attribute in model.graph.node[0].attribute:
        if attribute.name in texts:
            attribute.s = texts[attribute.name].encode()
    onnx.save(model, path)


def test_the_node_is_a_standard_one_and_names_its_file_relatively(context):
    onnx.checker.check_model(context)
    [node], [program] = onnx.load(context).graph.node, context.parent.glob("*.nib")
    assert (node.domain, node.op_type, node.input, node.output) == ("com.microsoft", "EPContext", ["x"], ["y"])
    wanted = {"embed_mode": 0, "ep_cache_context": program.name.encode(), "source": b"NibbleExecutionProvider"}
    assert attributes(context).items() >= wanted.items()


@pytest.mark.parametrize("embed", [[], ["--embed"]])
def test_a_moved_context_runs_in_a_new_process_without_compiling(model, embed):
    Path("out").mkdir()
    succeed("compile", model, "--cpu", "--max-dynamic-batch", 4, "--ep-context", "out/a b é.onnx", *embed)
    assert len(list(Path("out").iterdir())) == (1 if embed else 2)
    assert onnx.load("out/a b é.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    shutil.move("out", "moved")
    model.unlink()
    np.save("x.npy", x := gaussian(3, 8))
    command = [sys.executable, "-m", "nibble_tools", "run", "moved/a b é.onnx", "--input=x=x.npy", "--output=y=y.npy"]
    subprocess.run(command, env=os.environ | {"NIBBLE_CACHE_DIR": "unused"}, check=True)
    np.testing.assert_allclose(np.load("y.npy"), dense(x), atol=1e-5)
    assert not Path("unused").exists()


def test_parse_onnx_gives_a_program_that_is_already_compiled(context):
    program = nibble.parse_onnx(context)
    assert program.is_compiled()
    program.compile(nibble.get_target("cpu"))
    np.testing.assert_allclose(program.run({"x": X})[0], dense(X), atol=1e-5)
    with pytest.raises(nibble.Error, match=r"compiled for cpu:\S+, not gfx950"):
        program.compile(nibble.get_target("gfx950"))
    with pytest.raises(nibble.Error, match="a model given as bytes has no folder"):
        nibble.parse_onnx_buffer(context.read_bytes())
    assert nibble.parse_onnx_buffer(context.read_bytes(), external_data_path="out").is_compiled()
    succeed("check", context)


def test_outputs_that_repeat_or_are_inputs():
    onnx.save(onnx_model("g (float[2] x) => (float[2] y, float[2] x, float[2] y) { y = Neg(x) }"), "m.onnx")
    succeed("compile", "m.onnx", "--cpu", "--ep-context", "ctx.onnx")
    outputs = nibble.parse_onnx("ctx.onnx").run({"x": np.float32([1, 2])})
    assert [y.tolist() for y in outputs] == [[-1, -2], [1, 2], [-1, -2]]


def test_a_context_on_standard_output_has_its_program_beside_the_model(model):
    Path("models").mkdir()
    data = succeed("compile", shutil.move(model, "models"), "--cpu", "--batch", 1, "--ep-context", "-").data
    assert nibble.parse_onnx_buffer(data, external_data_path="models").is_compiled()


@pytest.mark.parametrize("writes", [0, 1])
def test_a_full_disk_leaves_the_old_context_working(model, context, monkeypatch, writes):
    """The program is written first, and the model that names it second."""
    room = iter(range(writes))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("nibble.compilation.cache.write", lambda *_: None)
        patch.setattr(os, "fsync", fsync)
        message = refusal("compile", model, "--cpu", "--batch", 2, "--ep-context", context)
    assert f"{'.onnx' if writes else '.nib'}: cannot write: No space left" in message
    np.testing.assert_allclose(nibble.parse_onnx(context).run({"x": X})[0], dense(X), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ([], "'x' [batch, tokens], 'mask' [?, 1];"),
        (["--max-dynamic-batch", 4], "'x' [batch, tokens];"),
        (["--dim-param", "@batch", 1, "@tokens", "{min:1,max:4}"], "'mask' [?, 1];"),
    ],
)
def test_unstated_lengths_fail_before_anything_is_compiled_or_written(empty_cache, compilations, options, inputs):
    onnx.save(onnx_model("g (float[batch, tokens] x, float[?, 1] mask) => (float y) { y = Mul(x, mask) }"), "m.onnx")
    message = refusal("compile", "m.onnx", "--cpu", "--ep-context", "ctx.onnx", *options)
    for part in (f"are dynamic: {inputs}", "--input-dim", "--max-dynamic-batch", "--enable-symbolic"):
        assert part in message
    assert (compilations, list(Path().iterdir())) == ([], [Path("m.onnx")])


def test_a_context_holds_ranges_measured_lengths_and_loops(compilations):
    onnx.save(searching_model(), "m.onnx")
    succeed("compile", "m.onnx", "--cpu", "--dim-param", "@n", "{min:0,max:99}", "--ep-context", "ctx.onnx")
    onnx.checker.check_model("ctx.onnx")
    compilations.clear()
    program, opened = nibble.parse_onnx("ctx.onnx"), session("ctx.onnx")
    for inputs in map(search_inputs, (99, 0, 1, 7)):
        wanted = run_onnxruntime(searching_model(), inputs)
        for got in (program.run(inputs), opened.run(None, inputs)):
            assert [np.asarray(y).tolist() for y in got] == [y.tolist() for y in wanted]
    with pytest.raises(nibble.Error, match=r"input 'x' has length 100 on axis 0, .* 0 to 99"):
        program.run(search_inputs(100))
    assert not compilations


def test_a_model_that_is_not_symbolic_cannot_go_in_a_context():
    onnx.save(reducing_model(), "m.onnx")
    assert "values of input 'axes'" in refusal("compile", "m.onnx", "--cpu", "--ep-context", "ctx.onnx")
    assert list(Path().iterdir()) == [Path("m.onnx")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--embed"], "--embed needs --ep-context"),
        (["--ep-context", "c.onnx", "-o", "p.nib"], "neither --emit nor -o"),
        (["--ep-context", "m.onnx"], "would overwrite the model"),
        (["--ep-context", "."], "takes the name of a file"),
        (["--ep-context", "c.onnx", "--ref"], "target ref does not have"),
    ],
)
def test_options_that_do_not_go_together(model, options, message):
    assert message in refusal("compile", model, "--batch", 1, *options)


def test_a_path_that_leaves_the_folder_is_refused(context):
    [program] = context.parent.glob("*.nib")
    outside = program.rename("outside.nib").resolve()
    assert "the two files must stay together" in refusal("run", context)
    Path("out/link.nib").symlink_to(outside)
    for name in ("../outside.nib", str(outside), "link.nib", "a\0b"):
        edit(context, ep_cache_context=name)
        assert "leaves the model's folder" in refusal("run", context)


def test_a_damaged_program_is_refused_by_name(context):
    [program] = context.parent.glob("*.nib")
    program.write_bytes(program.read_bytes()[:-30])
    assert f"{program.name}: the file is truncated" in refusal("run", context)


def test_another_providers_context_is_refused_with_its_name(context):
    edit(context, source="QNNExecutionProvider")
    with pytest.raises(nibble.Error, match='made by the provider "QNNExecutionProvider"'):
        nibble.parse_onnx(context)
    outcome = attempt("check", context)
    assert outcome.status == 1 and "QNNExecutionProvider" in outcome.text
