"""A launch that stores several results."""

import json
from pathlib import Path
from zipfile import ZipFile

import pytest

from nibble import text
from nibble.plan.launches import launches_of
from nibble_runtime import saved
from support.command_line import refusal, succeed

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def program(*results):
    calls = [f"r{i} = kernel[result={result}](x), [k]" for i, result in enumerate(results)]
    return "\n".join(
        [
            '// nibble.stage = fused\nmodule: "main"\nx = @param:x -> float_type, {4, 8}',
            *calls,
            f"end = @return({', '.join(f'r{i}' for i in range(len(results)))})",
            'module: "k"\nx = @param:x -> float_type, {4, 8}\ne = exp(x)\nn = neg(e)\nend = @return(e, n)',
        ]
    )


@pytest.mark.parametrize(("results", "count"), [((0, 1), 1), ((1, 0), 1), ((1,), 1), ((1, 1), 2)])
def test_the_calls_of_one_module_on_the_same_inputs_are_one_launch(results, count):
    listing = text.parse(program(*results))
    assert [len(launch.results) for launch in launches_of(listing.module)] == [2] * count
    assert text.show(text.parse(text.show(listing))).count("kernel[result=1](x)") == results.count(1)


@pytest.mark.parametrize("target", ["cpu", "gfx950"])
@pytest.mark.parametrize("results", [(1, 0), (1,)])
def test_it_runs_and_its_saved_program_is_of_version_2(target, results):
    Path("p.mxt").write_text(program(*results))
    assert "1 of 1 ok" in succeed("verify", "p.mxt", "--target", target).text
    succeed("compile", "p.mxt", "--target", target, "-o", "p.nib")
    succeed("verify", "p.mxt", "--compiled-model", "p.nib")
    [launch] = saved.load(Path("p.nib")).executables[0].launches
    assert (len(launch.reads), len(launch.writes)) == (1, 2)
    assert json.loads(ZipFile("p.nib").read(saved.MANIFEST))["version"] == 2


@pytest.mark.parametrize("result", ["2", "-1", "x", "true"])
def test_a_result_that_the_kernel_lacks_is_refused(result):
    assert refusal("read", "-", stdin=program(result).encode()).startswith("error: <stdin>:4:")
