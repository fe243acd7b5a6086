"""What a user is told about a model that cannot run."""

import json
import random

import numpy as np
import pytest
from onnx import helper

import nibble
from nibble.builders import limits
from nibble.frontends.onnx import parser
from nibble.frontends.onnx.model import ImportOptions, load
from nibble.graph import Value, ops
from nibble.onnx.check import check
from support.onnx_graphs import gaussian, graph_of, ints, one_node, run, written

MANY_FAULTS = """g (float[2, 3] x, string[2] s, bool c) => (e, f, g, s) {
    [pad_a] a = com.ryzenai.DynamicPad(x)
    [pad_b] b = com.ryzenai.DynamicPad(a)
    [odd] d = Frobnicate(b)
    [soft] e = Softmax <temperature = 2.0> (d)
    [bad_axis] f = Softmax <axis = 4> (x)
    g = If (c) <then_branch = t () => (u) { [inner] u = Gelu <approximate = "cubic"> (x) },
                else_branch = n () => (v) { v = Neg(x) }>
}"""


@pytest.fixture
def faulty(tmp_path):
    (path := tmp_path / "bert.onnx").write_bytes(written(MANY_FAULTS, 20, ', "com.ryzenai": 1').SerializeToString())
    return path


def test_one_pass_finds_every_problem(faulty):
    assert [(p.kind, p.subject, p.node, p.count) for p in check(faulty).problems] == [
        ("type", 'input "s"', "", 1),
        ("domain", "com.ryzenai::DynamicPad", "pad_a", 2),
        ("operator", "Frobnicate", "odd", 1),
        ("attribute", "Softmax", "soft", 1),
        ("node", "Softmax", "bad_axis", 1),
        ("attribute", "Gelu", "inner", 1),
    ]


def test_the_text_says_what_to_do_about_a_vendors_graph(faulty):
    line = check(faulty).text().splitlines()[2]
    assert line.startswith('  node "pad_a" and 1 more (com.ryzenai::DynamicPad, opset 1): this graph was built for AMD')
    assert "not portable" in line and "export from before that vendor's optimiser" in line


def test_json_and_the_refusal_carry_the_same_report(faulty):
    report = check(faulty)
    data = json.loads(report.json())
    assert not data["ok"] and [p["reason"] for p in data["problems"]] == [p.reason for p in report.problems]
    with pytest.raises(nibble.Error) as refusal:
        nibble.parse_onnx(faulty)
    assert str(refusal.value) == report.text()


def test_a_single_problem_is_one_line_with_its_place():
    with pytest.raises(nibble.Error) as refusal:
        load(written("g (float[2, 3] x) => (y) { [probs] y = Softmax <axis = 4> (x) }"))
    rule = "softmax: axis 4 does not exist in {2, 3}, which has 2 axes"
    assert str(refusal.value) == f'<model>: node "probs" (Softmax, opset 18): {rule}'


def test_operators_past_an_undecided_shape_are_still_checked():
    report = check(written("g (float[6] x, int64[2] lens) => (y) { t = Reshape(x, lens)  y = Frobnicate(t) }"))
    assert [problem.subject for problem in report.problems] == ["Frobnicate"]
    assert check(written("g (float[6] x, int64[2] lens) => (y) { y = Reshape(x, lens) }")).deciding == ("lens",)


def test_the_domain_is_part_of_an_operators_name():
    [problem] = check(written("g (float[2] x) => (y) { y = com.example.Relu(x) }")).problems
    assert (problem.kind, problem.subject) == ("domain", "com.example::Relu")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, ghost)", '"ghost" is neither an input'),
        ("y = Neg(t)  t = Neg(y)", "is computed from itself"),
        ("y = Neg(x)  y = Abs(x)", 'two nodes write "y"'),
        ("z = Neg(x)", 'output "y": "y" is neither an input'),
        ("y = Add(x)", "the input 'b' is required"),
        ("y = Neg(x, x)", "takes at most 1 inputs, not 2"),
        ("z, y = Neg(x)", "gives 1 outputs, but the node names 2"),
        ("y = Concat(x, x)", "the attribute 'axis' is required"),
        ('y = Softmax <axis = "last"> (x)', "'axis' must be of type INT, not STRING"),
        ("y = Reshape(x, x)", "'shape' must hold integers, not float_type"),
        ("y = Cast <to = 14> (x)", "the type COMPLEX64 is not supported"),
        ("y = SequenceConstruct(x)", "the type sequence is not supported"),
        ("y = SequenceLength(x)", "'sequence' must be a sequence"),
    ],
)
def test_malformed_graphs(body, message):
    with pytest.raises(nibble.Error, match=message):
        load(written(f"g (float[2, 3] x) => (y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it has no graph"),
        (written("g (float[2] x) => (y) { y = Neg(x) }").SerializeToString()[:-9], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (written("g (float[2] x) => (y) { y = Neg(x) }", opset=999).SerializeToString(), "opset 999 is newer"),
    ],
    ids=["empty", "truncated", "pointer", "future"],
)
def test_files_that_are_no_model(content, message):
    with pytest.raises(nibble.Error, match=message):
        load(content)


def test_corrupt_bytes_never_escape_as_another_exception():
    text = """g (float[1, 2, 4, 4] x, bool c) => (y) <int64[2] lens = {2, -1}, float[2, 2, 1, 1] w = {1, 2, 3, 4}> {
        a = Conv <strides = [2, 2], auto_pad = "VALID"> (x, w)
        b = Reshape(a, lens)
        y = If (c) <then_branch = t () => (u) { u = Softmax <axis = 1> (b) }, else_branch = n () => (v) { v = Neg(b) }>
    }"""
    original, generator, refused = written(text).SerializeToString(), random.Random(0), 0
    for _ in range(1500):
        data = bytearray(original)
        data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            load(bytes(data))
        except nibble.Error:
            refused += 1
    assert refused > 1000


def test_a_wrong_input_name_lists_the_right_ones():
    with pytest.raises(nibble.Error, match='input "X": the model has no such input; it has "x"'):
        load(written("g (float[2] x) => (y) { y = Neg(x) }"), ImportOptions(map_input_dims={"X": [2]}))


@pytest.mark.parametrize(
    ("op_type", "constants"),
    [
        ("ConstantOfShape", [ints(1 << 20, 1 << 18)]),
        ("ConstantOfShape", [ints(1 << 40, 1 << 40)]),
        ("ConstantOfShape", [np.ones(40, np.int64)]),
        ("Range", [np.int64(0), np.int64(1 << 40), np.int64(1)]),
        ("Tile", [gaussian(4), ints(1 << 36)]),
    ],
)
def test_huge_tensors_are_refused_before_they_are_made(op_type, constants):
    with pytest.raises(nibble.Error, match="past the limit"):
        load(one_node(op_type, [], constants)[0])


def calling(callees):
    """A model that calls F0, where each function calls the ones that `callees` lists for it."""
    functions = [
        f'<domain: "f", opset_import: ["": 18, "f": 1]> F{i} (v0) => (y) {{'
        + " ".join(f"v{step + 1} = f.F{callee}(v{step})" for step, callee in enumerate(called))
        + f" y = Neg(v{len(called)}) }}"
        for i, called in enumerate(callees)
    ]
    return written("g (float[2] x) => (y) { y = f.F0(x) }" + "\n".join(functions), imports=', "f": 1')


@pytest.mark.parametrize(
    ("callees", "message"),
    [
        ([[1], [0]], "calls itself"),
        ([*([i + 1] for i in range(limits.MAX_NESTING)), []], "nested past the limit"),
        ([*([i + 1] * 10 for i in range(12)), []], f"past the limit of {limits.MAX_NODES} nodes"),
    ],
    ids=["recursive", "deep", "exploding"],
)
def test_functions_past_the_limits(callees, message):
    with pytest.raises(nibble.Error, match=message):
        load(calling(callees))


@pytest.mark.parametrize("condition", ['""', "go"])
def test_nested_loops_that_must_be_unrolled_are_refused_after_one_pass(condition):
    model = written(f"""g (float[2] x) => (y) <int64 n = {{2000}}, bool go = {{1}}> {{
        first = SequenceConstruct(x)
        last = Loop (n, {condition}, first) <body = outer (i, c, v) => (c, w) {{
            w = Loop (n, {condition}, v) <body = inner (j, d, a) => (d, b) {{ b = Identity(a) }}>
        }}>
        y = ConcatFromSequence <axis = 0> (last)
    }}""")
    with pytest.raises(nibble.Error, match=f"past the limit of {limits.MAX_NODES} nodes"):
        load(model)


def test_skipping_an_unknown_operator_makes_its_output_an_input():
    model = written("g (float[2] x) => (y) <float[5] b> { a = Odd(x)  b = Odder(a)  y = Neg(b) }")
    inputs = load(model, ImportOptions(skip_unknown_operators=True)).inputs
    assert {name: shape.lens for name, shape in inputs.items()} == {"x": (2,), "a": (2,), "b": (5,)}


def test_a_user_registers_a_parser(monkeypatch):
    parser.registered()
    monkeypatch.setitem(parser._PARSERS, "ScaledTanh", [])

    @parser.parses("ScaledTanh", domain="com.example")
    def scaled_tanh(x: Value, *, alpha: float = 1.0) -> Value:
        return ops.Tanh()(x) * alpha

    inputs = {"x": gaussian(3)}
    model = graph_of([helper.make_node("ScaledTanh", ["x"], ["y"], domain="com.example", alpha=2.0)], inputs, ["y"])
    np.testing.assert_allclose(run(model, inputs)[0], 2 * np.tanh(inputs["x"]), 1e-6)
