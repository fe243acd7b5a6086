"""MLIR's own passes run on the text of every stage, which afterwards still gives the right values."""

import numpy as np
import pytest

import nibble
from nibble import text
from nibble.graph import ElementType, mx, ops, reference
from support.command_line import attempt, succeed
from support.running import assert_close, module_of, random_inputs, require_device, tensor

PASSES = ["--remove-dead-values", "--symbol-dce", "--inline", "--cse", "--canonicalize", "--sccp"]


def every_form():
    """Each kernel has buffers that some of its scalar functions do not use, which makes those arguments dead."""
    x, w = tensor("x", "half", 16, 64), tensor("w", "half", 32, 64)
    product = ops.Relu()(ops.Dot()(x, w.swapped))
    attention = ops.Dot()(ops.Softmax(1)(ops.Dot()(x, w.swapped * 0.125)), w)
    rows = tensor("rows", "float", 3, 64)
    gathered = ops.Gather(0)(rows, tensor("i", "int64", 5)).pad_end(-1, 3)
    scales = mx.repeat_blocks(tensor("s", "fp8e8m0", 32, 2), 1, 64)
    weights = ops.DequantizeLinear()(ops.UnpackFp4(1)(tensor("codes", "fp4x2", 32, 32)), scales)
    packed = ops.Dot()(rows, weights.convert(ElementType.F32).swapped)
    return module_of(product, attention, gathered, packed, ops.Softmax(1)(rows), ops.PrefixScanSum(1)(rows))


@pytest.fixture(scope="module", params=["cpu", "gfx950", "sm_90"])
def stages(request, tmp_path_factory):
    """The target, and a folder with the text of each of its stages."""
    folder = tmp_path_factory.mktemp(request.param)
    text.write_file(text.Listing(every_form()), file := folder / "program.mxt")
    for stage in ("migraphx", "kernel", "tiled", "llvm"):
        succeed("compile", file, "--target", request.param, "--emit", stage, "-o", file := folder / f"{stage}.mlir")
    return request.param, folder


def transformed(file, *passes):
    outcome = attempt(file, *passes, "-o", result := file.with_name("transformed.mlir"), tool="nibble-opt")
    assert outcome.status == 0, outcome.errors
    return result


@pytest.mark.parametrize("stage", ["migraphx", "kernel", "tiled", "llvm"])
def test_the_values_stay_right(stages, stage):
    target, folder = stages
    file = transformed(folder / f"{stage}.mlir", *PASSES, *reversed(PASSES))
    succeed("compile", file, "-o", folder / "program.nib")
    require_device(target)
    module = every_form()
    scales = np.arange(120, 128, dtype=np.uint8).repeat(8).reshape(32, 2).view(ElementType.E8M0.dtype)
    inputs = random_inputs(module, i=np.array([2, 0, -1, 1, 2]), s=scales)
    outputs = nibble.load(folder / "program.nib").run(inputs)
    for got, want in zip(outputs, reference.run(module, list(inputs.values())), strict=True):
        assert_close(np.asarray(got), want)


def test_scalar_functions_outlive_privatizing(stages):
    """They are made public again, as `--remove-dead-values` would abort on a form that names a private one."""
    file = stages[1] / "kernel.mlir"
    kernels = [line.split("@")[1].split("(")[0] for line in file.read_text().splitlines() if "func.func" in line]
    privatize = f"--symbol-privatize=exclude={','.join(name for name in kernels if '.' not in name)}"
    assert transformed(file, privatize, "--remove-dead-values", "--symbol-dce").read_text() == file.read_text()
