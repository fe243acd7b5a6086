from pathlib import Path

import pytest

import nibble
from nibble import text
from nibble.compilation import stages, workers
from nibble.compilation.stage_text import StageText
from nibble.targets import get_target
from support.running import on_every_target

MODULE = text.parse((Path(__file__).parent / "Inputs" / "mxfp4.mxt").read_text()).module


@on_every_target
def test_the_text_of_every_stage_gives_the_same_binary(target):
    straight = stages.emit(MODULE, get_target(target), "binary")
    for stage, generic in [
        ("migraphx", False),
        ("migraphx", True),
        ("kernel", False),
        ("tiled", False),
        ("llvm", True),
    ]:
        printed = stages.emit(MODULE, get_target(target), stage, generic=generic)
        assert stages.resume(StageText(printed, "stage.mlir"), None, "binary") == straight, stage


def test_a_stage_cannot_go_back_or_change_its_target():
    printed = stages.emit(MODULE, get_target("gfx950"), "kernel")
    with pytest.raises(nibble.Error, match="cannot go back to migraphx"):
        stages.resume(StageText(printed, "stage.mlir"), None, "migraphx")
    with pytest.raises(nibble.Error, match="made for gfx950, not sm_90"):
        stages.resume(StageText(printed, "stage.mlir"), get_target("sm_90"), "asm")


def test_an_op_that_was_never_lowered_is_named():
    unlowered = 'module attributes {nibble.stage = "llvm", nibble.target = "cpu"} {\n  func.func private @f()\n}'
    with pytest.raises(nibble.Error, match=r"stage\.mlir:2:3: 'func\.func' op does not belong in the llvm stage"):
        stages.resume(StageText(unlowered, "stage.mlir"), None, "asm")


def test_a_worker_that_dies_leaves_a_reproducer(monkeypatch):
    dying = workers.Worker()
    dying.process.kill()
    monkeypatch.setattr(workers, "_idle", type(workers._idle)(list))
    monkeypatch.setattr(workers, "Worker", lambda: dying)
    with pytest.raises(nibble.InternalError, match="ended with status -9") as caught:
        stages.resume(StageText("// the input", "stage.mlir"), None, "asm")
    assert caught.value.reproducer.read_text().endswith("// pipeline: compile\n// the input")
    caught.value.reproducer.unlink()
