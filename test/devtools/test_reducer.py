import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nibble import text
from nibble.compilation import compiler
from nibble.devtools.reducer.case import Case
from nibble.devtools.reducer.search import Reducer
from nibble.graph import Value, ops, reference
from nibble.graph.value import literal
from nibble.passes import pipeline
from nibble.passes.decompose import inline_kernel
from nibble.passes.rewriting import rewrite
from nibble.targets import get_target
from nibble_runtime.executable import Space
from support.command_line import attempt, refusal, succeed
from support.running import module_of, random_inputs, tensor
from support.samples import mx_network

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def network():
    x = y = tensor("x", "float", 6, 16)
    for activation in (ops.Relu(), ops.Tanh(), ops.Sigmoid()):
        weights = literal(np.random.default_rng(0).standard_normal((16, 16), np.float32))
        y = activation(ops.Dot()(y, weights) + literal(np.ones(16, np.float32)))
    return module_of(ops.Softmax(1)(y), ops.Neg()(x))


def written(module):
    text.write_file(text.Listing(module), path := Path("big.mxt"))
    return path


def result():
    return text.parse(Path("reduced.mxt").read_text()).module


def operators(module):
    return [value.op.name for value in module.values if value.inputs]


def follow_advice(outcome):
    return attempt(*shlex.split(outcome.text.rpartition("to see it fail: nibble ")[2]))


@pytest.fixture
def plant(monkeypatch):
    """Adds a rewrite rule to a graph pass."""
    return lambda rule: monkeypatch.setattr(pipeline, "fuse_horizontal", lambda module: rewrite(module, rule))


def test_a_wrong_rewrite_is_left_with_one_operator_at_the_length_that_it_takes(plant):
    plant(lambda x: ops.Neg()(*x.inputs) if isinstance(x.op, ops.Tanh) and x.lens[1] >= 5 else None)
    outcome = succeed("reduce", written(network()), "--cpu")
    assert operators(result()) == ["tanh"] and result().outputs[0].lens == (1, 5)
    assert sorted(path.name for path in Path().glob("reduced*")) == ["reduced.mxt"]
    assert follow_advice(outcome).status == 1


def test_an_input_that_matters_is_kept_and_cut_down_to_the_guilty_element(plant):
    plant(lambda x: ops.Min()(ops.Max()(y := x.inputs[0], -y), y.filled(100)) if isinstance(x.op, ops.Abs) else None)
    name = "odd name=/.."
    x = np.ones(16, np.float32)
    x[11] = 500
    np.save("x.npy", x)
    program = written(module_of(ops.Abs()(tensor(name, "float", 16) * 2) + tensor("b", "float", 16)))
    outcome = succeed("reduce", program, "--cpu", "--input", f"{name}=x.npy")
    assert operators(result()) == ["abs"]
    assert [array.tolist() for array in np.load("reduced.mxt.npz").values()] == [[1000]]
    assert follow_advice(outcome).status == 1


def test_a_kernel_that_reads_out_of_bounds_stays_that_fault(monkeypatch):
    def assemble(*arguments, honest=compiler.assemble):
        """The constants of a kernel that takes a root are cut short."""
        executable = honest(*arguments)
        launches = [x for x in executable.launches if "sqrt" in x.kernel.symbol]
        short = {b.place for launch in launches for b in launch.arguments if b.space is Space.CONSTANT}
        return replace(
            executable, constants=tuple(c[:4] if i in short else c for i, c in enumerate(executable.constants))
        )

    monkeypatch.setattr(compiler, "assemble", assemble)
    root = ops.Sqrt()(ops.Abs()(tensor("x", "float", 256)) + literal(np.arange(256, dtype=np.float32)))
    outcome = succeed("reduce", written(module_of(ops.Neg()(root))), "--target=gfx950")
    assert operators(result()) == ["add", "sqrt"] and result().outputs[0].lens < (256,)
    assert "out of bounds" in follow_advice(outcome).errors


def test_a_crash_is_not_traded_for_another_and_needs_no_device(plant, monkeypatch, tmp_path):
    def crashing(value):
        match value:
            case Value(ops.Tanh(), [Value(ops.Add())]):
                raise KeyError("the fault")
            case Value(ops.Tanh() | ops.Softmax()):
                raise KeyError("another")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    plant(crashing)
    monkeypatch.setattr(compiler, "compile_kernels", lambda *_: 1 // 0)
    outcome = succeed("reduce", written(network()), "--target=sm_90")
    assert operators(result()) == ["add", "tanh"] and not list(tmp_path.glob("nibble-reproducer*"))
    assert "KeyError: 'the fault'" in follow_advice(outcome).errors


def test_a_command_decides_as_for_llvm_reduce():
    script = Path("has a word.sh")
    script.write_text('#!/bin/sh\ngrep -q "$1" "$2"\n')
    script.chmod(0o755)
    succeed("reduce", written(network()), "--test", script, "--test-arg=sigmoid", "-o", "reduced.mxt")
    assert operators(result()) == ["sigmoid"] and result().outputs[0].lens == (1, 1)
    succeed("reduce", "big.mxt", "--test", "grep -q 'dot('")
    assert operators(result()) == ["dot"] and succeed("run", "reduced.mxt", "--ref")


def test_a_program_that_does_not_fail_and_bad_usage_write_nothing():
    program = written(module_of(ops.Neg()(tensor("x", "float", 4))))
    assert attempt("reduce", program, "--cpu").status == attempt("reduce", program, "--test=false").status == 1
    assert "other than FILE" in refusal("reduce", program, "-o", program)
    assert "cannot run the test 'no-such-program'" in refusal("reduce", program, "--test=no-such-program")
    assert "needs a command" in refusal("reduce", program, "--test=")
    np.savez("mine.npz", x=np.ones(4, np.float32))
    assert "mine.npz would be overwritten" in refusal("reduce", program, "--input=x=mine.npz", "-o", "mine")
    assert not Path("reduced.mxt").exists()


def reduced(module, fails):
    """Every case that is tried must be a program that runs."""

    def checked(case):
        reference.run(case.module, list(case.inputs.values()))
        return fails(case.module)

    return list(Reducer(Case(module, random_inputs(module)), checked).run())[-1].module


def test_lengths_shrink_through_blocks_packing_and_transposes():
    module = mx_network(depth=1, rows=12, width=128)
    small = reduced(module, lambda candidate: operators(candidate) == operators(module))
    [product] = [value for value in small.values if isinstance(value.op, ops.Dot)]
    assert product.lens == (1, 1) and product.inputs[0].lens[1] <= 32


def test_the_channels_and_the_batch_of_a_convolution_shrink_apart_from_each_other():
    image, filters = tensor("x", "float", 4, 8, 8, 8), tensor("w", "float", 8, 8, 3, 3)
    module = module_of(ops.Convolution((1, 1))(image, filters).reshape((4, 512)).slice(1, 64, 512))
    small = reduced(module, lambda m: any(x.op.name == "convolution" and x.lens[1] >= 3 for x in m.values))
    assert operators(small) == ["convolution"] and small.outputs[0].lens[:2] == (1, 3)
    assert small.parameters[0].lens[1] == 1


def test_operators_between_those_that_matter_are_bypassed_and_kernels_are_opened():
    x = ops.Exp()(tensor("x", "float", 8))
    module = module_of(ops.Sin()(ops.Abs()(ops.Neg()(x) + tensor("y", "float", 8))))

    def sine_of_an_exponential(candidate):
        values = rewrite(candidate, inline_kernel).values
        return any(isinstance(v.op, ops.Sin) and "exp" in operators(module_of(v)) for v in values)

    assert operators(reduced(pipeline.fuse_for(module, get_target("cpu")), sine_of_an_exponential)) == ["exp", "sin"]
