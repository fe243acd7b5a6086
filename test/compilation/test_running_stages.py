"""The text of every stage runs as it stands, edits included."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from nibble.compilation import compiler
from support.command_line import attempt, refusal, succeed
from support.running import require_device

pytestmark = pytest.mark.usefixtures("in_empty_folder")

QUARK = Path(__file__).parents[1] / "Inputs" / "quark" / "mlp"
MLIR_STAGES = ["migraphx", "kernel", "tiled", "llvm"]

LAYER = f"""
x = @param:x -> float_type, {{4, 8}}
w = @literal{{{", ".join(map(str, range(-64, 64)))}}} -> float_type, {{8, 16}}
p = dot(x, w) # product
s = reduce_sum[axes={{1}}](p) # total
y = mul(s, s)
"""

PLAN = """nibble.plan = {
  inputs = [{name = "x", type = "f32", lens = [4]}],
  outputs = [{name = "y", type = "f32", lens = [4]}],
  constants = [{name = "c", type = "f32", lens = [4], values = "1, 2, 3, 4"}],
  arena = 512,
  temporaries = [
    {name = "a", type = "f32", lens = [4], offset = 0},
    {name = "b", type = "f32", lens = [4], offset = 256}
  ],
  steps = [
    {kernel = "sub", reads = ["x", "c"], writes = ["a"]},
    {kernel = "sub", reads = ["c", "x"], writes = ["b"]},
    {kernel = "sub", reads = ["a", "b"], writes = ["y"]}
  ]
}"""
BUFFERS = "%a: memref<4xf32>, %b: memref<4xf32>, %y: memref<4xf32>"
LAUNCH = "attributes {nibble.launch = {grid = 4, block = 1, shared = 0, maps = []}}"
BODY = """
    %0 = memref.load %a[%i] : memref<4xf32>
    %1 = memref.load %b[%i] : memref<4xf32>
    %2 = arith.subf %0, %1 : f32
    memref.store %2, %y[%i] : memref<4xf32>
"""


def hand_written(target="cpu", *edits):
    """It computes 2 * (x - c). `edits` are pairs of old and new text."""
    kernel = f"func.func @sub({BUFFERS}, %i: index) {LAUNCH} {{{BODY} return }}"
    if target != "cpu":
        function = f"gpu.func @sub({BUFFERS}) kernel {LAUNCH} {{ %i = gpu.block_id x {BODY} gpu.return }}"
        kernel = f"gpu.module @kernels {{ {function} }}"
    attributes = f'gpu.container_module, nibble.stage = "tiled", nibble.target = "{target}", {PLAN}'
    Path("s.mlir").write_text(f"module attributes {{{attributes}}} {{\n{kernel}\n}}")
    return edited("s.mlir", *edits)


def edited(file, *edits):
    content = Path(file).read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in content
        content = content.replace(old, new)
    Path(file).write_text(content)
    return file


def layer(stage, target="cpu", file="s.mlir"):
    Path("layer.mxt").write_text(LAYER)
    succeed("compile", "layer.mxt", "--target", target, "--emit", stage, "-o", file)
    return file


def output(file, *options):
    succeed("run", file, *options, "--dump-all", "out")
    [found] = Path("out").iterdir()
    array = np.load(found)
    found.unlink()
    return array


@pytest.mark.parametrize("target", ["cpu", "gfx950", "sm_90"])
def test_every_stage_of_a_whole_model_gives_the_model_s_bits(target):
    succeed("compile", QUARK / "model.onnx", "--target", target, "--dump-stages", "stages", "-o", "model.nib")
    files = ["stages/1-fused.mxt", *map(str, sorted(Path("stages").glob("*.mlir")))]
    assert len(files) == 1 + len(MLIR_STAGES)
    for number, file in enumerate(files):
        succeed("compile", file, "-o", f"{number}.nib")
    require_device(target)
    given = "--input", f"x={QUARK / 'input_0.npy'}"
    wanted = output("model.nib", *given).tobytes()
    for number, file in enumerate(files):
        assert output(f"{number}.nib", *given).tobytes() == wanted, file
    assert "not checked" not in succeed("verify", files[-1]).text


def test_the_weights_follow_from_stage_to_stage():
    wanted, file = output(layer("fused", file="s.mxt")), "s.mxt"
    for stage in MLIR_STAGES:
        Path(stage).mkdir()
        succeed("compile", file, "--emit", stage, "-o", later := f"{stage}/s.mlir")
        Path(f"{file}.data").unlink()
        np.testing.assert_array_equal(output(file := later), wanted)
        succeed("verify", file)
        succeed("perf", file, "-n", 1)


def test_nibble_opt_keeps_the_plan_and_the_side_file():
    done = attempt(layer("kernel"), "--kernel-to-tiled", "--mlir-print-op-generic", "-o", "t.mlir", tool="nibble-opt")
    assert done.status == 0
    succeed("verify", "t.mlir")


def test_migraphx_text_still_has_a_graph_for_any_target():
    file = edited(layer("migraphx"), "migraphx.mul", "migraphx.add")
    for target in ("ref", "gfx950"):
        np.testing.assert_allclose(output(file, "--target", target), output(file), rtol=1e-4)
    assert "made for cpu" in refusal("run", layer("tiled"), "--target", "gfx950")
    assert "holds code and no graph" in refusal("run", "s.mlir", "--fp16")


@pytest.mark.parametrize("target", ["cpu", "gfx950"])
@pytest.mark.parametrize(
    ("stage", "old", "new"),
    [
        ("migraphx", "migraphx.mul", "migraphx.add"),
        ("kernel", "arith.mulf", "arith.addf"),
        ("tiled", "arith.mulf", "arith.addf"),
        ("llvm", "llvm.fmul ", "llvm.fadd "),
    ],
)
def test_an_edit_that_changes_a_value_fails_to_verify(target, stage, old, new):
    outcome = attempt("verify", edited(layer(stage, target), old, new))
    assert outcome.status == 1
    assert re.search(r"FAILED kernel .*total.*\(launch 2, kernel 2\)", outcome.text)


def test_only_the_kernel_that_was_edited_is_compiled_again(monkeypatch):
    succeed("run", layer("tiled"))
    compiled, honest = [], compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", lambda *job: compiled.append(job[0].name) or honest(*job))
    succeed("run", edited("s.mlir", "module attributes", "// Every line moves.\nmodule attributes"))
    assert not compiled
    succeed(
        "run",
        edited("s.mlir", "@mlir_reduce_sum_mul(", "@renamed_by_hand(", '"mlir_reduce_sum_mul"', '"renamed_by_hand"'),
    )
    assert "mlir_dot" not in compiled


def test_a_function_from_outside_is_its_own_reference():
    Path("f.mlir").write_text("""
        func.func @f(%x: !migraphx.shaped<4x3xf32, 1x4>) -> !migraphx.shaped<4x3xf32, 4x1> {
          %y = migraphx.mul %x, %x : <4x3xf32, 1x4>, <4x3xf32, 1x4> -> <4x3xf32, 4x1>
          return %y : !migraphx.shaped<4x3xf32, 4x1>
        }""")
    succeed("compile", "f.mlir", "--cpu", "--emit", "tiled", "-o", "s.mlir")
    assert "1 of 1 ok" in succeed("verify", "s.mlir").text
    assert attempt("verify", edited("s.mlir", "arith.mulf", "arith.addf")).status == 1


@pytest.mark.parametrize("target", ["cpu", "gfx950", "sm_90"])
def test_a_hand_written_kernel_runs_with_a_hand_written_plan(target):
    succeed("compile", hand_written(target), "-o", "s.nib")
    require_device(target)
    assert output("s.nib", "--fill1", "x").tolist() == [0, -2, -4, -6]
    assert "has no reference" in refusal("verify", "s.mlir")


@pytest.mark.parametrize(
    ("edits", "wanted"),
    [
        (('reads = ["a", "b"]', 'reads = ["b", "a"]'), [0, 2, 4, 6]),
        (("1, 2, 3, 4", "0, 0, 0, -1"), [2, 2, 2, 4]),
        (("arena = 512,", "", ", offset = 0", "", ", offset = 256", ""), [0, -2, -4, -6]),
        (("arena = 512", "arena = 16", ", offset = 256", ""), [0, -2, -4, -6]),
    ],
)
def test_edits_to_the_plan_take_effect(edits, wanted):
    assert output(hand_written("cpu", *edits), "--fill1", "x").tolist() == wanted


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"sub", reads = ["c"', '"add", reads = ["c"', "12:5: launch 2 calls the kernel 'add', which the module does"),
        ('["c", "x"]', '["c"]', "12:5: launch 2 has 2 arguments, but 'sub' takes 3"),
        ('["c", "x"]', '["c", "z"]', "12:5: launch 2 names the buffer 'z'"),
        ('["c", "x"]', '["c", "y"]', "12:5: launch 2 reads 'y' before any step has written it"),
        ('["c", "x"]', '"c"', "12:5: nibble.plan.steps[1].reads must be a list"),
        ('writes = ["b"]', 'writes = ["c"]', "12:5: launch 2 writes 'c', but inputs and constants are only read"),
        ('writes = ["y"]', 'writes = ["a"]', "13:5: launch 3 writes 'a', which overlaps its argument 'a'"),
        (', writes = ["y"]', "", "13:5: launch 3 writes nothing"),
        ('"b", type = "f32", lens = [4]', '"b", type = "f32", lens = [2]', "12:5: launch 2 gives 'b', which holds 2 "),
        ('"b", type = "f32"', '"b", type = "i32"', "12:5: launch 2 gives 'b', which holds 4 elements of i32"),
        ('"b", type = "f32"', '"b", type = "real"', "8:5: unknown element type 'real'"),
        ('name = "b"', 'name = "a"', "8:5: buffer 'a' is declared twice"),
        ("offset = 256", "offset = 0", "13:5: launch 3 reads 'a' after launch 2 has written 'b', which overlaps it"),
        ("offset = 256", "offset = 512", "8:5: buffer 'b' takes bytes 512 to 528, but the arena has 512"),
        ("offset = 256", "offset = 20", "8:5: buffer 'b' has the offset 20, which is not a multiple of 256"),
        ("offset = 256", "offset = -256", "8:5: nibble.plan.temporaries[1].offset must be a whole number"),
        ("offset = 256", "ofset = 256", "8:5: nibble.plan.temporaries[1] has the unknown key 'ofset'"),
        ("1, 2, 3, 4", "1, 2", "4:16: float_type, {4}, {1} has 4 elements, but the literal lists 2"),
        ('values = "1, 2, 3, 4"', "offset = 0", "4:16: constant 'c': its values are in a side file"),
        ("values =", "packing = {tiles = [0], order = [0, 1]}, values =", "4:16: buffer 'c' needs a packing of 1"),
        ("outputs = [", 'outputs = [{name = "z", type = "f32", lens = []}, ', "3:14: no step writes the output 'z'"),
        ('name = "x",', 'name = "x", index_limit = 2,', "2:13: buffer 'x' has an index_limit, but float_type is no"),
        ('name = "x",', 'name = "x", strides = [4611686018427387904],', "11:5: launch 1 gives 'x', which holds"),
        ("grid = 4", "grid = 0", "16:1: 'func.func' op is called by the plan, but needs a grid"),
        (LAUNCH, "", "16:1: 'func.func' op is called by the plan, but lacks the attribute nibble.launch"),
    ],
)
def test_a_wrong_plan_is_an_error_at_its_line(old, new, message):
    assert refusal("run", hand_written("cpu", old, new)).startswith(f"error: s.mlir:{message}")


@pytest.mark.parametrize("stage", MLIR_STAGES)
def test_a_buffer_that_is_too_small_is_refused_at_every_stage(stage):
    assert "gives 't0', which holds 32 elements" in refusal(
        "run", edited(layer(stage), "[4, 16], offset", "[4, 8], offset")
    )


def test_a_packing_that_is_not_the_kernel_s_is_refused():
    file = Path(layer("kernel"))
    file.write_text(re.sub(r", packing = \{.*?\}", "", file.read_text()))
    assert "gives 'c0' with no packing" in refusal("run", file)


def test_a_fault_of_a_hand_written_kernel_is_the_file_s():
    assert "out of bounds" in refusal("run", hand_written("gfx950", "grid = 4", "grid = 400"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "is not beside the text"),
        (lambda side: side.write_bytes(side.read_bytes()[:100]), "damaged or belongs to another text"),
        (lambda side: side.write_bytes(b""), "cannot read the data file"),
        (lambda side: shutil.copy(layer("tiled", "gfx950", "other") + ".data", side), "belongs to another text"),
        (lambda _: edited("s.mlir", '"s.mlir.data"', '"../s.mlir.data"'), "must lie in the text's own folder"),
        (lambda _: edited("s.mlir", "[8, 16], offset = 0", "[8, 16], offset = 64"), "takes bytes 64 to 576"),
    ],
)
def test_a_side_file_that_does_not_fit_is_an_error_at_its_line(spoil, message):
    spoil(Path(f"{layer('tiled')}.data"))
    assert re.match(rf"error: s\.mlir:\d+:\d+: .*{message}", refusal("run", "s.mlir"))


def test_text_without_its_weights_compiles_further_but_does_not_run():
    printed = succeed("compile", layer("fused", file="s.mxt"), "--emit", "kernel").data
    succeed("compile", "-", "--emit", "llvm", "-o", "s.mlir", stdin=printed)
    assert "write the text with -o" in refusal("run", "s.mlir")


def test_every_tool_numbers_kernels_and_launches_alike():
    """The first and the third launch share a kernel."""
    Path("p.mxt").write_text("x = @param:x -> float, {8, 8}\na = dot(x, x)\nb = logsoftmax[axis=1](a)\nc = dot(b, b)")
    succeed("compile", "p.mxt", "--cpu", "-o", "p.nib")
    succeed("explain", "p.mxt", "--cpu", "-o", "p.html")
    wanted = [("1", "1"), ("2", "2"), ("3", "1")]
    assert re.findall(r"# (\d+), of kernel (\d+)", succeed("read", "p.nib").text) == wanted
    assert re.findall(r"Launch (\d+), kernel (\d+)", Path("p.html").read_text()) == wanted
    assert re.findall(r"% +(\d+) +\w+ +(\d+)", succeed("perf", "p.nib", "-d", "-n", 1).text) == wanted


@pytest.mark.parametrize("command", [["run"], ["compile", "--emit", "binary", "-o", "b"]])
@pytest.mark.parametrize(
    ("intrinsic", "message"),
    [
        ("llvm.amdgcn.s.barier", r":\d+:\d+: .*could not find LLVM intrinsic"),
        ("llvm.nvvm.membar.gl", ": .*Cannot select"),
    ],
)
def test_code_that_llvm_refuses_is_an_error_in_the_text(command, intrinsic, message):
    call = f'llvm.call_intrinsic "{intrinsic}"() : () -> ()\nllvm.return\n'
    file = edited(layer("llvm", "gfx950"), "llvm.return\n", call)
    assert re.match(rf"error: s\.mlir{message}", refusal(*command, file))


def test_check_finds_what_stops_a_stage_from_running():
    succeed("check", hand_written())
    assert "launch 2 has 2 arguments" in refusal("check", hand_written("cpu", '["c", "x"]', '["c"]'))
    Path(f"{layer('kernel')}.data").unlink()
    assert "is not beside the text" in refusal("check", "s.mlir")


def test_a_mistake_in_a_list_of_one_plan_is_found_at_its_line():
    file = hand_written("cpu", "nibble.plan = {", "nibble.plan = [{", "  ]\n}", "  ]\n}]", '["c", "x"]', '["c"]')
    assert refusal("run", file).startswith("error: s.mlir:12:5: launch 2")


def test_strides_that_no_memory_could_hold_are_refused():
    program = b"x = @param:x -> float, {4, 4}, {4611686018427387904, 1}"
    assert "reach past the limit" in refusal("run", "-", "--ref", stdin=program)


@pytest.mark.parametrize("edit", ["index_limit = 2", 'index_limit = 4, label = "renamed"'])
def test_made_up_indices_keep_to_the_limit_in_an_edited_plan(edit):
    program = b"t = @param:t -> float, {4}\ni = @param:i -> int64, {64}\ny = gather[axis=0](t, i)"
    succeed("compile", "-", "--cpu", "--emit", "kernel", "-o", "s.mlir", stdin=program)
    succeed("run", edited("s.mlir", "index_limit = 4", edit))
