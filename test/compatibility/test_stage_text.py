"""The text of each stage, as the released compiler printed it, still parses, compiles and gives the right values."""

import re
import tarfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nibble
from nibble_runtime import saved
from nibble_runtime.session import Session
from support.command_line import attempt, succeed
from support.running import assert_close, require_device

on_each_machine = pytest.mark.parametrize("target", ["cpu", "gfx950", "sm_90"])

_LAUNCH = re.compile(r"func @(\w+)\(.*nibble\.launch = \{block = (\d+) : i64, grid = (\d+) : i64, .*shared = (\d+)")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("Inputs") / "stages.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_right_values(run, values_file):
    """NumPy's format holds bf16 as opaque items."""
    values = {name: x.view(bfloat16) if x.dtype.kind == "V" else x for name, x in np.load(values_file).items()}
    wanted = [values.pop(name) for name in list(values) if name.startswith("output_")]
    for got, want in zip(run(values), wanted, strict=True):
        assert_close(np.asarray(got), want)


@cache
def binary_of(llvm_text):
    """Cached, as the stages of one program often lead to the same text, and LLVM takes most of the time."""
    return succeed("compile", "-", "--emit", "binary", stdin=llvm_text.encode()).data


def with_code(executable, code, llvm_text):
    """The released launches and packed weights, which that text was written for, around code that was compiled now."""
    kernels = dict.fromkeys(launch.kernel for launch in executable.launches)  # The text has them in this order.
    for old, (symbol, block, grid, shared) in zip(list(kernels), _LAUNCH.findall(llvm_text), strict=True):
        kernels[old] = replace(old, symbol=symbol, code=code, block=int(block), grid=int(grid), shared=int(shared))
    return replace(executable, launches=tuple(replace(x, kernel=kernels[x.kernel]) for x in executable.launches))


@on_each_machine
@pytest.mark.parametrize("name", ["floats", "mxfp4", "sums"])
def test_the_saved_program(released, name, target):
    [executable] = saved.load(released / target / f"{name}.nib").executables
    require_device(target)
    assert_right_values(Session(executable).run, released / f"{name}.npz")


@on_each_machine
@pytest.mark.parametrize("stage", ["program", "fused"])
@pytest.mark.parametrize("name", ["floats", "mxfp4"])
def test_graph_text(released, name, stage, target, tmp_path):
    succeed("compile", released / target / f"{name}.{stage}.mxt", "-o", tmp_path / "now.nib")
    require_device(target)
    assert_right_values(nibble.load(tmp_path / "now.nib").run, released / f"{name}.npz")


@on_each_machine
@pytest.mark.parametrize("stage", ["migraphx", "kernel", "tiled", "llvm"])
@pytest.mark.parametrize("name", ["floats", "mxfp4", "sums"])
def test_mlir_text(released, name, stage, target):
    file = released / target / f"{name}.{stage}.mlir"
    parsed = attempt(file, tool="nibble-opt")
    assert parsed.status == 0, parsed.errors
    llvm = succeed("compile", file, "--emit", "llvm").text
    code = binary_of(llvm)
    symbols = [symbol for symbol, *_ in _LAUNCH.findall(llvm)]
    assert symbols and all(symbol.encode() in code for symbol in symbols)
    # A `migraphx` function leaves the packing of its weights open, and Hopper's tensor maps are now passed by value.
    if target != "sm_90" and (stage != "migraphx" or name == "sums"):
        [executable] = saved.load(released / target / f"{name}.nib").executables
        assert_right_values(Session(with_code(executable, code, llvm)).run, released / f"{name}.npz")
