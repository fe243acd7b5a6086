"""Saved programs, context models and tuning files that the released compiler wrote."""

import json
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import onnx
import onnxruntime
import pytest

import nibble
import nibble_runtime
from nibble_runtime import saved
from support.command_line import succeed
from support.running import assert_close, require_device

INPUTS = Path(__file__).with_name("Inputs")
CPU = "cpu:x86-64-v3"
X = np.random.default_rng(0).standard_normal((4, 8), np.float32)
Y = np.maximum(X @ onnx.numpy_helper.to_array(onnx.load(INPUTS / "dense.onnx").graph.initializer[0]), 0)


def assert_computes_dense(program, batch=4):
    [y] = program.run({"x": X[:batch]})
    assert_close(np.asarray(y), Y[:batch])


def test_every_saved_program_here_is_of_version_1():
    versions = {json.loads(ZipFile(path).read("manifest.json"))["version"] for path in INPUTS.glob("*.nib")}
    assert versions == {1}


@pytest.mark.parametrize("target", ["ref", "cpu", "gfx950", "gfx942", "gfx90a", "gfx1100", "gfx1201", "sm_90"])
def test_a_saved_program_runs(target):
    assert ("dot" if target == "ref" else "launch") in succeed("read", INPUTS / f"{target}.nib").text
    require_device(target)
    assert_computes_dense(nibble.load(INPUTS / f"{target}.nib"))


@pytest.mark.parametrize("batch", [1, 2, 3, 4])
def test_batch_sizes_are_chosen_and_padded_to(batch):
    assert_computes_dense(nibble_runtime.load(INPUTS / "batches.nib"), batch)


@pytest.mark.parametrize("target", ["gfx942", CPU])
def test_each_of_several_targets_can_be_chosen(target):
    program = nibble_runtime.load(INPUTS / "targets.nib", target)
    assert program.target == target
    assert_computes_dense(program)


def test_a_file_with_both_a_graph_and_code_runs_either_way():
    path = INPUTS / "graph-and-gfx950.nib"
    as_graph = nibble.load_buffer(saved.dumps(replace(saved.load(path), executables=())))
    as_graph.compile(nibble.get_target("ref"))
    for program in (nibble.load(path), as_graph):
        assert program.run({"x": np.full(128, 3, np.float32)})[0].tolist() == list(range(0, 384, 3))


@pytest.mark.parametrize("name", ["context.onnx", "embedded.onnx"])
def test_a_context_model_runs_here_and_in_onnx_runtime(name, compilations):
    assert_computes_dense(nibble.parse_onnx(INPUTS / name))
    session = onnxruntime.InferenceSession(INPUTS / name, providers=[nibble.provider.register()])
    assert_close(session.run(None, {"x": X})[0], Y)
    assert compilations == []


def test_the_tile_in_a_tuning_file_is_chosen(monkeypatch):
    def kernel_text():
        return succeed("compile", INPUTS / "dense.onnx", "--target", CPU, "--batch", 12, "--emit", "kernel").text

    tile = "part_m = 6 : i64, part_n = 16 : i64"
    assert tile not in kernel_text()
    monkeypatch.setenv("NIBBLE_TUNING_FILE", str(INPUTS / "tuning.json"))
    assert tile in kernel_text()
