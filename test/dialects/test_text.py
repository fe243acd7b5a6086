"""Reading text through the Python API: locations, contexts, and damaged input."""

import pickle
import random
import re
from pathlib import Path

import pytest
from mlir import ir

from nibble.lowering.translate.from_mlir import raise_function
from nibble.lowering.translate.realize_fp4 import realize_fp4
from nibble_dialects import Diagnostic, create_context, parse, register, to_text, verify

SAMPLE = (Path(__file__).parent / "Inputs" / "rocmlir.mlir").read_text()
FUNCTIONS = re.findall(r"  func\.func.*?\n  \}\n", SAMPLE, re.DOTALL)

TOKEN = re.compile(r"migraphx\.\w+|%\w+|(?<=[x<])[a-z]\w+|[A-Za-z_]+|\d+|\s+|.")
ODD_TOKENS = [
    *[
        "-1",
        "0",
        "1",
        "2",
        "4294967296",
        "9223372036854775807",
        "1e99",
        "0x",
        "?",
        '"',
        "\\",
        "//",
        "\0",
        "é",
        "\ud800",
    ],
    *["i1", "i4", "ui4", "i128", "i0", "index", "f80", "f4E2M1FN", "f8E4M3FN", "f8E8M0FNU", "si64", "f64", "bf16"],
    *["true", "unit", "[]", "{}", "dense<>", "<{", "}>", " scaled by ", ' loc("a")', " : ui64", " : i128", " : index"],
]


@pytest.fixture(autouse=True)
def context():
    with create_context() as context:
        yield context


def refusal(text):
    with pytest.raises(Diagnostic) as caught:
        parse(text, "in.mlir")
    return str(caught.value)


def test_the_dialects_can_be_added_to_a_callers_context_twice():
    with ir.Context() as own:
        register(own)
        register(own)
        assert to_text(parse(SAMPLE)) == SAMPLE


def test_columns_count_in_the_source_and_not_in_the_generic_form():
    line = "func.func @f(%a: !migraphx.shaped<4xf32, 1>) { %0 = migraphx.exp %a : <4xf32, 1> -> <5xf32, 1> return }"
    assert refusal(line).startswith(f"in.mlir:1:{line.index('migraphx.exp') + 1}: 'migraphx.exp' op needs equal")
    line = line.replace("exp %a", "exp %b").replace("@f", '@"число"')
    assert refusal(line) == f"in.mlir:1:{line.index('%b') + 1}: use of undeclared SSA value name"


def test_an_error_at_a_named_node_names_the_file_and_the_node():
    text = re.sub(r"\[2, -1\](.*)", r'[3, -1]\1 loc("scales")', FUNCTIONS[0])
    assert refusal(text).startswith("in.mlir: node \"scales\": 'migraphx.reshape' op")


def test_a_diagnostic_can_cross_to_another_process():
    module = parse(SAMPLE, "in.mlir")
    error = Diagnostic(module.body.operations[0], "is wrong")
    assert str(pickle.loads(pickle.dumps(error))) == "in.mlir:2:3: 'func.func' op is wrong"


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("[" * 100_000, "brackets nest past the limit"),
        ("affine_map<(d) -> (" + "-" * 100_000, "signs nest past the limit"),
        ("1" * 100_000, "past the limit of 1000 digits"),
        ("dense<1> : tensor<99999999999x99999999999xi8>", "lengths are past the limit"),
        ("dense<(1.0, 2.0)> : tensor<complex<f32>>", "complex constants"),
        (r'0, "\FF" = 1', "not UTF-8"),
        (f"{2**100} : i128", f"has axis {2**100}, which does not exist"),
    ],
    ids=["brackets", "signs", "digits", "elements", "complex", "escapes", "wide"],
)
def test_what_would_end_the_process_is_refused(axis, message):
    assert message in refusal(FUNCTIONS[1].replace("axis = 1 : i64", f"axis = {axis}"))


@pytest.mark.parametrize("name", ["func", "migraphx.", r"kernel\2E"])
def test_an_operation_that_is_named_as_a_dialect_is_refused(name):
    assert "a dot, and its own" in refusal(f'"{name}" () : () -> ()')


def test_a_result_needs_no_name():
    text = "func.func @f(%a: !migraphx.shaped<f32>) { migraphx.neg %a {migraphx.mark} : <f32> -> <f32> return }"
    assert "%0 = migraphx.neg %arg0 {migraphx.mark}" in to_text(parse(text))


def test_an_empty_text_is_an_empty_module():
    assert to_text(parse("")) == "module {\n}\n"


def damaged(text, rng):
    """`text` with a token changed in one place, or everywhere so that the types still agree."""
    tokens = TOKEN.findall(text)
    place = rng.randrange(len(tokens))
    old = tokens[place]
    alike = [token for token in tokens + ODD_TOKENS if token[0].isdigit() == old[0].isdigit()]
    kin = [token for token in TOKEN.findall(SAMPLE) if token[0] == old[0]] or alike
    new = rng.choice(rng.choice([alike, kin, ODD_TOKENS, [""], [old + rng.choice(ODD_TOKENS)]]))
    if rng.random() < 0.5:
        return "".join(new if token == old else token for token in tokens)
    return "".join([*tokens[:place], new, *(tokens[place + 1 :] if rng.random() < 0.9 else [])])


def survives(text):
    try:
        module = parse(text, "in.mlir")
        printed = to_text(module)
        assert to_text(parse(printed)) == printed
        for function in module.body.operations:
            raise_function(function)
    except Diagnostic as error:
        assert str(error).startswith("in.mlir:"), text
        return False
    realize_fp4(module)
    verify(module)
    return True


@pytest.mark.parametrize("seed", range(4))
def test_damaged_text_gives_a_result_or_a_located_diagnostic(seed):
    rng = random.Random(seed)
    samples = [*FUNCTIONS, *(to_text(parse(function), generic=True) for function in FUNCTIONS[:2])]
    outcomes = {survives(damaged(rng.choice(samples), rng)) for _ in range(150)}
    assert outcomes == {True, False}
