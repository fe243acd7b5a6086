"""The launches that a module's plan gives to the embedding compiler."""

from pathlib import Path

import numpy as np

from nibble.embedding import Pointer
from nibble.graph import ops
from support.command_line import succeed
from support.embedded import backend, compiled, inputs_and_outputs, read
from support.mlir_functions import function


def test_two_outputs_are_one_launch_that_takes_them_in_the_function_s_order():
    text = function("a: 32x32xf32; b: 32x32xf32; p: 32x32xf32 = dot a b; r: 32x32xf32 = relu p; return r p")
    binary = compiled(text, "gfx950")
    [only] = binary.launches
    assert only.symbol == "mlir_f"
    assert only.arguments == tuple(Pointer(space, place) for space in ("input", "output") for place in (0, 1))
    (a, b), (rectified, product) = inputs_and_outputs(binary)
    np.testing.assert_allclose(product, a @ b, atol=1e-4)
    np.testing.assert_array_equal(rectified, np.maximum(product, 0))


def test_the_first_release_s_list_of_functions_is_still_read():
    binary = backend(read((Path(__file__).parent / "Inputs" / "functions-attribute.mlir").read_text()))
    assert ([launch.symbol for launch in binary.launches], binary.workspace) == (["two_launch0", "two_launch1"], 256)
    [x], [y] = inputs_and_outputs(binary)
    np.testing.assert_allclose(y, (x @ x).sum(1, keepdims=True), atol=1e-5)


def test_a_listed_function_that_packs_mxfp4_is_cut_anew_and_keeps_its_signature():
    listed = backend(read((Path(__file__).parent / "Inputs" / "functions-attribute-mxfp4.mlir").read_text()))
    [x], [y] = inputs_and_outputs(listed)
    softmax = ops.Softmax(0).evaluate(x.astype(np.float32))
    np.testing.assert_array_equal(y, ops.PackMxfp4().evaluate(softmax))


def test_a_kernel_of_a_model_is_a_function_that_takes_its_weights():
    program = b"x = @param:x -> float, {2}\nw = @literal{1, 2} -> float, {2}\ny = mul(x, w)"
    binary = compiled(succeed("compile", "-", "--target", "gfx950", "--emit", "migraphx", stdin=program).text)
    (x, w), [y] = inputs_and_outputs(binary)
    np.testing.assert_allclose(y, x * w, rtol=1e-6)
