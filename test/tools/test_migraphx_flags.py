"""Each command, flag and pass of `migraphx-driver` is either accepted, or refused with what to use in its place."""

import re
from functools import cache

import pytest

from docs.pages import ROOT
from nibble import Error
from nibble_tools import driver
from nibble_tools.options.unsupported import FOREIGN
from support.command_line import refusal, succeed

LOGGING = "--log-level debug; --log-level 0; --log-file a.log b.log"
FORMATS = "--text; --json; --binary; --py; --python; --cpp; -g; --graphviz; --brief; --netron; -o out; --output out"
LOADING = f"""{FORMATS}; --onnx; --tf; --migraphx; --migraphx-json; --batch 2; --input-dim @x 2 8 @y 1;
    --dim-param @batch 2; --dim-param @batch {{min:1,max:8,optimals:[4]}}; --dyn-input-dim @x [{{min:1,max:8}},8];
    --default-dyn-dim {{min:1,max:8}}; --nhwc; --nchw; --output-names a b; --skip-unknown-operators; --debug-symbols;
    -t 1; --trim 1; -s 1; --trim-size 1; --replace-literals; --strip-context; -O; --optimize; -p simplify_qdq;
    --apply-pass simplify_qdq; --mlir"""
COMPILING = f"""{LOADING}; --gpu; --cpu; --ref; --enable-offload-copy; --disable-fast-math; --exhaustive-tune;
    --fp16; --bf16; --int8; --fp8; --int4-weights; --fill0 x y; --fill1 x y; --load-arg @x x.bin @y y.bin"""
VERIFYING = """--rms-tol 1; --atol 1; --rtol 1; -i; --per-instruction; -r; --reduce; -b; --bisect; --ref-use-double;
    -c m.mxr; --compiled-model m.mxr"""

COMMANDS = {
    "read m.onnx": LOADING,
    "params m.onnx": LOADING,
    "compile m.onnx": COMPILING,
    "run m.onnx": COMPILING,
    "time m.onnx": f"{COMPILING}; -n 2; --iterations 2",
    "perf m.onnx": f"{COMPILING}; -n 2; --iterations 2; -d; --detailed",
    "verify m.onnx": f"{COMPILING}; {VERIFYING}",
    "op": "-l; --list; dot",
    "onnx": "-l; --list",
}

PASSES = """auto_contiguous dead_code_elimination eliminate_dead_code eliminate_allocation
    eliminate_common_subexpression eliminate_concat eliminate_contiguous eliminate_data_type eliminate_identity
    eliminate_pad fuse_attention fuse_pointwise fuse_reduce inline_module insert_pad normalize_ops optimize_module
    promote_literals propagate_constant rewrite_dot rewrite_gelu rewrite_pooling rewrite_quantization rewrite_reduce
    rewrite_rnn simplify_algebra simplify_dyn_ops simplify_qdq simplify_reshapes"""

NOWHERE = "--tf --nhwc --nchw --output-names --strip-context --mlir --cpp --netron"
EXPLAINED = {
    "params": f"{NOWHERE} --text --json --binary --py --python -g --graphviz --brief -o --output",
    **dict.fromkeys(["read", "compile", "run", "time", "perf", "verify"], NOWHERE),
}


@pytest.fixture(autouse=True)
def one_parser(monkeypatch):
    monkeypatch.setattr(driver, "build_parser", cache(driver.build_parser))


def is_explained(word, words):
    """False if it is accepted. Any other refusal fails."""
    try:
        driver.parse(words)
    except Error:
        assert re.fullmatch(f"error: {word} has no meaning here, as .+: use .+", refusal(*words))
        return True
    return False


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_accepted_or_explained(command):
    options = [option.split() for option in f"{COMMANDS[command]}; {LOGGING}".split(";")]
    explained = {words[0] for words in options if is_explained(words[0], [*command.split(), *words])}
    assert explained == set(EXPLAINED.get(command.split()[0], "").split())


@pytest.mark.parametrize("command", EXPLAINED)
def test_the_built_in_program_stands_for_a_file(command):
    succeed(command, "--test", *["--cpu"] * (command not in ("read", "params")))
    assert "not allowed with" in refusal(command, "--test", "m.onnx")


@pytest.mark.parametrize("words", ["roctx m.onnx --gpu", "tf --list", "--ort-sha"])
def test_commands_with_no_meaning(words):
    assert is_explained(words.split()[0], words.split())


def test_each_pass_runs_or_is_explained(model):
    accepted = [name for name in PASSES.split() if not is_explained(name, ["read", "m.onnx", "-p", name])]
    assert len(accepted) == 19
    for name in accepted:
        succeed("verify", model, "--ref", "-p", name)


def test_the_manual_lists_all_that_has_no_meaning():
    page = (ROOT / "docs/guide/migrating.md").read_text()
    assert not [word for entry in FOREIGN for word in entry.words.split() if f"`{word}`" not in page]
