import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nibble import text
from nibble.compilation import compiler
from nibble.graph import ops
from nibble.graph.value import literal
from nibble_runtime import session
from nibble_runtime.executable import Space
from support.command_line import attempt, refusal, succeed
from support.running import module_of, tensor
from support.samples import mx_network


@pytest.fixture
def network():
    text.write_file(text.Listing(mx_network(depth=3)), path := Path("mx.mxt"))
    return path


@pytest.fixture
def plant(monkeypatch):
    """Makes the compiler spoil the constants of one node's kernel. `spoil` gets them as bytes, the largest first."""
    honest = compiler.assemble

    def planting(node, spoil):
        def assemble(*arguments):
            executable = honest(*arguments)
            constants = [constant.copy() for constant in executable.constants]
            for launch in executable.launches:
                own = [constants[buffer.place] for buffer in launch.arguments if buffer.space is Space.CONSTANT]
                if node in launch.origins and own:
                    spoil(*sorted(own, key=len, reverse=True))
            return replace(executable, constants=tuple(constants))

        monkeypatch.setattr(compiler, "assemble", assemble)

    return planting


def swap_nibbles(weights, scales):
    weights[:] = weights << 4 | weights >> 4


def swap_one_byte(weights, scales):
    place = np.flatnonzero(weights >> 4 & 7 != weights & 7)[0]
    swap_nibbles(weights[place : place + 1], scales)


def raise_scales(weights, scales):
    scales += 1


def raise_one_scale(weights, scales):
    scales[0] += 1


def clear(weights, *_):
    weights[:] = 0


def poison(weights, scales):
    scales[0] = 0xFF


@pytest.mark.parametrize("target", ["cpu", "gfx950"])
def test_a_correct_build_passes(network, target):
    report = succeed("verify", network, "--target", target).text
    assert report.startswith("tolerances: rms_tol 0.8, atol 0.4, rtol 0.4 (the program holds fp4x2")
    assert re.search(r"\n  (\d+) of \1 ok; largest rms error", report)
    assert report.endswith(f"PASSED on {target}\n")


@pytest.mark.parametrize("target", ["cpu", "gfx950"])
@pytest.mark.parametrize("fault", [swap_nibbles, swap_one_byte, raise_scales, raise_one_scale, clear, poison])
def test_a_planted_fault_fails_and_its_kernel_is_named(network, plant, target, fault):
    plant("layer1", fault)
    outcome = attempt("verify", network, "--target", target)
    assert outcome.status == 1
    assert len(re.findall("FAILED kernel", outcome.text)) == 1
    verdict = outcome.text.splitlines()[-1]
    found = re.fullmatch(rf"FAILED on {target}: first at kernel (\w*dot\w*) \((@\d+)\), from nodes .*layer1", verdict)
    fused = succeed("compile", network, "--target", target, "--emit", "fused").text
    assert re.search(rf"^{found[2]} = kernel\(.*\[{found[1]}\].* # layer1$", fused, re.MULTILINE)
    assert ("NaN or infinite on one side" in outcome.text) == (fault is poison)


@pytest.mark.parametrize("target", ["cpu", "gfx950"])
@pytest.mark.parametrize("depthwise", [False, True])
def test_the_kernels_checked_are_the_program_s_own(network, monkeypatch, target, depthwise):
    if depthwise:  # Compiled again by itself, its kernel would be given another layout.
        filters = literal(np.arange(-36, 36, dtype=np.int8).reshape(8, 1, 3, 3))
        module = module_of(ops.QuantConvolution(group=8)(tensor("x", "int8", 1, 8, 6, 6), filters))
        text.write_file(text.Listing(module), network)
    loaded, honest = [], session.load
    monkeypatch.setattr(session, "load", lambda *given: loaded.append(given[0]) or honest(*given))
    succeed("verify", network, "--target", target)
    whole, *alone = loaded
    assert [[x.kernel for x in executable.launches] for executable in alone] == [[x.kernel] for x in whole.launches]
    assert {id(data) for executable in alone for data in executable.constants} == set(map(id, whole.constants))


def test_a_fault_that_the_outputs_hide_is_still_found(network, plant):
    plant("layer2", swap_one_byte)
    outcome = attempt("verify", network, "--cpu")
    assert (outcome.status, "ok output y" in outcome.text) == (1, True)


@pytest.mark.parametrize("search", ["--per-instruction", "--reduce", "--bisect"])
def test_searches_name_the_first_instruction_that_is_off(plant, search):
    Path("p.mxt").write_text("""
        x = @param:x -> float, {4}
        c = @literal{1, 2, 3, 4} -> float, {4}
        a = neg(x) # before
        b = add(a, c) # guilty
        d = abs(b) # after
    """)
    assert attempt("verify", "p.mxt", "--cpu", search).status == 0
    plant("guilty", clear)
    outcome = attempt("verify", "p.mxt", "--cpu", search)
    last_failure = re.findall(r"  FAILED (.*?):", outcome.text)[-1]
    assert (outcome.status, last_failure.removeprefix("up to ")) == (1, "add (@3), from node guilty")


def test_tolerances_can_be_given(model, plant):
    def status(*options):
        return attempt("verify", model, "--cpu", "--compiled-model", "m.nib", *options).status

    succeed("compile", model, "--cpu", "-o", "m.nib")
    assert status() == 0
    plant("/MatMul", lambda weights: np.multiply(floats := weights.view(np.float32), 1.1, out=floats))
    succeed("compile", model, "--cpu", "-o", "m.nib")
    plant(None, clear)  # Only the saved program stays spoilt.
    assert (status(), status("--rms-tol", 0.2)) == (1, 0)
    assert (status("--rms-tol", 0.2, "--rtol", 0.09), status("--rms-tol", 0.2, "--rtol", 0.11)) == (1, 0)


def test_other_oracles(model, network):
    assert "outputs, against onnxruntime:\n  ok" in succeed("verify", model, "--cpu", "--against", "onnxruntime").text
    assert "needs an ONNX model" in refusal("verify", network, "--cpu", "--against", "onnxruntime")
    error = re.search(r"ok output y: rms error (.*)", succeed("verify", network, "--cpu", "--ref-use-double").text)[1]
    assert 0.02 < float(error) < 0.2  # What quantising costs.


def test_the_first_nan_is_named():
    Path("p.mxt").write_text("x = @param:x -> float, {4}\nn = neg(x)\nr = sqrt(n) # /root\ny = abs(r)")
    report = succeed("verify", "p.mxt", "--cpu", "--fill1", "x").text
    assert "the reference's first NaN appears at sqrt (@2), from node /root\n" in report
    assert "NaN" not in succeed("verify", "p.mxt", "--cpu", "--fill0", "x").text
