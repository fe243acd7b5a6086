"""MiniLM, after ONNX Runtime's transformer optimiser, in the provider and as a saved program."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import nibble_runtime
from support.command_line import succeed
from support.onnx_graphs import run_onnxruntime
from support.sessions import placement, session

pytestmark = pytest.mark.models

TOKENS = 32


@pytest.fixture(scope="module")
def published():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="module")
def optimized(published):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(published, "bert", num_heads=12, hidden_size=384, opt_level=0)
    model.topological_sort()
    assert {"Attention", "SkipLayerNormalization"} <= {node.op_type for node in model.model.graph.node}
    return model.model


def sentences(count):
    ids = np.random.default_rng(count).integers(1000, 20000, (count, TOKENS))
    mask = np.arange(TOKENS) < TOKENS - 5 * np.arange(count)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def assert_close(outputs, model, inputs):
    np.testing.assert_allclose(outputs[0], run_onnxruntime(model, inputs)[0], atol=1e-4)


def test_it_runs_wholly_on_the_provider(optimized):
    opened = session(optimized, {"target": "cpu"}, {"session.disable_cpu_ep_fallback": "1"}, profiled=True)
    assert_close(opened.run(None, sentences(4)), optimized, sentences(4))
    assert placement(opened) == ["Nibble"]


@pytest.mark.parametrize("form", ["optimized", "published"])
def test_batches_share_their_weights(request, form):
    model = request.getfixturevalue(form)
    onnx.save(model := model if form == "optimized" else onnx.load(model), "m.onnx")
    succeed("compile", "m.onnx", "--cpu", "--dim-param", "@sequence_length", TOKENS, "--batch-sizes", "1,4")
    assert Path("m.nib").stat().st_size < 1.02 * Path("m.onnx").stat().st_size
    program = nibble_runtime.load("m.nib")
    assert program.batch_sizes == [1, 2, 3, 4]
    assert_close(program.run(sentences(3)), model, sentences(3))
