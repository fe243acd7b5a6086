from pathlib import Path

import numpy as np
import pytest

from support.command_line import refusal, succeed
from support.samples import dense

READABLE_STAGES = ["program", "fused", "migraphx", "kernel", "tiled", "llvm"]


def emitted(file, stage, *options, stdin=b""):
    return succeed("compile", file, "--emit", stage, *options, stdin=stdin).data


@pytest.mark.parametrize("stage", READABLE_STAGES)
def test_each_stage_names_its_target_and_gives_the_same_binary(model, stage):
    source = emitted(model, stage, "--target", "gfx950")
    assert emitted("-", "binary", stdin=source) == emitted(model, "binary", "--target", "gfx950")


def test_fusing_twice_changes_nothing(model):
    fused = emitted(model, "fused", "--cpu")
    assert emitted("-", "fused", stdin=fused) == fused
    assert "comes after program" in refusal("compile", "-", "--emit", "program", stdin=fused)


def test_the_generic_form_and_debug_information_are_asked_for(model):
    plain = emitted(model, "migraphx", "--cpu")
    assert b" = migraphx.dot " in plain and b"loc(" not in plain
    assert b' = "migraphx.dot"(' in emitted(model, "migraphx", "--cpu", "--mlir-print-op-generic")
    assert b'loc("/MatMul")' in emitted(model, "migraphx", "--cpu", "-g")


def test_fast_math_can_be_disabled():
    Path("p.mxt").write_text("""
        x = @param:x -> float, {8}
        variance = @param:variance -> float, {1}
        deviation = sqrt(variance)
        spread = multibroadcast[out_lens={8}](deviation)
        y = div(x, spread)
    """)
    assert b"= div(" not in emitted("p.mxt", "fused", "--cpu")
    assert b"= div(" in emitted("p.mxt", "fused", "--cpu", "--disable-fast-math")


@pytest.mark.parametrize("target", ["ref", "cpu", "gfx950"])
@pytest.mark.parametrize("options", [[], ["--emit", "program"], ["--emit", "fused"]], ids=["saved", "program", "fused"])
def test_what_is_written_runs_on_the_target_that_it_names(model, x, target, options):
    succeed("compile", model, "--batch", 3, "--target", target, *options, "-o", "out")
    model.unlink()
    succeed("run", "out", "--input", "x=x.npy", "--output", "y=y.npy")
    np.testing.assert_allclose(np.load("y.npy"), dense(x), atol=1e-5)


def test_a_migraphx_function_takes_its_weights_as_inputs(model):
    Path("m.mlir").write_bytes(emitted(model, "migraphx", "--cpu"))
    assert len(succeed("params", "m.mlir").text.splitlines()) == 2
    assert succeed("verify", "m.mlir").text.endswith("PASSED on cpu\n")


def test_a_saved_program_is_named_after_the_model_and_never_replaces_its_input(model):
    assert "saved as m.nib" in succeed("compile", model, "--target", "gfx950").errors
    assert succeed("compile", model, "--target", "gfx950", "-o", "-").data == Path("m.nib").read_bytes()
    assert "would overwrite m.nib" in refusal("compile", "m.nib")


def test_a_compiled_program_holds_launches_but_no_graph(model):
    succeed("compile", model, "--target", "gfx950")
    assert succeed("params", "m.nib").text == succeed("params", model).text
    assert "\nlaunch mlir_dot_relu" in succeed("read", "m.nib").text
    assert refusal("run", "m.nib", "--target", "sm_90").endswith(
        "m.nib: the program was compiled for gfx950, not sm_90"
    )
    assert "holds no graph" in refusal("compile", "m.nib", "--emit", "asm")
    assert "holds no graph" in refusal("verify", "m.nib")
