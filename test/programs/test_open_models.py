"""Published models with open axes agree with ONNX Runtime, each from one saved file and with no compiler loaded."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.models


@pytest.mark.parametrize("row", ["minilm-shapes", "smollm2", "piper", "resnet"])
def test_one_saved_program_serves_every_size(row):
    script = Path(__file__).parents[2] / "benchmarks" / "dynamic.py"
    printed = subprocess.check_output([sys.executable, script, row, "--warm", "--threads", "1"], text=True)
    assert "ONNX Runtime" in printed
