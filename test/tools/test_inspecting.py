import json
import re
from pathlib import Path

import onnx
import pytest

import nibble
from nibble import text
from support.command_line import attempt, refusal, succeed
from support.samples import mx_network, onnx_model


@pytest.mark.parametrize(
    ("words", "batch"),
    [
        ("m.onnx", 1),
        ("--batch 4 m.onnx", 4),
        ("--input-dim @x 5 8 m.onnx", 5),
        ("m.onnx --batch 2 --input-dim @x 0 8", 0),
        ("--dim-param @unused 2 @batch 6 m.onnx", 6),
    ],
)
def test_params_shows_the_lengths_chosen(model, words, batch):
    assert succeed("params", *words.split()).text == f"x: float_type, {{{batch}, 8}}, {{8, 1}}\n"


def test_the_kind_of_a_file_is_told_from_its_contents(model):
    listing = succeed("read", model).data
    succeed("read", model, "-o", "m.nib")
    for content in (model.read_bytes(), listing, Path("m.nib").read_bytes()):
        Path("nameless").write_bytes(content)
        assert succeed("read", "nameless").data == succeed("read", "-", stdin=content).data == listing
    assert nibble.load("m.nib") == nibble.parse_onnx(model)


def test_text_and_its_side_file_can_be_moved(model):
    Path("here").mkdir()
    succeed("read", model, "-o", "here/m.mxt")
    Path("here").rename("there")
    assert succeed("read", "there/m.mxt").data == succeed("read", model).data


def test_passes_run_in_order_with_their_options():
    text.write_file(text.Listing(mx_network(depth=1)), Path("mx.mxt"))

    def after(*passes):
        return succeed("read", "mx.mxt", *(word for name in passes for word in ("--apply-pass", name))).text

    assert "= quant_dot(" in after("simplify_qdq{use_mx_quant=true}")
    assert "= quant_dot(" not in after("simplify_qdq{use_mx_quant=0, remove_qdq_only=false}")
    assert "= pack_fp4" not in after("simplify_qdq{remove_qdq_only}")
    assert after("propagate_constant", "fuse").startswith("// nibble.stage = fused\n")


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("polish", "unknown pass 'polish'; write NAME or NAME{key=value}, with one of "),
        ("simplify_qdq{", "unknown pass 'simplify_qdq{'"),
        ("simplify_qdq{fast=1}", "has no option 'fast'; it has remove_qdq_only, use_mx_quant"),
        ("simplify_qdq{use_mx_quant=maybe}", "takes a bool, not 'maybe'"),
    ],
)
def test_a_misspelt_pass_is_refused(model, spelling, message):
    assert message in refusal("read", model, "-p", spelling)


def test_operators_are_listed():
    assert {"quant_dot", "pack_fp4"} < set(succeed("op", "--list").text.split())
    assert json.loads(succeed("op", "argmax").text) == {"axis": 0, "select_last_index": False}
    assert {"MatMul", "MXQuantizeDequantize"} < set(succeed("onnx", "-l").text.split())
    assert "unknown operator 'frob'" in refusal("op", "frob")


def test_check_reports_every_problem_and_compile_refuses_with_the_same(model):
    assert "supported" in succeed("check", model).text
    assert json.loads(succeed("check", "-", "--json", stdin=succeed("read", model).data).text)["ok"]

    graph = "g (float[2] x) => (float[2] y) { a = Frob(x)  b = Frob(a)  y = com.ryzenai.DynamicPad(b) }"
    onnx.save(onnx_model(graph), "odd.onnx")
    report, as_json = attempt("check", "odd.onnx"), attempt("check", "odd.onnx", "--json")
    assert (report.status, as_json.status) == (1, 1)
    assert [problem["count"] for problem in json.loads(as_json.text)["problems"]] == [2, 1]
    refused = attempt("compile", "odd.onnx")
    assert (refused.status, refused.errors) == (2, f"error: {report.text}")


def test_perf_times_each_kernel(model):
    header, kernel, total = succeed("perf", model, "--cpu", "-n", 3).text.splitlines()
    assert header.split()[:4] == ["ms", "share", "launches", "kernel"]
    assert re.match(r"[\d.]+ +100.0% +1 +mlir_dot_relu", kernel)
    assert re.fullmatch(r"Total time: [\d.e-]+ms a run, over 3 on cpu", total)
    assert "no kernels to time" in refusal("perf", model, "--ref")


def test_perf_reports_no_time_from_the_emulator(model):
    assert (
        "in the emulator of gfx950; nothing was timed"
        in succeed("perf", model, "--target", "gfx950", "--detailed").text
    )
