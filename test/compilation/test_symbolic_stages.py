"""Every stage of a program with symbols, loops and branches is printed, read back and run."""

from pathlib import Path

import numpy as np
import pytest

from nibble import text
from nibble.compilation import stages
from nibble.compilation.compiler import DEFAULTS, compile_module
from nibble.compilation.stage_text import StageText
from nibble.graph import ops, reference
from nibble.graph.effects import after
from nibble.graph.value import literal
from nibble.plan.fusing import graph_of_listing
from nibble.targets import get_target
from nibble_runtime import Error, saved
from nibble_runtime.session import Session
from support.regions import COUNTED, DECIDED
from support.running import assert_close, module_of, tensor
from support.symbolic import inputs_at, symbol

pytestmark = pytest.mark.usefixtures("in_empty_folder")

CPU = get_target("cpu")


def measured():
    """A product with variants and packed weights, a measure, a requirement, and slices that share a kernel."""
    x, kept = tensor("x", "float", n := symbol("n", 0, 512), 16), symbol("kept", 0, 512)
    y = ops.Dot()(x, literal(np.random.default_rng(0).standard_normal((16, 32), np.float32)))
    effects = [ops.Measure(kept)(tensor("count", "int64", 1)), ops.Require(n - kept, 'too "many"')()]
    return module_of(*after(effects, [y.slice(0, 0, kept), *(-y.slice(1, 2 * i, 2 * i + 2) for i in range(16))]))


PROGRAMS = {
    "measured": (measured(), [inputs_at(measured(), {"n": n}) | {"count": np.array([n // 2])} for n in (70, 1)]),
    "counted": (text.parse(COUNTED).module, [inputs_at(text.parse(COUNTED).module, {"n": 5})]),
    "decided": (text.parse(DECIDED).module, [{"x": np.full(4, start, np.float32)} for start in (7, 20)]),
}


def assert_runs(executable, name):
    module, runs = PROGRAMS[name]
    session = Session(saved.loads(saved.dumps(saved.SavedProgram((executable,)))).executables[0])
    for inputs in runs:
        wanted = reference.run(module, [inputs[label] for label in module.named_parameters])
        for got, want in zip(session.run(inputs), wanted, strict=True):
            assert_close(got, want)


def emitted(name, stage):
    return stages.emit(PROGRAMS[name][0], CPU, stage, path=Path("s.mlir"))


@pytest.mark.parametrize("stage", ["program", "fused"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_graph_text(name, stage):
    text.write_file(stages.listing(PROGRAMS[name][0], CPU, stage), path := Path("s.mxt"))
    listing = text.parse(path.read_text())
    assert text.show(listing) in path.read_text()
    assert_runs(compile_module(graph_of_listing(listing), CPU), name)


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("measured", "migraphx"),
        ("measured", "llvm"),
        ("counted", "kernel"),
        ("decided", "migraphx"),
    ],
)
def test_mlir_text(name, stage):
    source = StageText(emitted(name, stage), "s.mlir")
    assert source.reference.symbols == PROGRAMS[name][0].symbols
    assert_runs(compile_module(source.graph, CPU) if source.has_graph else source.compile(CPU, DEFAULTS), name)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("measured", 'measure = "kept"', 'measure = "n"', "uses the symbol kept, which no input's shape gives"),
        ("measured", 'reads = "count"', 'reads = "x"', "a measure step must read one int64_type"),
        ("measured", "{offset_0 = 3}", "{offset_9 = 3}", "binds the symbol offset_9"),
        ("measured", "slot = 0", "offset = 0", "cannot lie in the arena"),
        ("counted", 'index = "i"', 'index = "i - 1"', "an index that is never negative"),
        ("counted", 'count = "n"', 'until = "n"', "has the unknown key 'until'"),
        ("counted", 'swap = ["t1", ', 'swap = ["x", ', "may swap only whole temporaries"),
    ],
)
def test_a_mistake_in_the_plan_is_found_at_its_line(name, old, new, message):
    written = emitted(name, "migraphx")
    assert old in written
    with pytest.raises(Error, match=rf"s.mlir:\d+:\d+: .*{message}"):
        StageText(written.replace(old, new), "s.mlir").compile(CPU, DEFAULTS)


OPEN = """
func.func @rows(%x: !migraphx.shaped<?x8xf32, 8x1>, %y: !migraphx.shaped<?x8xf32, 8x1>)
    -> !migraphx.shaped<?x8xf32, 8x1> {
  %0 = migraphx.add %x, %y : <?x8xf32, 8x1>, <?x8xf32, 8x1> -> <?x8xf32, 8x1>
  %1 = migraphx.softmax %0 {axis = 0 : i64} : <?x8xf32, 8x1> -> <?x8xf32, 8x1>
  return %1 : !migraphx.shaped<?x8xf32, 8x1>
}
"""


def test_a_function_with_open_lengths_runs_at_any():
    source = StageText(OPEN, "f.mlir")
    later = StageText(stages.resume(source, CPU, "tiled", path=Path("s.mlir")), "s.mlir")
    for executable in (compile_module(source.graph, CPU), later.compile(CPU, DEFAULTS)):
        for rows in (37, 1):
            x = np.random.default_rng(rows).standard_normal((rows, 8), np.float32)
            [got] = Session(executable).run({"arg0": x, "arg1": x})
            assert_close(got, np.exp(2 * x) / np.exp(2 * x).sum(0))
