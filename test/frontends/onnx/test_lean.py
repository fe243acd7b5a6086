"""A model that is read to be compiled does not keep a second copy of its weights."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import nibble
from nibble.frontends.onnx.options import ImportOptions
from nibble.frontends.onnx.source import read

WEIGHTS = np.arange(1 << 15, dtype=np.float32)


@pytest.fixture
def model():
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, WEIGHTS.shape)] for name in "xy")
    add = helper.make_node("Add", ["x", "w"], ["y"])
    return helper.make_model(helper.make_graph([add], "g", x, y, [numpy_helper.from_array(WEIGHTS, "w")]))


def test_the_weights_leave_the_proto_and_keep_their_values(model):
    assert read(model.SerializeToString(), ImportOptions(), lean=True).proto.ByteSize() < 1000
    (program := nibble.parse_onnx_buffer(model.SerializeToString())).compile(nibble.get_target("ref"))
    np.testing.assert_array_equal(np.asarray(program.run({"x": WEIGHTS})[0]), 2 * WEIGHTS)


def test_a_proto_of_the_callers_is_not_changed(model):
    read(model, ImportOptions(), lean=True)
    assert model.graph.initializer[0].raw_data == WEIGHTS.tobytes()


def test_too_few_bytes_are_still_refused(model):
    model.graph.initializer[0].raw_data = WEIGHTS[1:].tobytes()
    with pytest.raises(nibble.Error, match="take 131072 bytes, but the tensor holds 131068"):
        nibble.parse_onnx_buffer(model.SerializeToString())
