import re
from pathlib import Path

import pytest

from nibble.compilation import stages
from support.command_line import refusal, succeed

GFX950 = "--target=gfx950"


def dumps(outcome):
    """Each heading with its text."""
    _, *parts = re.split(r"// -----// IR Dump (.*) //----- //\n", outcome.errors)
    return list(zip(parts[::2], parts[1::2], strict=True))


def test_every_kind_of_pass_is_printed_even_with_a_warm_cache_and_the_result_is_the_same(model):
    plain = succeed("compile", model, GFX950, "-o", "-")
    watched = succeed("compile", model, GFX950, "-o", "-", "--mlir-print-ir-after-all")
    assert watched.data == plain.data
    wanted = ["simplify_qdq", "fuse", "migraphx-to-kernel", "canonicalize", "kernel-to-tiled", "convert-gpu-to-rocdl"]
    shown = {heading.removeprefix("After "): text for heading, text in dumps(watched)}
    assert [name for name in shown if name in wanted] == wanted
    assert "= kernel(" in shown["fuse"] and "= kernel(" not in shown["simplify_qdq"]
    assert "amdgpu.mfma" in shown["canonicalize"] and "rocdl.mfma" in shown["convert-gpu-to-rocdl"]


def test_only_the_named_passes_are_printed(model):
    flags = "--mlir-print-ir-after=simplify-qdq,convert-scf-to-cf", "-mlir-print-ir-before", "migraphx-to-kernel"
    shown = dict(dumps(succeed("compile", model, GFX950, "--emit=llvm", "--mlir-print-op-generic", "-g", *flags)))
    assert list(shown) == ["After simplify_qdq", "Before migraphx-to-kernel", "After convert-scf-to-cf"]
    assert '"migraphx.dot"(' in shown["Before migraphx-to-kernel"] and "/MatMul" in shown["After convert-scf-to-cf"]


def test_a_pass_that_does_not_exist_is_refused_and_one_that_does_not_run_is_noted(model):
    assert "there is no pass 'cze'" in refusal("compile", model, "--mlir-print-ir-after=cze")
    assert "the pass inline did not run" in succeed("compile", model, GFX950, "--mlir-print-ir-after=inline").errors


def test_timing_lists_passes_inside_those_that_run_them(model):
    report = succeed("compile", model, GFX950, "--mlir-timing").errors
    rows = {name: float(seconds) for seconds, name in re.findall(r"([\d.]+) \(.*%\)  (.*)", report)}
    names = list(rows)
    assert names.index("fuse") < names.index("kernel-to-tiled") == names.index("  cse") - 1 < names.index("  link")
    outermost = [seconds for name, seconds in rows.items() if not name.startswith(("  ", "Total"))]
    assert rows["Total"] == pytest.approx(sum(outermost), abs=1e-4 * len(rows))


def test_each_dumped_stage_is_what_emit_prints(model):
    succeed("compile", model, GFX950, "--dump-stages=new/stages")
    sides = sorted(Path("new/stages").glob("*.data"))
    files = sorted({*Path("new/stages").iterdir()} - {*sides})
    assert [side.stem for side in sides] == [file.name for file in files[:6]]
    for file, stage in zip(files, stages.between("program", "binary"), strict=True):
        succeed("compile", model, GFX950, "--emit", stage, "-o", file.name)
        assert file.read_bytes() == Path(file.name).read_bytes()
    assert Path("m.nib").exists()


def test_a_dump_replaces_an_earlier_one_but_not_its_own_input_or_other_files(model):
    succeed("compile", model, GFX950, "--emit=tiled", "--dump-stages=.")
    assert "would overwrite" in refusal("compile", "3-kernel.mlir", "--emit=asm", "--dump-stages=.")
    Path("3-kernel.mlir").rename("edited.mlir")
    succeed("compile", "edited.mlir", "--emit=kernel", "--dump-stages=.")
    assert sorted(map(str, Path().iterdir())) == ["3-kernel.mlir", "3-kernel.mlir.data", "edited.mlir", "m.onnx"]
    succeed("verify", "edited.mlir")
    assert "cannot write the stages" in refusal("compile", model, "--dump-stages", model)


def test_several_targets_get_a_folder_each(model):
    succeed("compile", model, "--target=gfx950,sm_90", "--dump-stages=stages")
    assert Path("stages/gfx950/8-binary.hsaco").exists() and Path("stages/sm_90/8-binary.ptx").exists()
