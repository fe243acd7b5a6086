import re
import subprocess
from importlib.metadata import distribution
from urllib.parse import unquote

import numpy as np
import pytest

from nibble.compilation import stages
from nibble.compilation.compiler import Options, compile_module
from nibble.compilation.stage_text import StageText
from nibble.graph import ops, originating
from nibble.targets import get_target
from nibble_runtime.session import Session
from support.running import module_of, random_inputs, tensor

DEBUG = Options(debug=True)
PRODUCT, ODD = "/layer.0/MatMul", 'é 名 "quoted" back\\slash\0\n\ts_endpgm */ ; end\\'
PRODUCTS = {"gfx950": "v_mfma", "sm_90": "wgmma.mma_async", "cpu:x86-64-v3": "vfmadd"}


def layer(x, product, activation):
    with originating(product):
        y = ops.Dot()(x, tensor(f"w{product}", "half", 64, 64))
    with originating(activation):
        return ops.Abs()(y)


MODULE = module_of(layer(tensor("x", "half", 64, 64), PRODUCT, ODD))


def instructions(assembly):
    """Each one without its comment, and the comment on the `.loc` line that covers it."""
    place = ""
    for line in assembly.split("\n"):
        if found := re.match(r"\t\.loc\t[^;#/]*(?:;|#|//) (.*)", line):
            place = unquote(found[1])
        elif re.match(r"\t[a-z@]|wgmma", line):
            yield re.sub(r"\s+(;|#|//) .*|\s+$", "", line), place


@pytest.mark.parametrize("target", PRODUCTS)
def test_instructions_stay_the_same_and_get_the_names_of_their_nodes(target):
    plain = list(instructions(stages.emit(MODULE, get_target(target), "asm")))
    named = list(instructions(stages.emit(MODULE, get_target(target), "asm", DEBUG)))
    assert [line for line, _ in named] == [line for line, _ in plain]
    assert next(place for line, place in named if PRODUCTS[target] in line).startswith(f"{PRODUCT}:1")
    assert any(place.startswith(f"{ODD}:1") for _, place in named)


def test_ptx_with_odd_names_assembles_and_is_not_marked_for_debugging(tmp_path):
    (tmp_path / "k.ptx").write_bytes(ptx := stages.emit(MODULE, get_target("sm_90"), "binary", DEBUG))
    assert b"\n.target sm_90a\n" in ptx
    ptxas = distribution("triton").locate_file("triton/backends/nvidia/bin/ptxas")
    assembled = subprocess.run([ptxas, "-arch=sm_90a", "k.ptx"], cwd=tmp_path, capture_output=True, text=True)
    assert (assembled.returncode, assembled.stderr) == (0, "")


@pytest.mark.parametrize("target", ["cpu", "gfx950"])
def test_a_program_holds_the_names_of_each_layer_and_computes_the_same(target):
    module = module_of(layer(layer(tensor("x", "half", 64, 64), "first_dot", "a"), "second_dot", "b"))
    plain, named = (compile_module(module, get_target(target), options) for options in (Options(), DEBUG))
    assert [re.findall(rb"[a-z]+_dot\0", x.kernel.code).count(b"second_dot\0") > 0 for x in named.launches] == [0, 1]
    assert all(b"first_dot" not in launch.kernel.code for launch in plain.launches)
    inputs = random_inputs(module)
    np.testing.assert_array_equal(Session(named).run(inputs)[0], Session(plain).run(inputs)[0])
    assert stages.emit(module, get_target(target), "migraphx", DEBUG).endswith("also computes 'second_dot', 'b'\n")


def test_names_survive_the_text_of_a_stage_and_text_without_them_gives_its_lines():
    target = get_target("gfx950")
    assert f"; {PRODUCT}:1" in stages.resume(
        StageText(stages.emit(MODULE, target, "kernel", DEBUG), "k.mlir"), None, "asm", DEBUG
    )
    assert re.search(
        r"; k\.mlir:\d+", stages.resume(StageText(stages.emit(MODULE, target, "tiled"), "k.mlir"), None, "asm", DEBUG)
    )
