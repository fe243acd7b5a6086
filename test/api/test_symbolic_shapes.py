"""MIGraphX's spellings for symbolic dimensions, in the Python API and in the driver."""

import numpy as np
import onnx
import pytest

import nibble
from support.command_line import refusal, succeed
from support.onnx_graphs import gaussian
from support.samples import dense, onnx_model

between = nibble.shape.dynamic_dimension
REF = nibble.get_target("ref")


def test_a_dimension_may_be_an_expression():
    triple = between("n * 3", {"n": between(1, 8, {2, 4})})
    assert (triple.min, triple.max, triple.optimals, str(triple)) == (3, 24, {6, 12}, "3 * n")
    assert triple.is_symbolic() and not between(3, 24).is_symbolic()
    assert (
        triple == between("n + 2 * n", {"n": between(1, 8, {2, 4})}) != between("3 * m", {"m": between(1, 8, {2, 4})})
    )
    shape = nibble.shape(dyn_dims=[triple, between(2, 2)])
    assert (shape.dyn_dims()[0], shape.lens(), shape.elements(), shape.bytes()) == (triple, [24, 2], 48, 192)
    with pytest.raises(nibble.Error, match="there is no symbol 'k'; the symbols are n"):
        between("k", {"n": between(1, 8)})


def test_an_input_takes_only_the_lengths_of_its_expression(model):
    program = nibble.parse_onnx(model, dim_params={"batch": between("2 * n + 1", {"n": between(0, 3)})})
    assert str(program.get_output_shapes()[0].dyn_dims()[0]) == "2 * n + 1"
    program.compile(nibble.get_target("cpu"))
    saved = nibble.load_buffer(nibble.save_buffer(program))
    assert saved.get_parameter_shapes() == program.get_parameter_shapes()
    np.testing.assert_allclose(saved.run({"x": (x := gaussian(5, 8))})[0], dense(x), atol=1e-5)
    with pytest.raises(nibble.Error, match=r"input 'x' has length 4 on axis 0, not 2 \* n \+ 1"):
        saved.run({"x": gaussian(4, 8)})


def test_use_symbolic_shapes_opens_every_axis_and_names_those_without_a_name():
    model = onnx_model("g (float[batch, ?] x) => (float y) { y = Neg(x) }")
    program = nibble.parse_onnx_buffer(model.SerializeToString(), use_symbolic_shapes=True)
    assert list(map(str, program.get_parameter_shapes()["x"].dyn_dims())) == ["batch", "x_d1"]
    copy = nibble.load_buffer(nibble.save_buffer(program))
    copy.compile(REF)
    np.testing.assert_array_equal(copy.run({"x": (x := gaussian(3, 700))})[0], -x)
    with pytest.raises(nibble.Error, match="symbolic lengths cannot be written in MIGraphX's forms"):
        program.to_py()


def test_a_module_is_built_from_dynamic_shapes():
    main = (program := nibble.program()).get_main_module()
    rows = nibble.shape(dyn_dims=[between(1, 4), between(3, 3)])
    x, y, z = (main.add_parameter(name, rows) for name in "xyz")
    total = main.add_instruction(nibble.op("add"), [x, main.add_instruction(nibble.op("neg"), [y])])
    joined = main.add_instruction(nibble.op("concat", axis=0), [total, z])
    main.add_return([joined, main.add_instruction(nibble.op("dimensions_of", end=2), [joined])])
    assert joined.shape().dyn_dims() == [between(2, 8), between(3, 3)]
    program.compile(nibble.get_target("cpu"))
    a, b, c = gaussian(2, 3), gaussian(2, 3, seed=1), gaussian(4, 3)
    got, lens = program.run({"x": a, "y": b, "z": c})
    np.testing.assert_array_equal(got, np.concatenate([a - b, c]))
    assert lens.tolist() == [6, 3]
    with pytest.raises(nibble.Error, match="input 'y' has length 4 on axis 0, not x_d0"):
        program.run({"x": a, "y": c, "z": c})


def selecting_model():
    """The rows whose first element is positive, through the dense layer."""
    steps = "f = Gather<axis=1>(x, zero)  k = Greater(f, none)  r = Compress<axis=0>(x, k)  y = MatMul(r, w)"
    constants = {"zero": np.array(0), "none": np.array(0, np.float32), "w": gaussian(8, 16)}
    return onnx_model(f"g (float[batch, 8] x) => (float y) {{ {steps} }}", **constants)


@pytest.mark.parametrize("narrow", [nibble.quantize_fp16, lambda p: nibble.quantize_int8(p, REF, [{"x": X}])])
def test_a_symbolic_program_can_be_quantised(narrow):
    program = nibble.parse_onnx_buffer(selecting_model().SerializeToString(), use_symbolic_shapes=True)
    narrow(program)
    program.compile(REF)
    error = np.abs(program.run({"x": X[:5]})[0] - X[:5][X[:5, 0] > 0] @ gaussian(8, 16)).max()
    assert 1e-5 < error < 0.2


X = gaussian(9, 8)


@pytest.mark.usefixtures("in_empty_folder")
def test_the_driver_on_a_symbolic_model_and_its_saved_program():
    onnx.save(selecting_model(), "m.onnx")
    words = ["m.onnx", "--enable-symbolic", "--dim-param", "@batch", "{name:n, min:1, max:40}", "--cpu"]
    succeed("compile", *words)
    assert "PASSED" in succeed("verify", *words, "--against", "onnxruntime", "--bisect").text
    assert "dot" in succeed("explain", *words, "--text").text
    assert "{n, 8}" in succeed("compile", *words, "--emit", "fused").text
    assert "Total time" in succeed("perf", "m.nib", "--dim-param", "@n", 3, "-n", 1).text
    assert "float32[7, 16]" in succeed("run", "m.nib", "--dim-param", "@n", 7, "--fill1", "x").text
    assert "n takes lengths from 1 to 40, not 41" in refusal("run", "m.nib", "--dim-param", "@n", 41)
    assert "there is no symbol 'k'; the symbols are n" in refusal("run", "m.nib", "--dim-param", "@k", 1)
