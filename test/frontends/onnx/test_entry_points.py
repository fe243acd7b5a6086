"""`nibble.onnx` in a fresh process, where the order of imports shows."""

import subprocess
import sys


def test_a_parser_registered_before_any_model_is_read_replaces_the_builtin_one():
    script = """
import nibble
from nibble.builders.activations import swish

nibble.onnx.parser.parses("Gelu")(swish)
assert nibble.onnx.parser.find_parser("", "Gelu", 20).function is swish
assert "Gelu" in nibble.onnx.coverage.supported_operators()
assert nibble.onnx.check.Report("m.onnx", (nibble.onnx.check.Problem("file", "", "empty"),)).text() == "m.onnx: empty"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
