"""Loops and branches as steps of the plan, on every target."""

from pathlib import Path

import numpy as np
import pytest

from nibble.compilation.compiler import compile_module
from nibble.targets import get_target
from nibble.text import parse
from nibble_runtime import Error, tracer
from support.command_line import succeed
from support.regions import COUNTED, DECIDED
from support.running import assert_matches_reference, module_of, on_every_target, tensor
from support.symbolic import assert_runs_as_reference, inputs_at, session_of


@on_every_target
def test_a_counted_loop_carries_and_stacks(target):
    session = session_of(module := parse(COUNTED).module, target)
    for n in (9, 1, 0, 2, 9, 9):
        assert_runs_as_reference(session, module, inputs_at(module, {"n": n}))


def test_a_counted_loop_is_one_native_call_unless_it_is_very_long(monkeypatch):
    session, segments = session_of(module := parse(COUNTED).module, "cpu"), []
    prepare = session.device.tracer.prepare
    monkeypatch.setattr(session.device.tracer, "prepare", lambda segment: segments.append(segment) or prepare(segment))
    for _ in range(2):
        session.run(inputs_at(module, {"n": 60}))
    assert len(segments) == 1
    monkeypatch.setattr(tracer, "MOST_QUEUED", 8)
    for _ in range(2):
        assert_runs_as_reference(session, module, inputs_at(module, {"n": 100}))
    assert max(len(segment.launches) for segment in segments[1:]) < 16


@on_every_target
def test_data_decides_the_trips_the_branch_and_the_lengths(target):
    session = session_of(module := parse(DECIDED).module, target)
    lengths = set()
    for start in (0.3, 7, 200, 0.3, 0.3, 20):
        inputs = {"x": np.full(4, start, np.float32)}
        assert_runs_as_reference(session, module, inputs)
        lengths.add(tuple(len(y) for y in session.run(inputs)))
    assert len(lengths) == 4


@on_every_target
def test_the_parts_of_a_wide_split_share_a_kernel(target):
    x = tensor("x", "half", 3, 8 * 17 + 4)
    parts = [-x.slice(1, start, start + 8) for start in range(4, 8 * 17, 8)]
    assert len(compile_module(module_of(*parts), get_target(target)).kernels) == 1
    assert_matches_reference(target, *parts)


def test_a_few_parts_keep_their_offsets_as_constants():
    x = tensor("x", "float", 24)
    assert not compile_module(module_of(*(x.slice(0, n, n + 8) for n in (0, 8, 16))), get_target("cpu")).is_traced


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("carried=1", "carried=4", "cannot carry 4 values"),
        ("counter=i", "counter=3", "the counter must be a symbol, not 3"),
        ("count=n", "count=i", "no input, count or stacked output may depend on i"),
        ("result=1", "result=7", "has no result 7"),
        ("(start, x), [step]", "(start, x), [step, step]", "takes 1 module, not 2"),
        ("(start, x), [step]", "(x, x), [step]", "its inputs must be"),
        ("[step]", "[main]", "no module main follows this one"),
        ("max=100", "most=100", "may state its min, max and optimals once each"),
        ("{n, 3}", "{m, 3}", "there is no symbol 'm'"),
    ],
)
def test_a_wrong_loop_is_refused_at_its_line(old, new, message):
    with pytest.raises(Error, match=rf"<text>:\d+:\d+: .*{message}"):
        parse(COUNTED.replace(old, new))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_a_profile_has_a_time_for_each_launch_that_ran(target):
    session = session_of(parse(DECIDED).module, target)
    profile = session.profile({"x": np.full(4, 7, np.float32)}, 2)
    skipped = [x for x, seconds in zip(session.executable.launches, profile.launches, strict=True) if not seconds]
    assert profile.total > 0 and 0 < len(skipped) <= 3


@pytest.mark.usefixtures("in_empty_folder")
def test_the_tools_take_a_program_whose_data_decides_its_loop():
    Path("d.mxt").write_text(DECIDED)
    assert "PASSED" in succeed("verify", "d.mxt", "--target", "cpu").text
    assert "Estimate: at least" in succeed("perf", "d.mxt", "--target", "gfx950").text
    assert "grown" in succeed("explain", "d.mxt", "--target", "cpu", "-o", "-").text
