"""If, Loop, Scan and functions, and the inputs that decide a shape."""

import numpy as np
import pytest

import nibble
from nibble.frontends.onnx.model import ImportOptions, load
from nibble.graph import ops, reference
from nibble.programs.runners import Reference, compile_graph
from nibble.targets import get_target
from support.onnx_graphs import (
    assert_agrees,
    compiled,
    gaussian,
    ints,
    one_node,
    run,
    run_onnxruntime,
    with_weights,
    written,
)

TARGETS = ["ref", "cpu"]

SAME_SHAPES = """g (bool c, float[3] x) => (float[3] y) {
    y = If (c) <then_branch = a () => (float[3] t) { t = Neg(x) }, else_branch = b () => (float[3] e) { e = Abs(x) }>
}"""

OTHER_SHAPES = """g (bool c, float[3] x) => (float[N] y) {
    y = If (c) <then_branch = a () => (float[6] t) { t = Concat <axis = 0> (x, x) },
                else_branch = b () => (float[3] e) { e = Abs(x) }>
}"""

GUARDED_GATHER = """g (int64 i, float[3] x) => (float y) <int64 three = {3}> {
    c = Less(i, three)
    y = If (c) <then_branch = a () => (float t) { t = Gather(x, i) },
                else_branch = b () => (float e) { e = Constant <value_float = -1.0> () }>
}"""


def doubling(trip_count, scanned=False):
    """Doubles `x` until its sum reaches 100. If `scanned`, a second output lists every value on the way."""
    outputs, results = ("y, steps", "more, w, s") if scanned else ("y", "more, w")
    count = "n" if trip_count else '""'
    return written(f"""g (float[80] x) => ({outputs}) <int64 n = {{{trip_count or 0}}}, bool go = {{1}}> {{
        {outputs} = Loop ({count}, go, x) <body = b (int64 i, bool c, float[80] v) => ({results}) {{
            w = Add(v, v)
            s = Identity(w)
            top = Constant <value_float = 100.0> ()
            total = ReduceSum <keepdims = 0> (w)
            more = Less(total, top)
        }}>
    }}""")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.parametrize(("text", "deciding"), [(SAME_SHAPES, set()), (OTHER_SHAPES, {"c"})], ids=["same", "other"])
def test_if_selects_unless_its_branches_differ_in_shape(text, deciding, condition, target):
    assert load(written(text)).deciding == deciding
    assert_agrees(written(text), {"c": np.array(condition), "x": gaussian(3)}, target)


@pytest.mark.parametrize("index", [1, 7])
def test_a_branch_that_is_not_taken_may_index_out_of_range(index):
    assert_agrees(written(GUARDED_GATHER), {"i": np.array(index), "x": gaussian(3)})


def test_a_constant_condition_skips_a_branch_that_could_not_be_built():
    model = written("""g (float[3] x) => (float[3] y) <bool c = {0}, int64[1] axes = {0}> {
        y = If (c) <then_branch = a () => (t) { t = Squeeze(x, axes) }, else_branch = b () => (e) { e = Neg(x) }>
    }""")
    np.testing.assert_array_equal(run(model, {"x": gaussian(3)})[0], -gaussian(3))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("trip_count", "scanned", "deciding"),
    [
        (6, False, set()),
        (1000, False, set()),
        (None, False, {"x"}),
        (6, True, {"x"}),
    ],
)
def test_a_loop_stops_when_its_data_says(trip_count, scanned, deciding, target):
    model = doubling(trip_count, scanned)
    assert load(model).deciding == deciding
    for start in (1.0, 0.2, 1e-4):
        assert_agrees(model, {"x": np.full(80, start, np.float32)}, target)


def test_a_loop_that_never_ends_is_refused():
    model = load(doubling(None), ImportOptions(limit_max_iterations=50))
    with pytest.raises(nibble.Error, match="past the limit of 50 iterations"):
        model.module({"x": np.zeros(80, np.float32)})


@pytest.mark.parametrize("count", [0, 1, 4])
def test_a_loop_with_its_trip_count_as_an_input(count):
    model = written("""g (int64 n, float[2] x) => (y, float[N, 2] steps) {
        y, steps = Loop (n, "", x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w, float[2] s) {
            d = Identity(c)
            f = Cast <to = 1> (i)
            w = Add(v, f)
            s = Mul(w, x)
        }>
    }""")
    assert_agrees(model, {"n": np.array(count), "x": gaussian(2)})


@pytest.mark.parametrize("target", TARGETS)
def test_scan_along_other_axes_and_backwards(target):
    model = written("""g (float[2] s, float[2, 5] x) => (last, sums) {
        last, sums = Scan (s, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            body = b (float[2] a, float[2] v) => (float[2] t, float[2] o) { t = Add(a, v)  o = Mul(t, v) }>
    }""")
    assert_agrees(model, {"s": gaussian(2), "x": gaussian(2, 5)}, target)


def test_sequences_inside_a_model():
    model = written("""g (float[4, 2] x) => (y) <int64 one = {1}> {
        parts = SplitToSequence <keepdims = 0> (x)
        second = SequenceAt(parts, one)
        fewer = SequenceErase(parts, one)
        moved = SequenceInsert(fewer, second)
        y = ConcatFromSequence <axis = 1, new_axis = 1> (moved)
    }""")
    assert_agrees(model, {"x": gaussian(4, 2)})


def test_functions_pass_on_attributes_and_use_defaults():
    model = written(
        """g (float[4] x) => (float[4] y) { a = local.Twice <slope = 0.5> (x)  y = local.Leak(a) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <slope> (x) => (y) { h = local.Leak <alpha: float = @slope> (x)  y = Add(h, h) }
        <domain: "local", opset_import: ["": 18]>
        Leak <alpha: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }""",
        imports=', "local": 1',
    )
    assert run(model, {"x": np.float32([-8, -4, 0, 3])})[0].tolist() == [-2, -1, 0, 6]


def test_shape_arithmetic_leaves_nothing_to_decide():
    model = written("""g (float[2, 3, 4] x) => (y) <int64[1] first = {0}, int64[1] rest = {-1}> {
        lens = Shape(x)
        batch = Gather(lens, first)
        wanted = Concat <axis = 0> (batch, rest)
        y = Reshape(x, wanted)
    }""")
    assert [type(value.op) for value in load(model).module().values] == [ops.Parameter, ops.Reshape]


@pytest.mark.parametrize("target", TARGETS)
def test_one_decision_uncovers_the_next(target):
    model = written("""g (float[12] x, int64[2] lens, int64[1] k) => (y, i) {
        rows = Reshape(x, lens)
        y, i = TopK(rows, k)
    }""")
    program = compiled(model, target)
    for lens, k in [((3, 4), 2), ((3, 4), 3), ((2, 6), 3), ((3, 4), 2)]:
        values, _ = program.run({"x": gaussian(12), "lens": ints(*lens), "k": ints(k)})
        np.testing.assert_array_equal(values, -np.sort(-gaussian(12).reshape(lens))[:, :k])


@pytest.mark.parametrize("target", TARGETS)
def test_the_layers_before_a_data_dependent_shape_stay_fixed(target):
    model = written("""g (float[100] x, float gain) => (y, scores) <float zero = {0}> {
        scores = Tanh(x)
        hits = Greater(scores, zero)
        kept = Compress(scores, hits)
        y = Mul(kept, gain)
    }""")
    head, tail = load(model).halves()
    assert set(head.output_names) == {"scores", "hits", "gain"} and tail.deciding == {"hits"}
    program = compiled(model, target)
    for seed in (0, 1, 0):
        x = gaussian(100, seed=seed)
        y, scores = program.run({"x": x, "gain": np.float32(2)})
        np.testing.assert_allclose(scores, np.tanh(x), 1e-5)
        np.testing.assert_allclose(y, 2 * np.tanh(x)[x > 0], 1e-5)


def test_data_that_decides_a_shape_is_computed_by_the_callers_function():
    model, inputs = one_node("NonZero", [gaussian(100) > 0])
    parts = []

    def evaluate(part, arguments):
        parts.append(part)
        return reference.run(part, list(arguments.values()))

    module = load(model).module(inputs, evaluate)
    assert module.outputs[0].lens == (1, inputs["x0"].sum())
    assert len(parts) == 1


GROWING = """g (int64 n, float[B, 2] x) => (all, last) <int64[1] one = {1}, int64[1] axes = {1}> {
    all, last = Loop (n, "", x, x) <body = b (int64 i, bool c, seen, v) => (bool d, longer, w) {
        d = Identity(c)
        start = Reshape(i, one)
        end = Add(start, one)
        column = Slice(seen, start, end, axes)
        w = Add(v, column)
        longer = Concat <axis = 1> (seen, w)
    }>
}"""

NESTED = """g (float[N, 6, 4] x, float[4] s) => (last, sums) <float zero = {0}> {
    last, sums = Scan (s, x) <num_scan_inputs = 1, body = rows (a, row) => (t, o) {
        inner = Scan (a, row) <num_scan_inputs = 1, body = columns (p, v) => (q) { q = Add(p, v) }>
        total = ReduceSum <keepdims = 0> (inner)
        c = Greater(total, zero)
        t = If (c) <then_branch = yes () => (y) { y = Softmax(inner) }, else_branch = no () => (z) { z = Neg(a) }>
        o = Identity(total)
    }>
}"""

BY_LENGTH = """g (float[N] x) => (y) <int64 three = {3}> {
    n = Size(x)
    c = Less(n, three)
    y = If (c) <then_branch = a () => (t) { t = Concat <axis = 0> (x, x) }, else_branch = b () => (e) { e = Abs(x) }>
}"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("text", "runs"),
    [
        (GROWING, [{"n": np.array(n), "x": gaussian(b, 2)} for n, b in [(20, 3), (0, 1), (1, 2), (-4, 2)]]),
        (NESTED, [{"x": gaussian(n, 6, 4), "s": gaussian(4)} for n in (9, 1)]),
        (BY_LENGTH, [{"x": gaussian(n)} for n in (5, 2, 3)]),
    ],
    ids=["growing", "nested", "by length"],
)
def test_one_program_serves_any_trips_and_either_branch(text, runs, target):
    model = written(text)
    module = symbolic_graph_of(model)
    assert module.regions
    program = Reference(module) if target == "ref" else compile_graph(module, get_target(target), fast_math=True)
    for inputs in runs:
        for got, wanted in zip(program.run(inputs), run_onnxruntime(model, inputs), strict=True):
            np.testing.assert_allclose(got.array, wanted, 1e-4, 1e-5, strict=True)


def symbolic_graph_of(model, **options):
    return nibble.parse_onnx_buffer(model.SerializeToString(), use_symbolic_shapes=True, **options)._source().graph()


def test_a_run_stops_a_loop_that_never_ends():
    module = symbolic_graph_of(doubling(None), limit_max_iterations=50)
    with pytest.raises(nibble.Error, match="past the limit of 50 iterations"):
        compile_graph(module, get_target("cpu"), fast_math=True).run({"x": np.zeros(80, np.float32)})


def test_what_no_trip_changes_is_computed_once_and_weights_stay_constants():
    model = with_weights(
        """g (float[2, 8] x) => (y) <int64 n = {100}> {
            y = Loop (n, "", x) <body = b (int64 i, bool c, v) => (bool d, u) {
                d = Identity(c)  same = Exp(x)  product = MatMul(v, w)  sum = Add(product, same)  u = Tanh(sum)
            }>
        }""",
        w=(8, 8),
    )
    module = load(model).module()
    [loop] = module.regions
    assert not module.symbols and ops.Exp() in [x.op for x in module.values]
    assert [x.lens for x in loop.body.values if isinstance(x.op, ops.Literal)] == [(8, 8)]


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (written(GUARDED_GATHER), {"i": np.array(7), "x": gaussian(3)}),
        (doubling(9), {"x": np.full(80, 0.1, np.float32)}),
    ],
    ids=["branch", "exit"],
)
def test_loops_and_branches_are_unrolled_for_migraphxs_files(model, inputs, tmp_path):
    assert load(model).module().regions
    nibble.save(nibble.parse_onnx_buffer(model.SerializeToString()), path := str(tmp_path / "m.mxr"))
    (program := nibble.load(path)).compile(nibble.get_target("ref"))
    np.testing.assert_allclose(np.ravel(program.run(inputs)[0]), run_onnxruntime(model, inputs)[0].ravel(), 1e-6)
