"""The classification losses, against ONNX Runtime."""

import numpy as np
import pytest

from support.onnx_graphs import assert_agrees, run
from support.onnx_nodes import node, normal


@pytest.mark.parametrize("weights", [None, np.abs(normal(4))])
@pytest.mark.parametrize("ignored", [None, 2, -100])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(("op_type", "outputs"), [("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 2)])
def test_losses(op_type, outputs, reduction, ignored, weights):
    labels = np.array([[0, 3, ignored or 1], [2, 2, 1]])
    operands = (normal(2, 4, 3), labels) + (() if weights is None else (weights,))
    assert_agrees(*node(op_type, *operands, reduction=reduction, ignore_index=ignored, outputs=outputs))


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_sure_and_tied_predictions(target):
    scores = np.float32([[40, 0], [3, 3]])
    [loss] = run(*node("SoftmaxCrossEntropyLoss", scores, np.array([0, 1]), reduction="none"), target)
    np.testing.assert_allclose(loss, [np.exp(-40), np.log(2)], 1e-5)
