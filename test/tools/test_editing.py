"""The options that cut, simplify and quantise a program as it is loaded."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibble.graph import ElementType, Module, Shape, ops, reference
from nibble.graph.excerpts import trim
from nibble.graph.value import literal, parameter
from nibble.passes.int4_weights import round_weights_to_int4
from nibble.passes.migraphx_names import eliminate_pad
from support.command_line import refusal, succeed
from support.samples import WEIGHTS, dense


def result(*words, name="y"):
    succeed("run", *words, "--ref", "--output", f"{name}=result.npy")
    return np.load("result.npy")


def test_trimming_counts_the_return(model, x):
    np.testing.assert_allclose(result(model, "-t", 1, "--input", "x=x.npy", name="output_0"), dense(x), 1e-5)
    np.testing.assert_allclose(result(model, "-t", 2, "--input", "x=x.npy", name="output_0"), x @ WEIGHTS, 1e-5)
    assert "cannot trim 9 instructions off a program of 5" in refusal("read", model, "--trim", 9)


def test_what_a_trimmed_program_reads_is_its_input(model):
    assert succeed("params", model, "-t", 1, "-s", 1).text == "x0: float_type, {1, 16}, {16, 1}\n"
    np.save("x0.npy", x0 := np.linspace(-1, 1, 16, dtype=np.float32)[None])
    assert (result(model, "-s", 1, "--input", "x0=x0.npy") == np.maximum(x0, 0)).all()


@given(st.integers(0, 8), st.integers(0, 10))
def test_a_trimmed_program_computes_what_the_whole_does(removed, size):
    x = parameter("x0", Shape(ElementType.F32, (3, 3)))
    a = ops.Exp()(x)
    b = ops.Dot()(a.transpose((1, 0)), -literal(WEIGHTS[:3, :3]))
    whole = Module((x,), (ops.Tanh()(b) * a, b))
    known = dict(reference.trace(whole.outputs, {x: WEIGHTS[3:6, :3]}))
    cut, wanted = trim(whole, removed, size), [whole.values[-removed]] if removed else whole.outputs
    assert len(cut.named_parameters) == len(cut.parameters)
    assert not size or sum(isinstance(v.op, ops.Exp | ops.Dot | ops.Tanh | ops.Mul) for v in cut.values) <= size + 1
    originals = {}
    pairs = list(zip(cut.outputs, wanted, strict=True))
    for copy, original in pairs:
        originals[copy] = known[original]
        pairs += zip(copy.inputs, original.inputs, strict=False)
    got = reference.run(cut, [originals.get(value, known[x]) for value in cut.parameters])
    np.testing.assert_array_equal(got, [known[value] for value in wanted])


def test_literals_become_inputs(model, x):
    assert "@literal" not in succeed("read", model, "--replace-literals").text
    np.save("w.npy", -WEIGHTS)
    got = result(model, "--replace-literals", "--input", "x=x.npy", "literal0=w.npy")
    np.testing.assert_allclose(got, dense(-x), 1e-5)


@pytest.mark.parametrize("flags", [["--replace-literals"], ["--trim", 2]])
def test_an_excerpt_is_not_compared_with_the_whole_model(model, flags):
    assert "whole and with its literals" in refusal("verify", model, "--ref", "--against", "onnxruntime", *flags)


@pytest.mark.parametrize("mode", list(ops.PadMode))
@pytest.mark.parametrize(
    ("pads", "value"), [((0, 0, 1, 0, 0, 0, 2, 3), 0), ((0, 0, 1, 1) * 2, 1), ((1, 0, 1, 1) * 2, 0)]
)
def test_only_zeros_round_an_image_join_a_convolution(mode, pads, value):
    x = parameter("x", Shape(ElementType.F32, (1, 2, 8, 8)))
    y = ops.Convolution(padding=(1, 2), stride=(2, 1))(
        ops.Pad(mode, pads, value)(x), literal(WEIGHTS.reshape(8, 2, 2, 4))
    )
    after, image = eliminate_pad(before := Module((x,), (y,))), WEIGHTS.reshape(x.lens)
    np.testing.assert_array_equal(reference.run(after, [image]), reference.run(before, [image]))
    assert (len(after.values) == 3) == (mode is ops.PadMode.constant and not value and not pads[0])


def test_passes_apply_to_what_is_compiled(model):
    assert "half_type" in succeed("compile", model, "-p", "quantize_fp16", "--emit", "program").text


@pytest.mark.parametrize(("flag", "type", "error"), [("--int8", "int8_type", 0.02), ("--fp8", "fp8e4m3fn_type", 0.08)])
def test_products_are_quantised_for_the_inputs_given(model, x, flag, type, error):
    np.save("x.npy", x := 1000 * x)
    assert 0 < np.abs(result(model, flag, "--input", "x=x.npy") - dense(x)).max() < error * dense(x).max()
    words = "compile", model, flag, "--batch", 3, "--cpu"
    assert type in (outcome := succeed(*words, "--emit", "program")).text
    assert "calibrated on made-up contents of 'x'" in outcome.errors
    assert not succeed(*words, "--input", "x=x.npy", "-o", "m.nib").errors
    succeed("run", "m.nib", "--input", "x=x.npy", "--output", "y=y.npy")
    assert np.abs(np.load("y.npy") - dense(x)).max() < error * dense(x).max()


def test_int4_weights_have_sixteen_levels(model):
    np.save("eye.npy", np.eye(8, dtype=np.float32))
    weights = result(model, "--int4-weights", "-t", 2, "--input", "x=eye.npy", name="output_0")
    step = np.ptp(WEIGHTS) / 15
    assert len(np.unique(weights)) <= 16
    assert np.abs(weights - WEIGHTS).max() <= step / 2
    succeed("verify", model, "--int4-weights", "--fp16", "--cpu")


@pytest.mark.parametrize("weights", [WEIGHTS, 0 * WEIGHTS, np.where(WEIGHTS > 2, np.inf, WEIGHTS)])
def test_int4_weights_are_found_beneath_views_and_left_if_they_have_no_range(weights):
    x = parameter("x", Shape(ElementType.F32, (2, 8, 3)))
    y = ops.Dot()(x.transpose((0, 2, 1)), literal(weights.T).transpose((1, 0)).broadcast_to((2, 8, 16)))
    values = round_weights_to_int4(Module((x,), (y,))).values
    assert any(value.type is ElementType.U8 for value in values) == (weights is WEIGHTS)


def test_tuning_first(model, monkeypatch):
    monkeypatch.setenv("NIBBLE_TUNING_FILE", "winners.json")
    succeed("run", model, "--ref", "--exhaustive-tune")
    assert not Path("winners.json").exists()
    succeed("compile", model, "--cpu", "--exhaustive-tune")
    assert "-m 1 -n 16 -k 8" in Path("winners.json").read_text()
    assert "compiled already" in succeed("run", "m.nib", "--exhaustive-tune").errors


def test_a_format_can_be_forced(model):
    model.rename("m.json")
    succeed("read", "m.json", "--onnx", "--json", "-o", "json.onnx")
    succeed("read", "json.onnx", "--migraphx-json", "--binary", "-o", "mxr.onnx")
    assert succeed("params", "mxr.onnx", "--migraphx").text.startswith("x: float_type, {1, 8}")
    assert "mxr.onnx" in refusal("params", "mxr.onnx", "--migraphx-json")
