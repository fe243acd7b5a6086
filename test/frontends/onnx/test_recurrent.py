"""RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import pytest

from support.onnx_graphs import assert_agrees, run
from support.onnx_nodes import Fixed, int32, node, normal, several

STEPS, BATCH, WIDTH, SIZE = 4, 3, 5, 2
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op_type, direction="forward", lengths=None, layout=0, **options):
    count, rows = 1 + (direction == "bidirectional"), GATES[op_type] * SIZE
    x, states = normal(STEPS, BATCH, WIDTH), several(1 + (op_type == "LSTM"), count, BATCH, SIZE)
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
