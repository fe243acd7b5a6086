from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import nibble
import nibble_runtime
from nibble_runtime import saved
from support.command_line import refusal, succeed
from support.onnx_graphs import compiled, gaussian, ints
from support.samples import dense, dense_model, onnx_model

between = nibble.shape.dynamic_dimension


def assert_runs(program, sizes, function=dense):
    for size in sizes:
        x = gaussian(size, 8, seed=size)
        np.testing.assert_allclose(program.run({"x": x})[0], function(x), atol=1e-5)


def centred(x):
    return x - x.mean(0)


def stubborn_model():
    """Which axes it drops depends on the batch, so it cannot be symbolic."""
    return onnx_model("g (float[batch, 8] x) => (float y) { s = Squeeze(x)  y = Reshape(s, to) }", to=ints(-1, 8))


def sizes_held(path):
    return [x.batch and x.batch.size for x in saved.load(Path(path)).executables]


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
    with pytest.raises(nibble.Error, match=r"input 'x' has length 6 on axis 0, which is outside .*, 1 to 5"):
        program.run({"x": gaussian(6, 8)})
    with pytest.raises(nibble.Error, match="input 'x' is missing"):
        program.run({})


def test_any_number_of_ranges_give_one_program_that_can_be_saved(empty_cache, compilations, capfd):
    model = onnx_model("g (float[a, b] x) => (float[a, b] y) { m = ReduceMean<axes=[0]>(x)  y = Sub(x, m) }")
    program = compiled(model, "cpu", default_dyn_dim_value=between(1, 9, {4}))
    count = len(compilations)
    nibble.save(program, "p.nib")
    for runnable in (program, nibble_runtime.load("p.nib")):
        assert_runs(runnable, [9, 2, 7], centred)
    assert (len(compilations), sizes_held("p.nib"), capfd.readouterr().err) == (count, [None], "")


def test_a_model_that_cannot_be_symbolic_is_compiled_for_each_shape_and_says_so_once(capfd):
    onnx.save(stubborn_model(), "m.onnx")
    report = succeed("check", "m.onnx", "--default-dyn-dim", "{min:1,max:3}").text
    assert 'compiled when it is run, because of node "/Squeeze" (Squeeze' in report and "whether batch is 1" in report
    assert_runs(compiled(stubborn_model(), "cpu", default_dyn_dim_value=between(1, 3)), [2, 3, 1], lambda x: x)
    assert capfd.readouterr().err.count("this run has to compile") == 1


def test_such_a_model_is_saved_with_a_program_for_each_batch_size():
    onnx.save(stubborn_model(), "m.onnx")
    assert "only batch sizes 1, 2, 4" in succeed("compile", "m.onnx", "--cpu", "--max-dynamic-batch", 4).errors
    assert_runs(nibble.load("m.nib"), sizes_held("m.nib"), lambda x: x)
    np.save("x.npy", gaussian(3, 8))
    assert "holds batch sizes 1, 2, 4, not 3" in refusal("run", "m.nib", "--input", "x=x.npy")
    assert "of up to 64 lengths" in refusal("compile", "m.onnx", "--cpu", "--default-dyn-dim", "{min:1,max:99}")


@pytest.mark.parametrize("other", ["m", "3"])
def test_an_axis_that_turns_out_to_broadcast_is_compiled_for_if_the_compiler_is_there(other):
    model = onnx_model(f"g (float[{other}] x, float[n] y) => (float z) {{ z = Add(x, y) }}")
    program = compiled(model, "cpu", default_dyn_dim_value=between(1, 4))
    inputs = {"x": gaussian(3), "y": gaussian(1)}
    np.testing.assert_array_equal(program.run(inputs)[0], inputs["x"] + inputs["y"])
    with pytest.raises(nibble.Error, match="do not broadcast"):
        program.run(inputs | {"y": gaussian(2)})
    nibble.save(program, "p.nib")
    with pytest.raises(nibble.Error, match=r"input 'y' (has length 1 on axis 0, not m|must have shape \[3\])"):
        nibble_runtime.load("p.nib").run(inputs)


def test_a_dynamic_program_can_be_narrowed(model):
    program = nibble.parse_onnx(model, dim_params={"batch": between(1, 4, {4})})
    nibble.quantize_fp16(program)
    program.compile(nibble.get_target("ref"))
    error = np.abs(program.run({"x": (x := gaussian(3, 8))})[0] - dense(x)).max()
    assert 1e-5 < error < 1e-2


@pytest.mark.parametrize(("options", "most"), [(["--max-dynamic-batch", 5], 5), (["--batch-sizes", "4,1,12"], 12)])
def test_batch_options(model, options, most):
    succeed("compile", model, "--cpu", *options)
    program = nibble_runtime.load("m.nib")
    assert program.batch_sizes == list(range(1, most + 1))
    assert_runs(program, program.batch_sizes)
    with pytest.raises(nibble.Error, match=f"input 'x' has length 13 on axis 0, .* batch, 1 to {most}$"):
        program.run({"x": gaussian(13, 8)})
    with pytest.raises(nibble.Error, match=r"must have shape \[batch, 8\], not \[3, 9\]"):
        program.run({"x": gaussian(3, 9)})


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
    with pytest.raises(nibble.Error, match=r"'state' has length 4 on axis 1, not batch: .* makes batch 3"):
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
    assert "input x: float_type, {batch, 8}" in succeed("read", "m.nib").text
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
        (["--dim-param", "@batch", "{min:1,most:4}"], "a range such as"),
        (["--dim-param", "@batch", "{min:4,max:1}"], "not from 4 to 1"),
        (["--dim-param", "@batch", "{min:1,max:4,optimals:[5]}"], "optimal length 5 is outside"),
        (["--dyn-input-dim", "@z", "[1]"], "there is no input 'z'"),
    ],
)
def test_what_cannot_be_saved_is_refused(model, options, message):
    assert message in refusal("compile", model, *options)
    assert list(Path().iterdir()) == [model]
