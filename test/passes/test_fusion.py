"""Fusion's reasons: each has a lit test, and `nibble explain` gives them."""

from pathlib import Path

import pytest

from nibble.passes.fusion import Obstacle
from support.command_line import succeed

TESTS = Path(__file__).parent / "fusion"

FUNCTION = """
func.func @f(%a: !migraphx.shaped<8x8xf32, 8x1>) -> !migraphx.shaped<8x1xf32, 1x1> {
  %0 = migraphx.dot %a, %a : <8x8xf32, 8x1>, <8x8xf32, 8x1> -> <8x8xf32, 8x1>
  %1 = migraphx.reduce_sum %0 {axes = [1]} : <8x8xf32, 8x1> -> <8x1xf32, 1x1>
  return %1 : !migraphx.shaped<8x1xf32, 1x1>
}
"""


@pytest.mark.parametrize("obstacle", Obstacle)
def test_every_obstacle_has_a_lit_test(obstacle):
    name = obstacle.name.lower().replace("_", "-")
    assert f": {obstacle.value}\n" in (TESTS / f"refuses-{name}.mxt").read_text()


def test_the_page_and_the_list_give_the_reason_for_an_mlir_function():
    reason, words = Obstacle.PRODUCT_AND_REDUCTION.value, ("explain", "-", "--target", "cpu")
    assert succeed(*words, "--text", stdin=FUNCTION.encode()).text.splitlines() == [
        "launch 1: kernel 1, f_launch0",
        "launch 2: kernel 2, f_launch1",
        f"  not fused with launch 1: {reason}",
    ]
    assert f">launch 1</a>: {reason}." in succeed(*words, "-o", "-", stdin=FUNCTION.encode()).text


def test_an_operator_outside_the_kernels_of_fused_text_has_a_reason_too():
    fused = (TESTS / "refuses-as-written.mxt").read_text().replace("n = kernel(e), [second]", "n = tanh(e)")
    listed = succeed("explain", "-", "--text", stdin=fused.encode()).text
    assert listed.endswith(f"mlir_tanh\n  not fused with launch 1: {Obstacle.AS_WRITTEN.value}\n")


def test_the_text_of_the_migraphx_stage_keeps_its_nodes(model):
    succeed("compile", model, "--target", "cpu", "--emit", "migraphx", "-o", "s.mlir")
    assert succeed("explain", "s.mlir", "--text").text == succeed("explain", model, "--target", "cpu", "--text").text


def test_verify_counts_a_launch_with_several_results_once():
    assert "  1 of 1 ok;" in succeed("verify", TESTS / "joins-residual-and-norm.mxt", "--target", "cpu").text
