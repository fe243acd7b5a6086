import re

import pytest
from huggingface_hub import hf_hub_download

from support.amd import CHIPS
from support.command_line import succeed

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    path = tmp_path_factory.mktemp("explain") / "minilm.onnx"
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    succeed("quantize", model, "--activations", "fp4", "-o", path)
    return path


@pytest.mark.parametrize("target", ["cpu", *CHIPS, "sm_90"])
def test_the_page_is_small_and_counts_the_mx_products(quantized, target):
    page = succeed("explain", quantized, "--target", target, "--dim-param", "@sequence_length", 128, "-o", "-")
    assert len(page.data) < 1_500_000
    assert re.findall(r"on an MX instruction</dt><dd>(\d+)", page.text) == ["24" if target == "gfx950" else "0"]
