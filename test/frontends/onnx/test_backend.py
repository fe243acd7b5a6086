"""The standard backend interface, and ONNX's own suite of node cases through it."""

import os
import re
import warnings
from collections import Counter
from difflib import ndiff
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import nibble
from support.onnx_graphs import gaussian, written

PINNED = Path(__file__).with_name("node_outcomes.txt")
"""A line for each case that does not pass. With `NIBBLE_UPDATE_OUTCOMES=1`, the test on `ref` writes it anew."""

KNOWN_DIFFERENCES = {
    r"bernoulli.*": "The expected values are another generator's random numbers.",
    r"logsoftmax_small_log_probability_.*_expanded.*": "The expected values are finer than the graph's own types.",
    r"dft_inverse(_opset19)?": "The expected values hold rounding noise where the exact result is 0.",
    r"attention_4d_causal_fp16.*": "Up to four values are off by two steps of f16.",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "As ONNX Runtime: docs/guide/onnx.md.",
}
"""Why a case may be inexact. Any other that misses its tolerance is wrong, and cannot be pinned."""


def arrays(data):
    return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in data]


def outcome(case):
    try:
        prepared = nibble.onnx.backend.prepare(case.model)
        results = [(arrays(wanted), prepared.run(arrays(inputs))) for inputs, wanted in case.data_sets]
    except nibble.Error:
        return "refused"
    try:
        for wanted, got in results:
            Runner.assert_similar_outputs(wanted, got, case.rtol, case.atol)
    except AssertionError:
        return "inexact" if re.fullmatch(f"test_({'|'.join(KNOWN_DIFFERENCES)})", case.name) else "wrong"
    return "pass"


@pytest.mark.parametrize("target", ["ref", pytest.param("cpu", marks=pytest.mark.models)])
def test_the_node_suite(target, monkeypatch):
    monkeypatch.setenv("NIBBLE_TARGET", target)
    with warnings.catch_warnings(action="ignore"):  # Making the cases overflows on purpose.
        outcomes = {case.name: outcome(case) for case in load_model_tests(kind="node")}
    print(target, Counter(outcomes.values()))
    assert [name for name, kind in outcomes.items() if kind == "wrong"] == []
    found = sorted(f"{kind} {name}" for name, kind in outcomes.items() if kind != "pass")
    found.insert(0, f"{len(outcomes) - len(found)} of {len(outcomes)} cases pass")
    if target == "ref" and os.environ.get("NIBBLE_UPDATE_OUTCOMES") == "1":
        PINNED.write_text("".join(f"{line}\n" for line in found))
    changes = [line for line in ndiff(PINNED.read_text().splitlines(), found) if line[0] in "+-"]
    assert not changes, "\n".join([f"{PINNED.name} differs; NIBBLE_UPDATE_OUTCOMES=1 accepts the changes", *changes])


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setenv("NIBBLE_TARGET", "ref")
    return nibble.onnx.backend


def test_a_prepared_model_takes_a_list_a_dict_or_an_array_of_any_length(backend):
    prepared = backend.prepare(written("g (float[N] x) => (float[N] y) { y = Neg(x) }"))
    np.testing.assert_array_equal(prepared.run([gaussian(2)])[0], -gaussian(2))
    np.testing.assert_array_equal(prepared.run({"x": gaussian(3)})["y"], -gaussian(3))
    np.testing.assert_array_equal(prepared.run(gaussian(4)).y, -gaussian(4))
    with pytest.raises(nibble.Error, match="takes 1 inputs, not 2"):
        prepared.run([gaussian(2), gaussian(2)])


def test_run_node(backend):
    [y] = backend.run_node(helper.make_node("Mul", ["x", "x"], ["y"]), [np.float32([2, 3])] * 2)
    assert y.tolist() == [4, 9]


def test_compatibility(backend):
    assert backend.is_compatible(written("g (float[1, 1, W] x) => (y) { y = MaxPool <kernel_shape = [3]> (x) }"))
    assert not backend.is_compatible(written("g (float[2] x) => (y) { y = Frobnicate(x) }"))
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")
