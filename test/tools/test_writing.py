"""The formats in which a program is written, the arguments that MIGraphX saves, `nibble time`, and logs."""

import json
import re
from pathlib import Path

import msgpack
import numpy as np
import pytest

from nibble.graph import ElementType, Module, Shape
from nibble.graph.value import parameter
from nibble.text.graphviz import to_graphviz
from support.command_line import refusal, succeed
from support.samples import dense


def assert_is_the_model(file, x, *words):
    succeed("run", file, "--input", "x=x.npy", "--dump-all", "out", *words)
    [output] = Path("out").iterdir()
    np.testing.assert_allclose(np.load(output), dense(x), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("flag", "file"), [("--text", "a.mxt"), ("--json", "a.json"), ("--binary", "a.mxr"), ("--py", "a.py")]
)
def test_a_flag_or_a_suffix_chooses_the_format(model, x, flag, file):
    succeed("read", model, "--batch", 3, "-o", file)
    assert (
        succeed("read", model, "--batch", 3, flag).data[:200] == Path(file).read_bytes()[:200]
    )  # Data may lie beside.
    assert_is_the_model(file, x, "--ref")


def test_the_flag_wins_over_the_suffix(model):
    succeed("verify", model, "--ref", "--json", "-o", "m.mxr")
    assert json.loads(Path("m.mxr").read_text())["version"] == 8


@pytest.mark.parametrize(
    "command", [["compile", "--binary"], ["compile"], ["run"], ["perf", "-n", 1], ["time", "-n", 1]]
)
def test_a_compiled_program_is_saved_under_any_name(model, x, command):
    succeed(*command, model, "--cpu", "--batch", 3, "-o", "m.mxr")
    assert succeed("read", "m.mxr").text == succeed("compile", model, "--cpu", "--batch", 3, "--text").text
    assert_is_the_model("m.mxr", x, "--migraphx")


@pytest.mark.parametrize("format", ["json", "py"])
def test_formats_without_machine_code_hold_the_graph_after_its_passes(model, x, format):
    succeed("compile", model, "--target", "gfx950", "--batch", 3, f"--{format}", "-o", f"m.{format}")
    assert_is_the_model(f"m.{format}", x, "--cpu")


def test_the_reference_has_a_graph_for_its_launches(model):
    assert "relu(@2)" in succeed("compile", model, "--ref", "--text").text


def test_a_format_is_not_a_stage(model):
    assert "takes neither --emit" in refusal("compile", model, "--text", "--emit", "asm")


def test_drawing(model):
    drawing = succeed("read", model, "-g").text
    assert r'"@2" [label="dot\nfloat_type, {1, 16}, {16, 1}\n/MatMul"];' in drawing
    assert re.findall(r'"@(\d)" -> "@(\d)"', drawing) == [("0", "2"), ("1", "2"), ("2", "3"), ("3", "4")]
    labels = re.findall('label="(.*)"', succeed("compile", model, "--cpu", "--graphviz", "--brief").text)
    assert labels == ["x", "@literal", "mlir_dot_relu", "@return"]


def test_a_name_stays_text_in_a_drawing():
    x = parameter('a"];\n\\N &lt;', Shape(ElementType.F32, (1,)))
    assert r'[label="\"a\\\"];\\n\\\\N &amp;lt;\""];' in to_graphviz(Module((x,), (x,)), brief=True)


def test_saved_arguments(model, x):
    shape = {"type": "float_type", "lens": [3, 8], "strides": [8, 1]}
    Path("x.msgpack").write_bytes(msgpack.packb({"shape": shape, "data": [x.tobytes()]}))
    assert not succeed("run", "--load-arg", "@x", "x.msgpack", model, "--ref", "--output", "y=y.npy").errors
    np.testing.assert_allclose(np.load("y.npy"), dense(x), 1e-5)
    assert "--load-arg: there is no input 'z'" in refusal("run", model, "--load-arg", "@z", "x.msgpack")
    assert "given twice" in refusal("run", model, "--load-arg", "@x", "x.msgpack", "--fill0", "x")
    assert "x.npy" in refusal("run", model, "--load-arg", "@x", "x.npy")
    assert "and then a file" in refusal("run", model, "--load-arg", "@x")


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_time(model, target):
    assert float(re.fullmatch(r"Total time: ([\d.]+)ms\n", succeed("time", model, f"--{target}", "-n", 3).text)[1]) > 0


def test_the_emulator_is_not_timed(model):
    assert succeed("time", model, "--target", "gfx950").text.startswith("Estimate: at least")


def test_log_levels(model):
    def kinds(level):
        errors = succeed("--log-level", level, "run", model, "--ref", "-O").errors
        return {line.partition(":")[0] for line in errors.splitlines()}

    assert list(map(kinds, ["error", 3, "debug", 5])) == [
        set(),
        {"note"},
        {"note", "debug"},
        {"note", "debug", "trace"},
    ]
    assert "cannot read" in refusal("run", "absent.onnx", "--log-level", "none")
    assert "must be one of none, 0" in refusal("run", model, "--log-level", "loud")


def test_log_files_keep_what_they_held(model):
    first = succeed("run", model, "--ref", "--log-file", "a.log", "b.log").errors
    second = refusal("run", "absent.onnx", "--log-file", "a.log")
    assert (Path("a.log").read_text(), Path("b.log").read_text()) == (f"{first}{second}\n", first)
    assert "absent/a.log: cannot write" in refusal("onnx", "--log-file", "absent/a.log")
    assert "/dev/full: cannot write" in succeed("run", model, "--ref", "--log-file", "/dev/full").errors
