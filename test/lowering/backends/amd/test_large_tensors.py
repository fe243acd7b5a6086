"""An offset past 4 GiB is right, or the tensor is refused by name."""

import numpy as np
import pytest

import nibble
from nibble.compilation.compiler import compile_module
from nibble.graph import ops, originating
from nibble.targets import get_target
from nibble_runtime.emulator import Gpu
from support.running import TARGETS, assert_close, module_of, run, tensor

ROWS, WIDTH = 5 << 22, 64  # 5 GiB of f32.


def run_on_the_last_rows(chip, result, rows):
    """Only those rows are written, so the rest takes no memory, and reading it would be a fault."""
    [launch] = compile_module(module_of(result), get_target(chip)).launches
    gpu, kernel = Gpu(chip), launch.kernel
    x, y = (gpu.allocate(buffer.size) for buffer in launch.arguments)
    gpu.write(x + launch.arguments[0].size - rows.nbytes, rows)
    gpu.launch(gpu.load(kernel.code)[kernel.symbol], (kernel.grid, 1, 1), (kernel.block, 1, 1), [x, y])
    return gpu.read(y, launch.arguments[1].size).view(np.float32).reshape(result.lens)


@pytest.mark.parametrize("chip", ["gfx950", "gfx1201"])
def test_the_end_of_five_gibibytes_is_read(chip):
    last = tensor("x", "float", ROWS, WIDTH).slice(0, ROWS - 16, ROWS)
    rows = np.random.default_rng(0).standard_normal((16, WIDTH), np.float32)
    assert_close(run_on_the_last_rows(chip, -last, rows), -rows)
    assert_close(run_on_the_last_rows(chip, ops.Dot()(last, last.transpose((1, 0))), rows), rows @ rows.T)


def test_too_many_elements_are_refused_by_name():
    gfx950 = get_target("gfx950")
    with pytest.raises(nibble.Error, match="input 'table' has 2147483648 elements; on gfx950 the limit is 2147483647"):
        compile_module(module_of(-tensor("table", "half", 1 << 16, 1 << 15)), gfx950)
    with originating("outer"):
        result = tensor("x", "half", 1 << 16, 1) * tensor("y", "half", 1, 1 << 16)
    with pytest.raises(nibble.Error, match="the result of node 'outer' has 4294967296 elements"):
        compile_module(module_of(result), gfx950)


@pytest.mark.parametrize("target", [*TARGETS, "gfx1100"])
def test_a_gather_reaches_all_of_a_view_that_is_longer_than_any_tensor(target):
    x, places = np.arange(1, 70002, dtype=np.float32), np.array([5, 1 << 31, (1 << 32) + 9, 70000 * 70001 - 1, -2, 0])
    repeated = tensor("x", "float", 1, x.size).broadcast_to((70000, x.size))
    padded = ops.Pad(pads=(1 << 32, 7), value=-1)(tensor("y", "float", x.size))
    indices = tensor("i", "int64", places.size)
    gathers = [ops.Gather(0)(view.reshape((-1,)), indices) for view in (repeated, repeated.swapped)]
    module = module_of(*gathers, ops.Gather(0)(padded, tensor("j", "int64", 4)))
    inputs = {"x": x[None], "y": x, "i": places, "j": np.array([9, 1 << 32, (1 << 32) + 9, -1])}
    rows, columns, inside = run(module, target, inputs)
    np.testing.assert_array_equal(rows, x[places % x.size])
    np.testing.assert_array_equal(columns, x[places // 70000])
    np.testing.assert_array_equal(inside, [-1, 1, 10, -1])


def test_a_launch_of_more_threads_than_hip_takes_is_refused_by_name():
    with originating("tiny products"):
        module = module_of(ops.Dot()(tensor("a", "half", 1 << 26, 2, 2), tensor("b", "half", 1 << 26, 2, 2)))
    with pytest.raises(nibble.Error, match=r'"tiny products".* needs 67108864 workgroups .* a launch may have'):
        compile_module(module, get_target("gfx950"))
    assert compile_module(module, get_target("sm_90")).launches[0].kernel.grid == 1 << 26
