from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import nibble
import nibble_runtime
from nibble_runtime import saved
from support.command_line import refusal, succeed
from support.onnx_graphs import compiled, gaussian
from support.samples import dense, dense_model, onnx_model

between = nibble.shape.dynamic_dimension


def centring_model():
    """Each row depends on all the others."""
    return onnx_model("g (float[batch, 8] x) => (float[batch, 8] y) { m = ReduceMean<axes=[0]>(x)  y = Sub(x, m) }")


def assert_runs(program, sizes, function=dense):
    for size in sizes:
        x = gaussian(size, 8, seed=size)
        np.testing.assert_allclose(program.run({"x": x})[0], function(x), atol=1e-5)


def centred(x):
    return x - x.mean(0)


def sizes_held(path):
    return [executable.batch.size for executable in saved.load(Path(path)).executables]


@pytest.mark.parametrize(
    "options",
    [
        {"dim_params": {"batch": between(1, 5)}},
        {"map_dyn_input_dims": {"x": [between(1, 5), between(8, 8)]}},
        {"default_dyn_dim_value": between(1, 5)},
    ],
)
def test_a_dynamic_program_takes_any_length_in_its_range(model, options):
    program = nibble.parse_onnx(model, **options)
    [x], [y] = program.get_parameter_shapes().values(), program.get_output_shapes()
    assert x.dynamic() and x.dyn_dims() == [between(1, 5), between(8, 8)]
    assert y == nibble.shape(dyn_dims=[between(1, 5), between(16, 16)])
    program.compile(nibble.get_target("ref"))
    assert_runs(program, [1, 5, 3])
    with pytest.raises(nibble.Error, match=r"input 'x' must have shape \[1 to 5, 8\], not \[6, 8\]"):
        program.run({"x": gaussian(6, 8)})
    with pytest.raises(nibble.Error, match="input 'x' is missing"):
        program.run({})


def test_independent_rows_are_padded_to_an_optimal_size(empty_cache, compilations):
    program = compiled(dense_model(), "cpu", default_dyn_dim_value=between(1, 8, {4}))
    assert len(compilations) == 1
    assert_runs(program, [1, 2, 3, 4])
    assert len(compilations) == 1
    assert_runs(program, [5, 5])
    assert len(compilations) == 2


def test_rows_that_mix_are_compiled_at_their_own_size():
    assert_runs(compiled(centring_model(), "cpu", default_dyn_dim_value=between(1, 4, {4})), [3, 4], centred)


def test_two_open_axes_run_but_are_not_saved():
    model = onnx_model("g (float[a, b] x) => (float[a, b] y) { y = Neg(x) }")
    program = compiled(model, default_dyn_dim_value=between(1, 8, {4}))
    assert_runs(program, [2, 7], np.negative)
    with pytest.raises(nibble.Error, match="only one axis of each input open"):
        nibble.save_buffer(program)


def test_a_dynamic_program_can_be_narrowed(model):
    program = nibble.parse_onnx(model, dim_params={"batch": between(1, 4, {4})})
    nibble.quantize_fp16(program)
    program.compile(nibble.get_target("ref"))
    error = np.abs(program.run({"x": (x := gaussian(3, 8))})[0] - dense(x)).max()
    assert 1e-5 < error < 1e-2


@pytest.mark.parametrize(
    ("model", "function", "held"), [(dense_model(), dense, [1, 2, 4]), (centring_model(), centred, [1, 2, 3, 4])]
)
def test_a_saved_range_serves_every_length_in_it(model, function, held):
    nibble.save(compiled(model, "cpu", default_dyn_dim_value=between(1, 4)), "p.nib")
    assert sizes_held("p.nib") == held
    assert_runs(nibble.load("p.nib"), [1, 2, 3, 4], function)


@pytest.mark.parametrize(
    ("options", "held"), [(["--max-dynamic-batch", 5], [1, 2, 4, 5]), (["--batch-sizes", "4,1,12"], [1, 4, 12])]
)
def test_batch_options(model, options, held):
    succeed("compile", model, "--cpu", *options)
    assert sizes_held("m.nib") == held
    program = nibble_runtime.load("m.nib")
    assert program.batch_sizes == list(range(1, held[-1] + 1))
    assert_runs(program, program.batch_sizes)
    with pytest.raises(nibble.Error, match=f"holds batch sizes {', '.join(map(str, held))}, not 13$"):
        program.run({"x": gaussian(13, 8)})
    with pytest.raises(nibble.Error, match=r"must have shape \[3, 8\], not \[3, 9\]"):
        program.run({"x": gaussian(3, 9)})


def test_a_saved_program_whose_rows_mix_names_its_sizes():
    onnx.save(centring_model(), "m.onnx")
    assert "only batch sizes 1, 2, 4" in succeed("compile", "m.onnx", "--cpu", "--max-dynamic-batch", 4).errors
    assert_runs(nibble.load("m.nib"), [1, 2, 4], centred)
    np.save("x.npy", gaussian(3, 8))
    assert "holds batch sizes 1, 2, 4, not 3, and padding" in refusal("run", "m.nib", "--input", "x=x.npy")


@pytest.mark.parametrize("target", ["cpu", "gfx950", "sm_90"])
def test_batch_sizes_share_one_copy_of_the_weights(target):
    weights = gaussian(128, 384)
    onnx.save(onnx_model("g (float[batch, 128] x) => (float[batch, 384] y) { y = MatMul(x, w) }", w=weights), "m.onnx")
    succeed("compile", "m.onnx", "--target", target, "--batch-sizes", "1,7,128")
    constants = {x.ctypes.data: x.size for e in saved.load(Path("m.nib")).executables for x in e.constants}
    assert list(constants.values()) == [weights.nbytes]


def test_inputs_and_outputs_with_the_batch_elsewhere_or_nowhere():
    graph = """g (int64[batch] ids, float[2, batch] state, float[3] table) => (float y, float z) {
        picked = Gather(table, ids)  y = Add(state, picked)  z = Neg(table) }"""
    onnx.save(onnx_model(graph), "m.onnx")
    succeed("compile", "m.onnx", "--cpu", "--batch-sizes", 4)
    inputs = {"ids": np.array([2, 0, 1]), "state": gaussian(2, 3), "table": gaussian(3)}
    y, z = (program := nibble_runtime.load("m.nib")).run(inputs)
    np.testing.assert_array_equal(y, inputs["state"] + inputs["table"][inputs["ids"]])
    np.testing.assert_array_equal(z, -inputs["table"])
    with pytest.raises(nibble.Error, match=r"'state' must have shape \[2, 3\], not \[2, 4\]"):
        program.run(inputs | {"state": gaussian(2, 4)})


def test_one_program_runs_from_several_threads(model):
    succeed("compile", model, "--cpu", "--max-dynamic-batch", 4)
    dynamic = compiled(dense_model(), "cpu", default_dyn_dim_value=between(1, 5, {2}))
    with ThreadPoolExecutor(8) as pool:
        for program in (nibble_runtime.load("m.nib"), dynamic):
            list(pool.map(assert_runs, [program] * 8, [[1 + (i + j) % 4 for j in range(40)] for i in range(8)]))


@pytest.mark.parametrize(
    "options",
    [
        ["--dim-param", "@batch", "{min:1,max:4,optimals:[4]}"],
        ["--dyn-input-dim", "@x", "[{min: 1, max: 4}, 8]"],
        ["--default-dyn-dim", '{"min":1,"max":4}'],
    ],
)
def test_the_driver_takes_ranges(model, options):
    np.save("x.npy", x := gaussian(3, 8))
    succeed("compile", *options, model, "--cpu")
    for words in ([model, *options, "--ref"], ["m.nib"]):
        succeed("run", *words, "--input", "x=x.npy", "--output", "y=y.npy")
        np.testing.assert_allclose(np.load("y.npy"), dense(x), atol=1e-5)
    assert "batch 4, and padded to it: 3" in succeed("read", "m.nib").text
    assert "Total time" in succeed("perf", "m.nib", "--input", "x=x.npy", "-n", 1).text
    succeed("verify", model, *options, "--compiled-model", "m.nib")
    succeed("check", model, *options)
    assert succeed("params", model, *options).text == "x: dynamic, float_type, {1 to 4, 8}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-dynamic-batch", "0"], "a batch size is a whole number from 1 to 1024, not '0'"),
        (["--batch-sizes", "1,,2"], "not ''"),
        (["--batch-sizes", ",".join(map(str, range(1, 99)))], "at most 64 batch sizes"),
        (["--batch-sizes", "2", "--dim-param", "@batch", 3], "an input whose first axis is open"),
        (["--batch-sizes", "2", "--ref"], "target ref does not have"),
        (["--batch-sizes", "2", "--emit", "asm"], "--emit prints one batch size"),
        (["--dim-param", "@batch", "{min:1,most:4}"], "a range such as"),
        (["--dim-param", "@batch", "{min:4,max:1}"], "not from 4 to 1"),
        (["--dim-param", "@batch", "{min:1,max:4,optimals:[5]}"], "optimal length 5 is outside"),
        (["--dim-param", "@batch", "{min:1,max:5000}"], "lengths of up to 1024"),
        (["--dyn-input-dim", "@z", "[1]"], "there is no input 'z'"),
    ],
)
def test_what_cannot_be_saved_is_refused(model, options, message):
    assert message in refusal("compile", model, *options)
    assert list(Path().iterdir()) == [model]
