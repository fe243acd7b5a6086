"""Which GPU a program runs on, and what is said when there is none, against the stand-in for HIP."""

import numpy as np
import pytest

import nibble
import nibble_runtime
from nibble.targets import default_target
from nibble_runtime.devices import choice, cuda, hip_library
from nibble_runtime.devices.device import InstalledGpu, NotInstalled
from nibble_runtime.executable import Platform
from support.command_line import refusal, succeed
from support.onnx_graphs import gaussian
from support.samples import dense, reshaping_model
from support.sessions import session

X = gaussian(1, 8)
DLPACK_ROCM = 10


@pytest.fixture
def several(gpu):
    """Two integrated GPUs, of which the second has been made to report a supported chip, and two discrete ones."""
    gpu.chips, gpu.integrated = ["gfx1036", "gfx942", "gfx942", "gfx942"], {0, 1}
    return gpu


def compiled(model, target, **options):
    program = nibble.parse_onnx(str(model))
    program.compile(target, **options)
    return program


def assert_runs_on(gpu, number, run):
    gpu.devices_used.clear()
    np.testing.assert_allclose(run({"x": X})[0], dense(X), atol=1e-5)
    assert gpu.devices_used == {number}


@pytest.mark.parametrize("name", ["gpu", "gfx942"])
def test_the_first_discrete_gpu_of_the_right_chip_is_taken(several, model, capsys, name):
    assert nibble.get_target(name) == default_target() == nibble.get_target("gfx942")
    assert_runs_on(several, 2, compiled(model, nibble.get_target(name)).run)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("chips", "integrated", "wanted"),
    [
        (["gfx1030", "gfx1100"], set(), "gfx1100"),
        (["gfx1100", "gfx1201"], {0}, "gfx1201"),
        (["gfx1030", "gfx942"], {1}, "gfx942"),
    ],
)
def test_a_supported_chip_comes_first_and_then_a_discrete_one(gpu, chips, integrated, wanted):
    gpu.chips, gpu.integrated = chips, integrated
    assert nibble.get_target("gpu").name == wanted


@pytest.mark.parametrize(("nvidia", "wanted"), [("sm_86", "gfx942"), ("sm_90", "sm_90")])
def test_both_vendors_are_considered(gpu, monkeypatch, nvidia, wanted):
    monkeypatch.setattr(cuda, "installed_gpus", lambda: [InstalledGpu(Platform.NVIDIA, 0, nvidia, False)])
    assert nibble.get_target("gpu").name == wanted


def test_the_variable_names_a_gpu_and_an_argument_overrides_it(several, model, monkeypatch):
    monkeypatch.setenv("NIBBLE_DEVICE", "3")
    assert_runs_on(several, 3, compiled(model, nibble.get_target("gpu")).run)
    assert_runs_on(several, 1, compiled(model, nibble.get_target("gpu", device=1)).run)


def test_programs_that_are_compiled_during_a_run_keep_their_gpu(several, model):
    program = nibble.parse_onnx(str(model), dim_params={"batch": nibble.shape.dynamic_dimension(1, 4)})
    program.compile(target := nibble.get_target("gfx942", device=3))
    assert_runs_on(several, 3, program.run)
    program = nibble.parse_onnx_buffer(reshaping_model().SerializeToString())
    program.compile(target)
    shape = program.get_parameter_shapes()["x"]
    program.run({"x": nibble.generate_argument(shape), "lens": np.array([1, shape.elements()])})
    assert several.devices_used == {3}


@pytest.mark.parametrize("options", [[], ["--batch-sizes", "1,2"]], ids=["fixed", "batches"])
def test_a_saved_program_takes_the_target_of_the_gpu_that_is_named(gpu, model, options):
    gpu.chips = ["gfx1100", "gfx942"]
    succeed("compile", model, "--target", "cpu,gfx1100,gfx942", *options)
    assert_runs_on(gpu, 1, nibble_runtime.load("m.nib", device=1).run)
    assert_runs_on(gpu, 1, nibble_runtime.load("m.nib", "gpu", device=1).run)
    assert_runs_on(gpu, 1, (program := nibble.load("m.nib", device=1)).run)
    program.compile(nibble.get_target("gfx942"))
    assert_runs_on(gpu, 1, program.run)
    gpu.devices_used.clear()
    succeed("perf", "m.nib", "--device", 1, "-n", 1)
    assert gpu.devices_used == {1}


def test_a_saved_program_finds_its_chip_behind_another(gpu, model):
    gpu.chips = ["gfx1201", "gfx942"]
    succeed("compile", model, "--target", "gfx950,gfx942,cpu")
    assert_runs_on(gpu, 1, nibble_runtime.load("m.nib").run)
    assert_runs_on(gpu, 1, nibble_runtime.load("m.nib", "gpu").run)


@pytest.mark.parametrize("words", [["run"], ["run", "--gpu"], ["verify"], ["time", "-n", 1]], ids=str)
def test_the_driver_s_flag_names_a_gpu(several, model, words):
    succeed(words[0], model, *words[1:], "--device", 3)
    assert several.devices_used == {3}


def test_the_provider_s_option_names_a_gpu(several, model):
    succeed("compile", model, "--batch", 1, "--ep-context", "context.onnx")
    for file, options in [(model, {}), (model, {"target": "gpu"}), ("context.onnx", {})]:
        opened = session(file, options | {"device": "3"}, batch=1)
        assert_runs_on(several, 3, lambda inputs, opened=opened: opened.run(None, inputs))


@pytest.mark.parametrize(("device", "number"), [(None, 2), (3, 3)])
def test_tensors_carry_the_number_of_the_program_s_gpu(several, model, device, number):
    program = compiled(model, nibble.get_target("gpu", device=device), offload_copy=False)
    shapes = program.get_parameter_shapes()
    x, y = nibble.to_gpu(X, device=device), nibble.allocate_gpu(shapes["main:#output_0"], device=device)
    pointers = {
        name: nibble.argument_from_pointer(shapes[name], z.data_ptr()) for name, z in zip(shapes, (x, y), strict=True)
    }
    for inputs in ({"x": x}, pointers):
        [output] = program.run(inputs)
        assert output.__dlpack_device__() == x.__dlpack_device__() == (DLPACK_ROCM, number)
    np.testing.assert_allclose(nibble.from_gpu(y), dense(X), atol=1e-5)
    assert several.devices_used == {number}
    with pytest.raises(nibble.Error, match=f"input 'x' is on AMD GPU 1, and the program is on AMD GPU {number}"):
        program.run({"x": nibble.to_gpu(X, device=1)})


def test_torch_compile_follows_the_tensors(several, monkeypatch):
    torch = pytest.importorskip("torch")
    from nibble.pytorch import settings

    monkeypatch.setenv("NIBBLE_DEVICE", "2")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(settings, "gpu_behind", settings.gpu_behind.__wrapped__)
    for option, name, device in [
        ("", "gfx942", 3),
        ("gpu", "gfx942", 3),
        ("gfx942", "gfx942", 3),
        ("gfx950", "gfx950", None),
    ]:
        target = settings.BackendSettings(option).target_for(torch.device("cuda:3"))
        assert (target.name, target.device) == (name, device)
    with pytest.raises(nibble.Error, match="cuda:0 is gfx1036, and Nibble compiles for gfx950"):
        settings.BackendSettings().target_for(torch.device("cuda:0"))


@pytest.mark.parametrize("device", [0, 4])
def test_there_is_no_fallback_from_a_gpu_that_is_named(several, model, monkeypatch, device):
    listing = "GPU: GPU 0 is gfx1036, GPU 1 is gfx942"
    with pytest.raises(nibble.Error, match=f"device {device} names no gfx942 {listing}"):
        compiled(model, nibble.get_target("gfx942", device=device)).run({"x": X})
    assert listing in refusal("run", model, "--device", device)
    succeed("compile", model, "--target", "cpu,gfx942")
    monkeypatch.setenv("NIBBLE_DEVICE", str(device))
    with pytest.raises(nibble.Error, match=f"NIBBLE_DEVICE={device} names no gfx942 {listing}"):
        nibble_runtime.load("m.nib").run({"x": X})
    np.testing.assert_allclose(nibble_runtime.load("m.nib", "cpu").run({"x": X})[0], dense(X), atol=1e-5)


def test_the_variable_does_not_stop_the_emulator_where_the_vendor_has_no_gpu(gpu, model, monkeypatch):
    gpu.chips = []
    monkeypatch.setenv("NIBBLE_DEVICE", "1")
    assert "runs in the emulator" in succeed("run", model, "--target", "gfx942").errors
    assert "device 1 names no gfx942 GPU: none was found" in refusal("run", model, "--target", "gfx942", "--device", 1)


@pytest.mark.parametrize("device", [-1, True, 1.0, "cuda:1"])
def test_a_device_that_is_no_number_is_refused(gpu, model, monkeypatch, device):
    succeed("compile", model)
    for name in ("gpu", "gfx942", "cpu"):
        with pytest.raises(nibble.Error, match="device must be a GPU's number"):
            nibble.get_target(name, device=device)
    for load in (nibble.load, nibble_runtime.load):
        with pytest.raises(nibble.Error, match="device must be a GPU's number"):
            load("m.nib", device=device)
    monkeypatch.setenv("NIBBLE_DEVICE", str(device))
    assert f"NIBBLE_DEVICE must be a GPU's number, such as 0 or 1, not '{device}'" in refusal("run", model)


def test_each_fallback_is_announced_once_with_its_reason(gpu, model, capsys):
    gpu.chips = ["gfx1036"]
    succeed("compile", model, "--target", "gfx942,cpu")
    assert not succeed("run", "m.nib", "--cpu").errors.startswith("nibble:")
    for _ in range(2):
        assert default_target().name == "cpu"
        assert nibble_runtime.load("m.nib").target.startswith("cpu:")
        nibble_runtime.load("m.nib", "gfx942").run({"x": X})
    assert capsys.readouterr().err.splitlines() == [
        "nibble: there is no supported GPU here, so the target is the CPU (GPU 0 is gfx1036)",
        "nibble: there is no gfx942 GPU here, so the program runs on the CPU (GPU 0 is gfx1036)",
        "nibble: there is no gfx942 GPU here, so the program runs in the emulator (GPU 0 is gfx1036)",
    ]
    choice.announce_fallback.cache_clear()
    assert "so the program runs on the CPU (GPU 0 is gfx1036)" in succeed("run", "m.nib").errors
    assert isinstance(nibble.to_gpu(X), nibble.argument)


def test_a_machine_with_no_trace_of_a_gpu_uses_the_cpu_without_a_word(gpu, monkeypatch, capsys):
    def absent():
        raise NotInstalled("no HIP")

    monkeypatch.setattr(hip_library, "load", absent)
    assert default_target().name == "cpu"
    assert not capsys.readouterr().err
