"""The HIP device, against a stand-in library and against the real headers."""

import ctypes
import gc
import subprocess
from importlib.metadata import distribution

import numpy as np
import pytest

import nibble
from nibble.compilation.compiler import compile_module
from nibble.graph import ElementType, ops, reference
from nibble.graph.effects import after
from nibble.graph.value import literal
from nibble.programs.sources import Fixed
from nibble.targets import get_target
from nibble_runtime.devices import hip
from nibble_runtime.session import Session
from support import hip as stand_in
from support.amd import product
from support.running import assert_close, module_of, random_inputs, tensor
from support.symbolic import assert_runs_as_reference, symbol

MODULE = module_of(ops.Softmax(1)(product("float", 5, 40, 32)))
INPUTS = random_inputs(MODULE)


@pytest.fixture(scope="module")
def executable():
    return compile_module(MODULE, get_target("gfx942"))


def test_launches_are_recorded_once_and_replayed(gpu, executable, capsys):
    session = Session(executable)
    for factor in (1, 2):
        inputs = INPUTS | {"a": INPUTS["a"] * np.float32(factor)}
        assert_close(*session.run(inputs), *reference.run(MODULE, list(inputs.values())))
    assert gpu.calls.count("ModuleLaunchKernel") == len(executable.launches) == 2
    assert gpu.calls.count("GraphLaunch") == 2
    assert gpu.calls.count("Malloc") == 4  # Two inputs, the output and the arena.
    assert not capsys.readouterr().err


def test_times_come_from_events(gpu, executable):
    profile = Session(executable).profile(INPUTS, 1)
    assert (profile.total, profile.launches, profile.emulated) == (0.002, (0.002, 0.002), False)


def test_the_installed_gpu_is_a_target_and_the_thread_keeps_its_device(gpu, executable):
    assert get_target("gpu") == get_target("gfx942")
    gpu.chips *= 4
    gpu.thread.device = 3
    Session(executable).run(INPUTS)
    assert (gpu.thread.device, gpu.thread.mode) == (3, stand_in.GLOBAL)


CALLS = [name for name in list(hip.SIGNATURES)[3:] if name not in stand_in.RELEASES]
"""The first three find the GPUs. If they fail, there is none to use."""


def use_every_call(executable):
    session = Session(executable)
    driver = session.device.driver
    driver.is_capturing(driver._stream.value)
    driver.submit_on(driver._stream.value, driver.record(lambda stream: None))
    driver.make_wait()
    driver.copy(address := driver.allocate(1), address, 0)
    session.profile(INPUTS, 1)


@pytest.mark.parametrize("call", CALLS)
def test_every_status_is_checked(gpu, executable, call):
    gpu.failing[call] = 700
    with pytest.raises(nibble.InternalError, match=f"hip{call} failed with status 700: as the test asked"):
        use_every_call(executable)


def test_running_out_of_memory_is_not_a_fault_of_ours(gpu, executable):
    gpu.failing["Malloc"] = hip.MACHINE_FAULTS["hipErrorOutOfMemory"]
    with pytest.raises(nibble.Error, match="hipMalloc failed with status 2"):
        Session(executable)


@pytest.mark.parametrize("status", hip.NO_GPU.values())
def test_with_the_library_and_no_gpu_the_emulator_says_why(gpu, executable, capsys, status):
    gpu.failing["Init"] = status
    assert Session(executable).profile(INPUTS, 1).emulated
    assert "runs in the emulator (HIP is installed, but finds no AMD GPU" in capsys.readouterr().err
    with pytest.raises(nibble.Error, match=r"needs a GPU, and none .* was found .*hipInit failed"):
        get_target("gpu")


def test_a_program_for_another_chip_is_emulated(gpu, executable, capsys):
    gpu.chips = ["gfx1100"]
    assert Session(executable).profile(INPUTS, 1).emulated
    assert "GPU 0 is gfx1100" in capsys.readouterr().err


PRELUDE = """
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
template <class T> constexpr int kind = __is_pointer(T) ? 0 : sizeof(T);
template <int...> struct Kinds {};
template <class... T> Kinds<kind<T>...> kinds(hipError_t (*)(T...));
Kinds<0, 8> kinds(hipError_t (*)(void **, size_t));  // hipMalloc is overloaded, so nothing can be deduced from it.
static_assert(hipStreamNonBlocking == 1 && hipStreamCaptureModeThreadLocal == 1 && sizeof(hipError_t) == 4);
static_assert(hipStreamCaptureModeRelaxed == 2 && sizeof(hipStreamCaptureMode) == 4 && hipStreamCaptureStatusNone == 0);
"""


def test_the_calls_and_constants_are_those_of_the_real_headers(tmp_path):
    facts = [f"{name} == {status}" for name, status in hip.MACHINE_FAULTS.items()]
    facts += [f"sizeof(hipDeviceProp_tR0600) == {hip.PROPERTIES_BYTES}"]
    facts += [f"__builtin_offsetof(hipDeviceProp_tR0600, gcnArchName) == {hip.CHIP_NAME_OFFSET}"]
    facts += [f"__builtin_offsetof(hipDeviceProp_tR0600, integrated) == {hip.INTEGRATED_OFFSET}"]
    for name, types in hip.SIGNATURES.items():
        sizes = ", ".join("0" if type is ctypes.c_void_p else str(ctypes.sizeof(type)) for type in types)
        facts.append(f"__is_same(decltype(kinds(hip{name})), Kinds<{sizes}>)")
    (tmp_path / "check.cpp").write_text(PRELUDE + "\n".join(f"static_assert({fact});" for fact in facts))
    headers = distribution("triton").locate_file("triton/backends/amd/include")
    command = [stand_in.ZIG, "c++", "-std=c++17", "-w", f"-I{headers}", "-c", "check.cpp", "-o", "check.o"]
    compiler = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert compiler.returncode == 0, compiler.stderr


def without_offloading():
    program = nibble.program._of(Fixed(MODULE))
    program.compile(nibble.get_target("gpu"), offload_copy=False)
    return program, reference.run(MODULE, list(INPUTS.values()))[0]


def test_arguments_stay_on_the_gpu(gpu):
    program, wanted = without_offloading()
    inputs = {name: nibble.to_gpu(array) for name, array in INPUTS.items()}
    assert all(x.data_ptr() in gpu.live for x in inputs.values())
    [first], [second] = program.run(inputs), program.run(inputs)
    nibble.gpu_sync()
    assert first.data_ptr() != second.data_ptr() and first.get_shape() == program.get_output_shapes()[0]
    assert_close(np.asarray(nibble.from_gpu(first)), wanted)


@pytest.mark.parametrize("word", ["1", "true"])
def test_direct_launches_use_no_graph_on_any_path(gpu, executable, monkeypatch, word):
    monkeypatch.setenv("NIBBLE_DIRECT_LAUNCH", word)
    session = Session(executable)
    assert "ModuleLaunchKernel" not in gpu.calls
    for factor in (1, 2):
        inputs = INPUTS | {"a": INPUTS["a"] * np.float32(factor)}
        [wanted] = reference.run(MODULE, list(inputs.values()))
        assert_close(*session.run(inputs), wanted)
        on_gpu = {name: nibble.to_gpu(array) for name, array in inputs.items()}
        assert_close(np.asarray(*session.run_async(on_gpu, 0)), wanted)
    assert gpu.calls.count("ModuleLaunchKernel") == 4 * len(executable.launches)
    assert session.profile(INPUTS, 1).launches == (0.002, 0.002)
    assert not [call for call in gpu.calls if call.startswith("Graph") or call == "StreamBeginCapture"]


def test_a_program_is_unloaded_only_after_its_last_run_has_ended(gpu, executable):
    session = Session(executable)
    session.run_async({name: nibble.to_gpu(array) for name, array in INPUTS.items()}, 0)
    del session
    assert gpu.calls.index("EventSynchronize") < gpu.calls.index("ModuleUnload")


def test_programs_that_share_a_constant_share_its_copy_until_the_last_has_gone(gpu):
    weights = literal(np.arange(1000, dtype=np.float32))
    shared = compile_module(module_of(tensor("x", "float", 1000) + weights), get_target("gfx942"))
    first, second = Session(shared), Session(shared)
    [address] = first.device.constants
    assert second.device.constants == [address]
    del first
    gc.collect()
    [y] = second.run_async({"x": nibble.to_gpu(np.ones(1000, np.float32))}, 0)
    assert np.asarray(y).tolist() == list(range(1, 1001))
    gpu.before["EventSynchronize"] = lambda: waited.append(address in gpu.live)
    waited = []
    del second, y
    gc.collect()
    assert waited[:1] == [True] and address not in gpu.live


def test_the_switch_for_direct_launches_is_checked(gpu, executable, monkeypatch):
    monkeypatch.setenv("NIBBLE_DIRECT_LAUNCH", "maybe")
    with pytest.raises(nibble.Error, match="NIBBLE_DIRECT_LAUNCH must be 0, 1, true or false, not 'maybe'"):
        Session(executable)


def test_a_run_fills_the_buffer_at_a_pointer(gpu):
    program, wanted = without_offloading()
    shapes = program.get_parameter_shapes()
    held = {
        name: nibble.to_gpu(INPUTS[name]) if name in INPUTS else nibble.allocate_gpu(shapes[name]) for name in shapes
    }
    pointers = {name: nibble.argument_from_pointer(shapes[name], x.data_ptr()) for name, x in held.items()}
    program.run_async(pointers, 0, "ihipStream_t")
    assert_close(np.asarray(nibble.from_gpu(pointers["main:#output_0"])), wanted)


def growing():
    """A scan stands on either side of a measure, so that a slot grows while it holds a value."""
    x, extra = tensor("x", "float", n := symbol("n")), symbol("extra", 0, 1000)
    before = ops.PrefixScanSum(0)(x)
    count = ops.Measure(extra)(ops.ReduceMax((0,))(before).convert(ElementType.I64))
    later = ops.PrefixScanSum(0)(ops.PrefixScanSum(0)(before.pad_end(0, extra)))
    return module_of(*after([count], [later.slice(0, n - 1, n + extra) * 2]))


def test_sizes_are_launched_directly_at_first_and_recorded_when_they_come_again(gpu):
    session = Session(compile_module(module := growing(), get_target("gfx942")))
    small, large = ({"x": np.full(64, n, np.float32)} for n in (0.125, 2))
    assert_runs_as_reference(session, module, small)
    assert "StreamBeginCapture" not in gpu.calls
    for inputs in (small, small, large, small, large):
        assert_runs_as_reference(session, module, inputs)
    assert "GraphLaunch" in gpu.calls and "MemcpyDtoDAsync" in gpu.calls
    held = [session.run_async({"x": nibble.to_gpu(inputs["x"])}, 0)[0] for inputs in (small, large, small)]
    for got, inputs in zip(held, (small, large, small), strict=True):
        assert_close(np.asarray(got), *reference.run(module, [inputs["x"]]))
    assert session.profile(small, 1).launches == (0.002,) * len(session.executable.launches)


def test_graphs_and_memory_do_not_pile_up_with_the_sizes_met(gpu):
    session = Session(compile_module(module_of(-tensor("x", "float", symbol("n"))), get_target("gfx942")))

    def held_after(sizes):
        for n in sorted([*sizes, *sizes]):
            session.run({"x": np.ones(n, np.float32)})
        return len(gpu.live)

    assert held_after(range(1, 34)) == held_after(range(34, 44))
