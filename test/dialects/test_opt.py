"""The command line of nibble-opt, called in this process."""

import io
import re
import tempfile
from pathlib import Path

import pytest

from nibble_dialects import Diagnostic
from nibble_tools import opt

CARRIER = """\
func.func @f(%p: !migraphx.shaped<4xf8E4M3FN, 1>) {
  %0 = migraphx.unpack %p {axis = 0 : i64} : <4xf8E4M3FN, 1> -> <8xf8E4M3FN, 1>
  %unused = arith.constant 7 : i32
  return
}
"""
BROKEN = CARRIER.replace("axis = 0", "axis = 3")


@pytest.fixture
def run(capsys, monkeypatch):
    def run(text, *arguments):
        data = text.encode() if isinstance(text, str) else text
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return opt.main(arguments), *capsys.readouterr()

    return run


def dumped(log):
    return re.findall(r"IR Dump (\w+ [\w-]+)", log)


def test_python_and_native_passes_run_in_the_order_given(run):
    pipeline = "builtin.module(func.func(migraphx-realize-fp4, canonicalize{max-iterations=2 top-down=true}))"
    status, out, log = run(CARRIER, "-symbol-dce", "--pass-pipeline", pipeline, "--cse", "-mlir-print-ir-after-all")
    assert status == 0
    assert dumped(log) == ["After symbol-dce", "After migraphx-realize-fp4", "After canonicalize", "After cse"]
    assert "8xf4E2M1FN" in out and "arith.constant" not in out


def test_ir_is_printed_around_the_named_passes_only(run):
    flags = ["--cse", "--migraphx-realize-fp4", "--mlir-print-ir-before=cse", "--mlir-print-ir-after=cse"]
    _, _, log = run(CARRIER, *flags, "--mlir-timing")
    assert dumped(log) == ["Before cse", "After cse"]
    assert log.count("arith.constant") == 1
    assert re.findall(r"%\)  (\S+)", log) == ["cse", "migraphx-realize-fp4", "Total"]


def test_a_pass_for_one_kind_of_operation_is_nested_for_it(run):
    kernel = "gpu.module @m { gpu.func @k() kernel { gpu.return } }"
    status, out, _ = run(kernel, "--convert-gpu-to-rocdl=chipset=gfx950 use-bare-ptr-memref-call-conv=true")
    assert status == 0 and "rocdl.kernel" in out


def test_target_is_set_on_the_module(run):
    assert 'module attributes {nibble.target = "gfx950"}' in run(CARRIER, "--target", "gfx950")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--frobnicate"], "unknown pass or option 'frobnicate'"),
        (["--canonicalize=bogus=1"], "no such option bogus"),
        (["--migraphx-realize-fp4=x"], "takes no options"),
        (["--pass-pipeline=builtin.module(cse"], "expected a pass"),
        (["--target=gfx0"], "unknown target 'gfx0'"),
        (["missing.mlir"], "missing.mlir: cannot read"),
        (["--run-reproducer"], "<stdin> is not a reproducer"),
    ],
)
def test_bad_usage_gets_one_message(run, arguments, message):
    status, out, log = run(CARRIER, *arguments)
    assert (status, out, log.count("\n")) == (2, "", 1)
    assert message in log


def test_an_error_shows_its_line_and_leaves_no_output_file(run, tmp_path):
    status, _, log = run(BROKEN, "-o", str(tmp_path / "out"))
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert log.splitlines() == [
        "<stdin>:2:8: error: 'migraphx.unpack' op has axis 3, which does not exist in <4xf8E4M3FN, 1>",
        BROKEN.splitlines()[1],
        "       ^",
    ]


def test_the_parts_of_a_split_file_stand_alone_and_keep_their_line_numbers(run):
    status, out, log = run("// -----\n".join([CARRIER, BROKEN, CARRIER]), "-split-input-file")
    assert (status, out.count("func.func @f"), out.count("// -----")) == (2, 2, 2)
    assert log.startswith("<stdin>:8:8: error")


@pytest.mark.parametrize(
    ("comment", "complaints"),
    [
        ("expected-error @below {{has axis 3}}", []),
        (r"expected-error-re @+1 {{axis {{\d}}, which}}", []),
        ("expected-error @+1 {{has axis 4}}", ["unexpected error", 'expected error "has axis 4" was not produced']),
        ("expected-error @above {{axis}}", ["unexpected error", 'expected error "axis" was not produced']),
        ("expected-warning @+1 {{axis}}", ["unexpected error", 'expected warning "axis" was not produced']),
    ],
)
def test_diagnostics_are_checked_for_text_line_and_severity(run, comment, complaints):
    status, _, log = run(BROKEN.replace("  %0", f"  // {comment}\n  %0"), "--verify-diagnostics")
    assert re.findall(r": error: (unexpected \w+|.*)", log) == complaints
    assert status == (1 if complaints else 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_the_same(run, encoding):
    assert run(CARRIER.replace("\n", "\r\n").encode(encoding)) == run(CARRIER)


def test_a_pass_reports_bad_input_at_its_operation(run, monkeypatch):
    def refuse(module):
        raise Diagnostic(module.body.operations[0], "is refused")

    monkeypatch.setattr(opt, "_python_passes", lambda: {"refuse": refuse})
    status, _, log = run(CARRIER, "--refuse")
    assert (status, log.splitlines()[0]) == (2, "<stdin>:1:1: error: 'func.func' op is refused")


def test_a_fault_in_a_pass_leaves_a_reproducer_that_replays_it(run, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(opt, "_python_passes", lambda: {"faulty": lambda module: 1 // 0})
    status, _, log = run(CARRIER, "--cse", "--faulty")
    reproducer = log.partition("reproducer: ")[2].strip()
    assert status == 3 and CARRIER in Path(reproducer).read_text()
    status, _, log = run("", reproducer, "--run-reproducer")
    assert status == 3 and "ZeroDivisionError" in log
