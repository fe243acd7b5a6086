"""`nibble_runtime` by itself."""

import shutil
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nibble_runtime
from nibble_runtime import saved
from nibble_runtime.executable import Batch
from support.command_line import refusal, succeed
from support.onnx_graphs import gaussian
from support.samples import dense

pytestmark = pytest.mark.usefixtures("in_empty_folder")

X = gaussian(1, 8)


def test_a_program_describes_itself_and_runs(model):
    succeed("compile", model, "--cpu")
    program = nibble_runtime.load("m.nib")
    assert [(x.name, x.type.dtype, x.lens) for x in program.inputs] == [("x", np.float32, (1, 8))]
    assert ([y.name for y in program.outputs], program.batch_sizes) == (["y"], [])
    np.testing.assert_allclose(program.run({"x": X})[0], dense(X), atol=1e-5)


def test_of_several_targets_the_first_native_one_is_taken(model):
    succeed("compile", model, "--target", "gfx950,cpu,gfx942", "--batch-sizes", 2)
    assert nibble_runtime.load("m.nib").target.startswith("cpu:")
    for target in ("cpu", "gfx942", "gfx950:xnack-"):
        program = nibble_runtime.load("m.nib", target)
        assert program.target.startswith(target.partition(":")[0])
        np.testing.assert_allclose(program.run({"x": X})[0], dense(X), atol=1e-5)
    with pytest.raises(nibble_runtime.Error, match=r"m\.nib: .* compiled for gfx950, cpu:\S+, gfx942, not gfx90a"):
        nibble_runtime.load("m.nib", "gfx90a")


def test_code_that_this_processor_cannot_run_is_passed_over(model):
    succeed("compile", model, "--cpu")
    [usable] = saved.load(Path("m.nib")).executables
    saved.save(saved.SavedProgram((replace(usable, chip="future", features=("avx9000",)), usable)), Path("m.nib"))
    assert nibble_runtime.load("m.nib").target == nibble_runtime.load("m.nib", "cpu").target == usable.target


def test_targets_that_cannot_share_a_file_are_refused(model):
    assert "target ref has no machine code" in refusal("compile", model, "--target", "cpu,ref")
    assert "each chip once" in refusal("compile", model, "--target", "cpu,cpu")


def test_a_graph_needs_the_compiler(model):
    succeed("compile", model, "--ref")
    with pytest.raises(nibble_runtime.Error, match="holds a graph and no machine code"):
        nibble_runtime.load("m.nib")


def test_equal_input_gives_equal_bytes_in_another_process_and_folder(model, empty_cache, monkeypatch):
    words = ["--target", "cpu", "--batch-sizes", "2", "-o"]
    succeed("compile", model, *words, "first.nib")
    shutil.rmtree(empty_cache)
    Path("elsewhere").mkdir()
    shutil.copy(model, "elsewhere/renamed.onnx")
    command = [sys.executable, "-m", "nibble_tools", "compile", "renamed.onnx", *words, "../second.nib"]
    subprocess.run(command, cwd="elsewhere", check=True)
    assert Path("first.nib").read_bytes() == Path("second.nib").read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 0}, "size must be positive"),
        ({"pads": (2,)}, r"pads\[0\] must be a whole number from 0 to 1"),
        ({"input_axes": (2,)}, r"input_axes\[0\] must be a whole number from 0 to 1"),
        ({"output_axes": ()}, "output_axes must be a list of 1"),
    ],
)
def test_a_batch_that_cannot_be_right_is_refused(model, change, message):
    succeed("compile", model, "--cpu", "--batch", 2)
    [executable] = saved.load(Path("m.nib")).executables
    data = saved.dumps(saved.SavedProgram((replace(executable, batch=replace(Batch(2, (0,), (0,)), **change)),)))
    with pytest.raises(nibble_runtime.Error, match=message):
        saved.loads(data)


@pytest.mark.models
def test_the_distribution_runs_a_program_in_a_clean_environment(model):
    succeed("compile", model, "--target", "gfx950,cpu", "--max-dynamic-batch", 4)
    np.savez("case.npz", x=(x := gaussian(3, 8)), y=dense(x))
    venv.create("clean")
    install = [sys.executable, "-m", "pip", "--python", "clean/bin/python", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, Path(__file__).parents[2] / "runtime"], check=True)
    script = """
import importlib.metadata, numpy, nibble_runtime
installed = {distribution.name.replace("_", "-") for distribution in importlib.metadata.distributions()}
assert installed == {"nibble-runtime", "numpy", "ml-dtypes"}
case = numpy.load("case.npz")
numpy.testing.assert_allclose(nibble_runtime.load("m.nib").run({"x": case["x"]})[0], case["y"], atol=1e-5)
try:
    nibble_runtime.load("m.nib", "gfx950").run({"x": case["x"]})
except nibble_runtime.Error as error:
    print(error)
"""
    printed = subprocess.check_output(["clean/bin/python", "-I", "-c", script], text=True)
    assert "nibble-runtime[emulator]" in printed
