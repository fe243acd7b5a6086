"""One executable at many sizes: what is checked, what is measured, what is kept, and what a file holds."""

import gc
import json
import tracemalloc
import zipfile
from functools import cache

import numpy as np
import pytest

import nibble_runtime
from nibble.compilation.compiler import compile_module
from nibble.graph import ElementType, ops, originating
from nibble.graph.effects import after
from nibble.targets import get_target
from nibble_runtime import Error, saved, tracer
from nibble_runtime.errors import AssumptionFailed
from nibble_runtime.saved_fields import Field
from nibble_runtime.saved_manifest import describe, restore
from nibble_runtime.session import Session
from support.running import module_of, on_every_target, require_device, tensor
from support.symbolic import assert_runs_as_reference, inputs_at, symbol

N, P, KEPT = symbol("n", 0, 300), symbol("p", 0, 50), symbol("kept", 0, 200)


def measured():
    """Keeps as many rows as `x` has positive first elements. The sums are needed both before and after the measure."""
    x, y = tensor("x", "float", N, 4), tensor("y", "float", N + P)
    sums = ops.PrefixScanSum(0)(x)
    flags = ops.Greater()(x, x.filled(0)).convert(ElementType.I64)
    with originating("count"):
        count = ops.Measure(KEPT)(ops.ReduceSum((0, 1))(flags.slice(1, 0, 1)))
    with originating("pairs"):
        required = ops.Require(40 - P, "the past is too long")()
    kept = ops.PrefixScanSum(0)(sums.slice(0, 0, KEPT) + flags.slice(0, 0, KEPT).convert(x.type))
    return module_of(*after([count, required], [-kept, y * KEPT, flags]))


MEASURED = measured()


@cache
def executable(target):
    return compile_module(MEASURED, get_target(target))


@on_every_target
def test_outputs_have_their_measured_lengths(target):
    compiled = executable(target)
    require_device(target)
    session = Session(saved.loads(saved.dumps(saved.SavedProgram((compiled,)))).executables[0])
    for n, p in [(3, 1), (90, 7), (0, 0), (1, 0), (90, 7), (90, 7)]:
        assert_runs_as_reference(session, MEASURED, inputs_at(MEASURED, {"n": n, "p": p}))


def test_a_small_size_after_a_large_one_reads_nothing_stale():
    session = Session(executable("cpu"))
    for n in (300, 17, 2, 1, 0):
        assert_runs_as_reference(session, MEASURED, inputs_at(MEASURED, {"n": n, "p": 3}))
        [memory] = session.device.free_memories
        assert len(memory.arrays) > 1
        for array in memory.arrays.values():
            array[:] = 0xFF  # NaN in every float type.


def test_memory_does_not_grow_with_the_sizes_met():
    session = Session(executable("cpu"))

    def held_after(sizes):
        for n in sizes:
            session.run(inputs_at(MEASURED, {"n": n, "p": n % 7}))
        gc.collect()  # It empties Python's free lists too.
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early = held_after(range(300, 300 - 2 * tracer.MOST_KEPT, -1))
        late = held_after(range(300 - 2 * tracer.MOST_KEPT, 0, -1))
    finally:
        tracemalloc.stop()
    assert late < 1.25 * early


@pytest.mark.parametrize(
    ("x", "y", "kind", "message"),
    [
        ((301, 4), (301,), Error, "input 'x' has length 301 on axis 0, which is outside the range of n, 0 to 300"),
        ((3, 5), (3,), Error, "input 'x' must have shape [n, 4], not [3, 5]"),
        ((3,), (3,), Error, "input 'x' must have shape [n, 4], not [3]"),
        ((5, 4), (3,), AssumptionFailed, "input 'y' has length 3 on axis 0, not n + p: axis 0 of input 'x' makes n 5"),
        ((5, 4), (50,), AssumptionFailed, 'node "pairs": the past is too long, but p is 45'),
        ((250, 4), (250,), AssumptionFailed, 'node "count": a computed length must be from 0 to 200, not 250'),
    ],
)
def test_a_wrong_size_gets_one_message(x, y, kind, message):
    with pytest.raises(Error) as raised:
        Session(executable("cpu")).run({"x": np.ones(x, np.float32), "y": np.ones(y, np.float32)})
    assert type(raised.value) is kind and str(raised.value).startswith(message)


def test_what_a_shape_rule_assumes_and_a_symbolic_index_limit_are_checked():
    with originating("tail"):
        tail = tensor("table", "float", N).slice(0, 3, N)
    session = Session(compile_module(module_of(ops.Gather(0)(tail, tensor("ids", "int64", 1))), get_target("cpu")))
    with pytest.raises(Error, match="holds index 2, which is outside an axis of length 2"):
        session.run({"table": np.ones(5, np.float32), "ids": np.array([2])})
    session = Session(compile_module(module_of(-tail), get_target("cpu")))
    with pytest.raises(AssumptionFailed, match='node "tail": slice needs n >= 3, but n is 2'):
        session.run({"table": np.ones(2, np.float32)})


def test_a_tensor_past_a_gpus_index_type_is_refused_before_anything_is_allocated():
    x = tensor("x", "float", long := symbol("long", 0, 1 << 20))
    session = Session(compile_module(module_of(x.reshape((long, 1)) * x), get_target("gfx950")))
    with pytest.raises(Error, match=r"has long \* long elements; on gfx950 the limit is 2147483647, but long is 65536"):
        session.run({"x": np.ones(1 << 16, np.float32)})


def test_a_symbol_that_nothing_gives_is_refused():
    with pytest.raises(Error, match="uses the symbol p, which no input's shape gives"):
        compile_module(module_of(tensor("x", "float", N) * P), get_target("cpu"))


def test_a_saved_program_shows_its_symbols(tmp_path):
    saved.save(saved.SavedProgram((executable("cpu"),)), path := tmp_path / "m.nib")
    program = nibble_runtime.load(path)
    assert [x.lens for x in (*program.inputs, *program.outputs)] == [(N, 4), (N + P,), (KEPT, 4), (N + P,), (N, 4)]
    assert json.loads(zipfile.ZipFile(path).read("manifest.json"))["version"] == 2
    assert_runs_as_reference(program, MEASURED, inputs_at(MEASURED, {"n": 9, "p": 2}))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"lens": ["n", 4]', '"lens": ["m", 4]', r"inputs\[0\].lens\[0\]: .* there is no symbol 'm'"),
        ('"lens": ["n", 4]', '"lens": ["n ** 2", 4]', "is not a length"),
        ('"measure": "kept"', '"measure": "p"', "uses the symbol kept, which no input's shape gives"),
        ('"measure": "kept"', '"measure": 3', "must be the name of a symbol"),
        ('"measure": "kept"', '"weigh": "kept"', "must be a launch, or have one of the keys"),
        ('"control": [', '"control": [0, ', "has each launch once"),
        ('"slots": ', '"unknown": ', r"place must be a whole number"),
        ('"max": 200', '"max": -1', "needs min <= max"),
    ],
)
def test_a_damaged_manifest_is_refused(old, new, message):
    text = json.dumps(describe(executable("cpu"), lambda _: "blob"))
    assert old in text
    with pytest.raises(Error, match=message):
        restore(Field(json.loads(text.replace(old, new))), lambda _: np.zeros(1 << 10, np.uint8))
