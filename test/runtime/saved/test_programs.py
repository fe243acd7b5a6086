import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import nibble
from nibble_runtime import saved
from support.command_line import succeed
from support.running import require_device
from support.samples import dense, dense_model, reducing_model

X = np.random.default_rng(0).standard_normal((1, 8), np.float32)


def parsed(target=None):
    program = nibble.parse_onnx_buffer(dense_model().SerializeToString())
    if target:
        program.compile(nibble.get_target(target))
    return program


def test_a_program_that_is_not_compiled_comes_back_equal(tmp_path):
    nibble.save(parsed(), tmp_path / "p.nib")
    loaded = nibble.load(str(tmp_path / "p.nib"))
    assert loaded == parsed() and not loaded.is_compiled()


@pytest.mark.parametrize("target", ["ref", "cpu", "gfx950"])
def test_a_compiled_program_comes_back_ready_to_run(target):
    data = nibble.save_buffer(parsed(target))
    loaded = nibble.load_buffer(data)
    np.testing.assert_allclose(loaded.run({"x": X})[0], dense(X), atol=1e-5)
    assert loaded.get_parameter_shapes() == parsed().get_parameter_shapes()
    assert nibble.save_buffer(loaded) == nibble.save_buffer(parsed(target)) == data


@pytest.mark.parametrize("target", ["gfx950", "sm_90"])
def test_output_parameters_survive_saving(target, tmp_path):
    program = parsed()
    program.compile(nibble.get_target(target), offload_copy=False)
    nibble.save(program, path := tmp_path / "p.mxr")
    loaded = nibble.load(path)
    assert loaded.get_parameter_shapes() == program.get_parameter_shapes()
    assert loaded.get_parameter_names() == ["x", "main:#output_0"]
    assert nibble.save_buffer(loaded) == succeed("compile", path, "-o", "-").data == path.read_bytes()
    require_device(target)
    loaded.run({"x": X, "main:#output_0": (y := np.zeros_like(dense(X), np.float32))})
    np.testing.assert_allclose(y, dense(X), atol=1e-5)


def test_a_program_without_output_parameters_is_saved_without_the_key():
    on_cpu = parsed()
    on_cpu.compile(nibble.get_target("cpu"), offload_copy=False)
    again = parsed()
    again.compile(nibble.get_target("gfx950"), offload_copy=False)
    again = nibble.load_buffer(nibble.save_buffer(again))
    again.compile(nibble.get_target("gfx950"))
    for program in (on_cpu, again):
        assert b"offload_copy" not in (data := nibble.save_buffer(program))
        assert nibble.load_buffer(data).get_parameter_names() == ["x"]


def test_a_file_of_several_targets_runs_the_one_asked_for():
    gpu, cpu = (saved.loads(nibble.save_buffer(parsed(target))).executables[0] for target in ("sm_90", "cpu"))
    program = nibble.load_buffer(saved.dumps(saved.SavedProgram((gpu, cpu))))
    with pytest.raises(nibble.Error, match=r"compiled for sm_90, cpu:\S+, not gfx950"):
        program.compile(nibble.get_target("gfx950"))
    program.compile(nibble.get_target("cpu"))
    assert len(saved.loads(nibble.save_buffer(program)).executables) == 2
    np.testing.assert_allclose(program.run({"x": X})[0], dense(X), atol=1e-5)


def test_code_for_another_processor_is_refused():
    [executable] = saved.loads(nibble.save_buffer(parsed("cpu"))).executables
    foreign = saved.dumps(saved.SavedProgram((replace(executable, features=("avx9000",)),)))
    with pytest.raises(nibble.Error, match="avx9000"):
        nibble.load_buffer(foreign).run({"x": X})


def test_what_cannot_be_saved_or_loaded_is_refused(tmp_path):
    with pytest.raises(nibble.Error, match="depend on the values of input 'axes'"):
        nibble.save(nibble.parse_onnx_buffer(reducing_model().SerializeToString()), tmp_path / "p.nib")
    with pytest.raises(nibble.Error, match="format 'json' is not supported"):
        nibble.save(parsed(), tmp_path / "p.nib", format="json")
    with pytest.raises(nibble.Error, match=r"p\.nib: cannot read: No such file"):
        nibble.load(tmp_path / "p.nib")


def test_running_a_saved_program_loads_no_toolchain(tmp_path):
    nibble.save(parsed("cpu"), tmp_path / "p.nib")
    script = """
import sys, numpy, nibble
nibble.load("p.nib").run({"x": numpy.ones((1, 8), numpy.float32)})
assert not {"ml_dtypes", "onnx", "mlir", "llvmlite", "tinygrad", "ziglang"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
