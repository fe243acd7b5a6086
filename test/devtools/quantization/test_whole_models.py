"""MiniLM, quantised."""

import onnx
import pytest
from huggingface_hub import hf_hub_download

import nibble
from support.command_line import succeed

pytestmark = pytest.mark.models


@pytest.mark.parametrize(("activations", "target"), [(None, "cpu"), ("fp4", "gfx950")])
def test_minilm_is_standard_small_and_passes_verify(tmp_path, activations, target):
    minilm, path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tmp_path / "mx.onnx"
    report = nibble.quantize_mxfp4(minilm, path, activations=activations, target=target).report
    assert report.bits_per_value == 4.25
    assert [layer.native for layer in report.layers if layer.outcome] == [bool(activations)] * 36
    onnx.checker.check_model(path, full_check=True)
    print(succeed("verify", path, "--target", target, "--dim-param", "@sequence_length", 16).text)
