"""RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import nibble
import nibble_runtime
from nibble.frontends.onnx.model import load
from nibble.programs.runners import compile_graph
from nibble.targets import get_target
from support.command_line import succeed
from support.onnx_graphs import assert_agrees, gaussian, run, run_onnxruntime, with_weights
from support.onnx_nodes import Fixed, int32, node, normal, several

STEPS, BATCH, WIDTH, SIZE = 5, 3, 5, 2
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op_type, direction="forward", lengths=None, layout=0, steps=STEPS, **options):
    count, rows = 1 + (direction == "bidirectional"), GATES[op_type] * SIZE
    x, states = normal(steps, BATCH, WIDTH), several(1 + (op_type == "LSTM"), count, BATCH, SIZE)
    x, *states = (array.swapaxes(0, layout) for array in (x, *states))
    weights = map(Fixed, (normal(count, rows, WIDTH) / 2, normal(count, rows, SIZE) / 2, normal(count, 2 * rows)))
    peepholes = [normal(count, 3 * SIZE)] if op_type == "LSTM" else []
    options |= {"direction": direction, "hidden_size": SIZE, "layout": layout, "outputs": 1 + len(states)}
    return node(op_type, x, *weights, lengths, *states, *peepholes, **options)


@pytest.mark.parametrize("lengths", [None, int32([4, 0, 2])])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op_type", GATES)
def test_directions_and_lengths(op_type, direction, lengths):
    assert_agrees(*layer(op_type, direction, lengths))


@pytest.mark.parametrize("op_type", GATES)
def test_a_short_sequence_is_unrolled(op_type):
    model, inputs = layer(op_type, "bidirectional", int32([3, 0, 2]), steps=3)
    assert not load(model).module().regions
    assert_agrees(model, inputs)


def long_lstm(length, batch):
    text = f"""g (float[{length}, {batch}, 5] x) => (y, h) {{ y, h = LSTM <hidden_size = 8> (x, w, r, b) }}"""
    return with_weights(text, w=(1, 32, 5), r=(1, 32, 8), b=(1, 64))


def test_one_lstm_serves_any_length_and_batch():
    model = long_lstm("length", "batch")
    module = nibble.parse_onnx_buffer(model.SerializeToString(), use_symbolic_shapes=True)._source().graph()
    program = compile_graph(module, get_target("cpu"), fast_math=True)
    for lens in [(40, 3, 5), (1, 1, 5), (7, 20, 5)]:
        inputs = {"x": gaussian(*lens)}
        for got, wanted in zip(program.run(inputs), run_onnxruntime(model, inputs), strict=True):
            np.testing.assert_allclose(got.array, wanted, 1e-4, 1e-4, strict=True)


@pytest.mark.usefixtures("in_empty_folder")
def test_a_model_with_a_loop_is_saved_verified_explained_and_exported():
    onnx.save(model := long_lstm(30, 2), "m.onnx")
    succeed("compile", "m.onnx", "--target", "cpu", "-o", "m.nib")
    inputs = {"x": gaussian(30, 2, 5)}
    program, [wanted, _] = nibble_runtime.load("m.nib"), run_onnxruntime(model, inputs)
    np.testing.assert_allclose(program.run(inputs)[0], wanted, 1e-4, 1e-4)
    launches = succeed("explain", "m.onnx", "--target", "cpu", "--text").text.count(": kernel ")
    assert launches < 10 and f"{launches} of {launches} ok" in succeed("verify", "m.onnx", "--target", "cpu").text
    assert "loop trip_of_30 below 30" in succeed("read", "m.nib").text
    nibble.save(nibble.parse_onnx("m.onnx"), "m.mxr")
    (exported := nibble.load("m.mxr")).compile(nibble.get_target("ref"))
    np.testing.assert_allclose(exported.run(inputs)[0], wanted, 1e-4, 1e-4)


@pytest.mark.parametrize("op_type", GATES)
def test_compiled(op_type):
    assert_agrees(*layer(op_type, "bidirectional", int32([4, 1, 2])), "cpu")


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        *((op_type, {"clip": 0.4}) for op_type in GATES),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu"]}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.3]}),
        (
            "LSTM",
            {
                "activations": ["Affine", "Elu", "ScaledTanh"],
                "activation_alpha": [0.1, 0.7, 2.0],
                "activation_beta": [0.3, 0.6],
            },
        ),
    ],
    ids=str,
)
def test_attributes(op_type, options):
    assert_agrees(*layer(op_type, **options))


@pytest.mark.parametrize("op_type", GATES)
def test_batch_first_layout(op_type):
    (y, *states), (wanted, *wanted_states) = (run(*layer(op_type, "bidirectional", layout=i)) for i in (1, 0))
    np.testing.assert_array_equal(y, wanted.transpose(2, 0, 1, 3))
    np.testing.assert_array_equal(states, np.swapaxes(wanted_states, 1, 2))
