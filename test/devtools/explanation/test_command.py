"""`nibble explain` on each kind of file."""

import re
from pathlib import Path

import onnx
import pytest

import nibble
from support.command_line import refusal, succeed
from support.samples import onnx_model, reducing_model

pytestmark = pytest.mark.usefixtures("in_empty_folder")

FUNCTION = """
func.func @gemm(%a: !migraphx.shaped<64x64xf16, 64x1>, %b: !migraphx.shaped<64x64xf16, 1x64>)
    -> !migraphx.shaped<64x64xf16, 64x1> attributes {rock.arch = "gfx942", rock.kernel = "mixr"} {
  %0 = migraphx.dot %a, %b {perf_config = "tile:m=64,n=64,k=64,part_m=32,part_n=32"}
      : <64x64xf16, 64x1>, <64x64xf16, 1x64> -> <64x64xf16, 64x1>
  return %0 : !migraphx.shaped<64x64xf16, 64x1>
}
"""


def page(*words, **options):
    return succeed("explain", *words, "-o", "-", **options).text


def without_title(text):
    return re.sub(r"<title>.*explain</title>|<h1>.*</h1>", "", text)


def test_the_page_is_named_after_the_file_and_is_the_same_each_time(model):
    assert "m.html" in succeed("explain", model, "--target", "gfx942").errors
    written = Path("m.html").read_text()
    assert written == page(model, "--target", "gfx942")
    assert "estimates from the peak rates of MI300X. Nothing was run or timed" in written


@pytest.mark.parametrize("stage", ["program", "fused"])
def test_graph_text_gives_the_page_of_its_model(model, stage):
    text = succeed("compile", model, "--target", "gfx942", "--emit", stage).data
    assert without_title(page("-", stdin=text)) == without_title(page(model, "--target", "gfx942"))


def test_a_saved_graph_is_explained(model):
    nibble.save(nibble.parse_onnx(model), "saved.nib")
    assert "/MatMul" in page("saved.nib", "--target", "cpu")


def test_an_mlir_function_keeps_its_target_and_its_tile():
    text = page("-", stdin=FUNCTION.encode())
    assert '<span class="target">gfx942</span>' in text
    assert "<dd>64 × 64 × 64</dd>" in text


def test_a_program_without_kernels_has_a_page():
    onnx.save(onnx_model("g (float[0] x, float[2] unused) => (float[0] y) { y = Neg(x) }"), "empty.onnx")
    text = page("empty.onnx", "--target", "cpu")
    assert "<dt>launches</dt><dd>0</dd>" in text
    assert "input f32[2]" in text


def test_what_has_no_graph_or_no_kernels_is_refused(model):
    succeed("compile", model, "--target", "cpu", "-o", "compiled.nib")
    onnx.save(reducing_model(), "reducing.onnx")
    assert "holds no graph" in refusal("explain", "compiled.nib")
    assert "no graph until it is run" in refusal("explain", "reducing.onnx")
    assert "target ref has no kernels" in refusal("explain", model, "--ref")
    assert not list(Path().glob("*.html"))


def test_the_model_is_not_overwritten(model):
    before = Path(model).read_bytes()
    assert "would overwrite" in refusal("explain", model, "-o", model)
    assert Path(model).read_bytes() == before
