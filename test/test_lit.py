"""Runs each lit test as a case of its own, and sees that every pass has one."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from nibble.compilation.jobs import NAMED_PASSES
from nibble.passes.migraphx_names import MIGRAPHX_PASSES, already_done
from nibble.passes.pipeline import PASSES, graph_passes
from nibble.targets.chips import CPUS, GPUS

TESTS = Path(__file__).parent
LIT = Path(sysconfig.get_path("scripts")) / "lit"
FILES = sorted(
    path.relative_to(TESTS)
    for path in TESTS.rglob("*")
    if path.suffix in (".mlir", ".mxt", ".test") and "Inputs" not in path.relative_to(TESTS).parts
)


@pytest.mark.parametrize("file", FILES, ids=str)
def test_lit(file, tmp_path):
    environment = os.environ | {"NIBBLE_LIT_OUTPUT": str(tmp_path)}
    run = subprocess.run([LIT, "-v", "-j1", TESTS / file], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def passes_named_in(test):
    """By a RUN line, as `-p NAME` or `--NAME`, in a test that checks what is printed."""
    commands = " ".join(re.findall(r"RUN:(.*)", test))
    return set(re.findall(r" (?:-p '?|--)([\w-]+)", commands)) if "FileCheck" in commands else set()


def test_every_pass_has_a_lit_test():
    tested = set().union(*(passes_named_in((TESTS / file).read_text()) for file in FILES))
    passes = PASSES | MIGRAPHX_PASSES | NAMED_PASSES
    assert [name for name, run in passes.items() if name not in tested and run is not already_done] == []


def test_a_mention_in_prose_or_a_run_without_checks_does_not_count():
    assert passes_named_in("// RUN: nibble read %s -p a | FileCheck %s\n// Unlike -p b") == {"a"}
    assert passes_named_in("// RUN: nibble-opt %s --a") == set()


def test_every_graph_pass_that_runs_can_be_named():
    running = {getattr(run, "func", run) for target in (*CPUS, *GPUS) for run in graph_passes(target, fast_math=True)}
    assert running <= set(PASSES.values())
