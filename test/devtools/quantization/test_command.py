"""`nibble quantize`."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import nibble
from support.command_line import refusal, succeed
from support.onnx_graphs import save_classifier


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    save_classifier()
    np.savez("partial.npz", x=np.load("samples.npz")["x"])


def test_the_command_writes_what_the_function_gives():
    succeed("quantize", "-", "-o", "a b.onnx", "--calibration", "samples.npz", stdin=Path("model.onnx").read_bytes())
    assert onnx.load("a b.onnx") == nibble.quantize_mxfp4("model.onnx", calibration=np.load("samples.npz")).model


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--method", "gptq"], "gptq needs calibration inputs"),
        (["--calibration", "partial.npz"], "partial.npz: it must be a .npz with an array for every input"),
        (["--calibration", "absent.npz"], "absent.npz: cannot read"),
        (["--exclude", "head"], "model.onnx: the pattern 'head' matches no layer"),
        (["--target", "gfx1"], "unknown target 'gfx1'"),
        (["-o", "absent/mx.onnx"], "-o must name a file in a folder that exists"),
    ],
)
def test_refusals_write_nothing(words, message):
    assert message in refusal("quantize", "model.onnx", "-o", "mx.onnx", *words)
    assert not Path("mx.onnx").exists()


def test_only_onnx_is_read():
    succeed("compile", "model.onnx", "--emit", "program", "-o", "model.mxt")
    assert "only an ONNX model can be quantised" in refusal("quantize", "model.mxt", "-o", "mx.onnx")
