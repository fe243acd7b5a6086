"""`parse_onnx_buffer` takes every option of `parse_onnx`."""

from inspect import signature

import numpy as np
import pytest

import nibble
from support.onnx_graphs import compiled, written

COUNTING = """g (float x, bool go) => (float y) {
    n = Constant<value_int = 12>()
    y = Loop<body = step (int64 i, bool c, float a) => (bool d, float b) { d = Identity(c)  b = Add(a, a) }>(n, go, x)
}"""


def test_the_options_and_their_defaults_are_the_same():
    from_buffer = signature(nibble.parse_onnx_buffer).parameters
    for name, parameter in signature(nibble.parse_onnx).parameters.items():
        assert from_buffer[name].default == parameter.default, name


def test_a_named_dimension_can_be_a_range():
    model = written("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    program = compiled(model, dim_params={"n": nibble.shape.dynamic_dimension(2, 4)})
    for length in (2, 4):
        assert program.run({"x": np.ones(length, np.float32)})[0].tolist() == [-1] * length
    with pytest.raises(nibble.Error, match="2 to 4"):
        program.run({"x": np.ones(5, np.float32)})


def test_the_limits_on_loops():
    inputs = {"x": np.array(1, np.float32), "go": np.array(True)}
    assert np.asarray(compiled(written(COUNTING), max_loop_iterations=12).run(inputs)[0]) == 4096
    with pytest.raises(nibble.Error, match="limit of 5 iterations"):
        compiled(written(COUNTING), limit_max_iterations=5).run(inputs)
