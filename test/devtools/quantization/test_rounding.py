"""The three ways to round weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nibble.devtools.quantization.gptq import DAMPING, gptq
from nibble.devtools.quantization.rounding import floor_rule, least_error
from support.microscaling import FP4, rounded, to_element
from support.onnx_graphs import gaussian

finite = st.floats(width=32, allow_nan=False, allow_infinity=False)
matrices = arrays(np.float32, st.tuples(st.integers(1, 3), st.integers(1, 70)), elements=finite)
blocks = arrays(np.float32, (1, 32), elements=st.floats(-8, 8, width=32) | finite)


def loss(values, matrix, gram=None):
    error = values.astype(np.float64) - matrix
    return np.sum(error * (error if gram is None else error @ gram))


def correlated_gram(depth):
    x = gaussian(500, 8, seed=1) @ gaussian(8, depth, seed=2) + 0.3 * gaussian(500, depth, seed=3)
    return x.T.astype(np.float64) @ x


@given(matrices)
def test_the_floor_rule_is_ocp_s(matrix):
    np.testing.assert_array_equal(floor_rule(matrix).values(), rounded(matrix, 1))


@given(blocks)
def test_no_power_of_two_beats_the_least_error_scale(block):
    with np.errstate(over="ignore"):
        everything = [
            (to_element(block / scale, FP4).astype(np.float64) * scale).astype(np.float32)
            for scale in np.exp2(np.arange(-127.0, 128))
        ]
    assert loss(least_error(block).values(), block) == pytest.approx(min(loss(x, block) for x in everything), abs=0)


@pytest.mark.parametrize(("largest", "others", "scale"), [(7.9, 2, 2), (5, 0.5, 1), (4, 0.25, 0.5)])
def test_the_best_scale_may_lie_on_either_side_of_the_floor_rule_s(largest, others, scale):
    assert least_error(np.array([[largest] + [others] * 31], np.float32)).scales.astype(float) == scale


@pytest.mark.parametrize("depth", [5, 32, 71, 128])
def test_gptq_is_least_error_rounding_when_inputs_are_independent(depth):
    matrix = gaussian(9, depth)
    np.testing.assert_array_equal(gptq(matrix, np.eye(depth)).values(), least_error(matrix).values())


@pytest.mark.parametrize("depth", [71, 128])
def test_gptq_moves_the_error_to_where_the_inputs_do_not_reach(depth):
    matrix, gram = gaussian(40, depth), correlated_gram(depth)
    assert loss(gptq(matrix, gram).values(), matrix, gram) < 0.25 * loss(least_error(matrix).values(), matrix, gram)


def test_gptq_agrees_with_its_textbook_form():
    """That form inverts the Gram matrix. Here the inputs weaken from first to last, so the order is the plain one."""
    matrix, gram = gaussian(6, 64), correlated_gram(64)
    strengths = np.linspace(2, 1, 64) / np.sqrt(np.diag(gram))
    gram *= np.outer(strengths, strengths)
    found = gptq(matrix, gram)

    upper = np.linalg.cholesky(np.linalg.inv(gram + DAMPING * np.diag(gram).mean() * np.eye(64))).T
    weights = matrix.astype(np.float64)
    for k in range(64):
        scale = found.scales[:, k // 32].astype(np.float64)
        value = to_element(weights[:, k] / scale, FP4).astype(np.float64) * scale
        np.testing.assert_array_equal(found.values()[:, k], value)
        weights[:, k:] -= np.outer((weights[:, k] - value) / upper[k, k], upper[k, k:])


@pytest.mark.parametrize("gram", [np.zeros((40, 40)), np.ones((40, 40)), np.diag([1e30] + [0] * 39)])
def test_gptq_survives_calibration_that_saw_little(gram):
    matrix = gaussian(8, 40)
    matrix[3] = 0
    values = gptq(matrix, gram).values()
    assert loss(values, matrix) < 0.05 * np.sum(matrix**2)
    assert not values[3].any()
