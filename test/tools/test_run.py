import random
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from support.command_line import attempt, refusal, succeed
from support.samples import dense, onnx_model, reshaping_model


def write_pb(path, x):
    Path(path).write_bytes(onnx.numpy_helper.from_array(x).SerializeToString())


FORMATS = {
    "x.npy": lambda x: None,
    "swapped.npy": lambda x: np.save("swapped.npy", np.asfortranarray(x.astype(">f4"))),
    "named.npz": lambda x: np.savez("named.npz", other=-x, x=x),
    "single.npz": lambda x: np.savez_compressed("single.npz", x),
    "x.pb": lambda x: write_pb("x.pb", x),
    "x.bin:float32:3x8": lambda x: x.tofile("x.bin"),
    "a=b:c.bin:float:3x8": lambda x: x.tofile("a=b:c.bin"),
}


@pytest.mark.parametrize("place", FORMATS)
def test_an_input_file_also_fixes_the_open_lengths(model, x, place):
    FORMATS[place](x)
    outcome = succeed("run", "--input", f"x={place}", "--output", "y=y.npy", "y=y.raw", model, "--ref")
    assert outcome.text == "y: float32[3, 16] -> y.npy, y.raw\n"
    np.testing.assert_allclose(np.load("y.npy"), dense(x), atol=1e-6)
    assert Path("y.raw").read_bytes() == np.load("y.npy").tobytes()


def test_tensors_go_through_pipes(model, x):
    outcome = succeed("run", model, "--ref", "--input", "x=-", "--output", "y=-", stdin=x[0].tobytes())
    np.testing.assert_allclose(np.frombuffer(outcome.data, np.float32), dense(x[0]), atol=1e-6)


def test_a_named_length_passes_to_the_inputs_that_are_filled():
    onnx.save(onnx_model("g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis=0>(a, b) }"), "m.onnx")
    np.save("a.npy", np.float32([5, 6]))
    outcome = succeed("run", "m.onnx", "--ref", "--input", "a=a.npy", "--fill1", "b")
    assert outcome.text == "y: float32[4] = [5.0, 6.0, 1.0, 1.0]\n"
    assert "input 'b' is missing" in refusal("run", "m.onnx", "--ref", "--input", "a=a.npy")


def test_a_model_that_fails_at_length_one_runs_at_the_length_given():
    onnx.save(
        onnx_model("g (float[n] x) => (float[m, 2] y) { y = Reshape(x, lens) }", lens=np.int64([-1, 2])), "m.onnx"
    )
    np.save("x.npy", np.float32([1, 2, 3, 4]))
    assert succeed("run", "m.onnx", "--ref", "--input", "x=x.npy").text.startswith("y: float32[2, 2]")
    assert succeed("params", "m.onnx").text == "x: float_type, {1}, {1}\n"
    guessed = attempt("run", "m.onnx", "--ref")
    assert guessed.status == 2 and 'node "/Reshape"' in guessed.errors


def test_without_inputs_they_are_made_up_by_seed(model):
    first, again, other = (succeed("run", model, "--ref", "--seed", seed) for seed in (0, 0, 1))
    assert first.text == again.text != other.text
    assert "the inputs are made up" in first.errors


def test_the_longest_name_wins_and_dumps_stay_in_their_folder():
    Path("p.mxt").write_text(
        '"a" = @param:"a" -> int8, {}\n"a=b:0" = @param:"a=b:0" -> int8, {}\nd = sub(a, "a=b:0")\n'
        'r = @return[names={"../up", "Y", "y", "", "y=1"}](d, a, "a=b:0", d, d)'
    )
    Path("five").write_bytes(b"\5")
    Path("two").write_bytes(b"\2")
    inputs = ["--input", "a=five", "a=b:0=two:int8:"]
    succeed("run", "p.mxt", "--ref", *inputs, "--dump-all", "out/all", "--output", "y=1=f=g")
    dumped = {path.name: np.load(path).item() for path in Path("out/all").iterdir()}
    assert dumped == {"_._up.npy": 3, "Y.npy": 5, "y_1.npy": 2, "_.npy": 3, "y_1_1.npy": 3}
    assert Path("f=g").read_bytes() == b"\3"


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn])
def test_types_that_numpy_lacks_go_through_its_files(dtype):
    name = np.dtype(dtype).name
    Path("p.mxt").write_text(f"x = @param:x -> {name}, {{2}}\ny = neg(x)")
    np.array([1, -2], dtype).tofile("x.bin")
    succeed("run", "p.mxt", "--ref", "--input", f"x=x.bin:{name}:2", "--output", "output_0=y.npy")
    assert np.load("y.npy").view(dtype).tolist() == [-1, 2]
    assert succeed("run", "p.mxt", "--ref", "--input", "x=y.npy").text == f"output_0: {name}[2] = [1, -2]\n"


def test_an_input_may_decide_a_shape():
    onnx.save(reshaping_model(), "m.onnx")
    np.save("lens.npy", np.int64([3, 2]))
    for command in ("run", "verify", "perf"):
        succeed(command, "m.onnx", "--cpu", "--input", "lens=lens.npy", "--fill1", "x")
        assert "input 'lens' decides a shape" in refusal(command, "m.onnx", "--cpu")
    succeed("compile", "m.onnx", "--cpu")
    assert "float32[3, 2]" in succeed("run", "m.nib", "--input", "lens=lens.npy", "--fill1", "x").text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--input z=x.npy", "--input 'z=x.npy' must be NAME=FILE with the name of an input; the inputs are 'x'"),
        ("--input x=x.npy --output z=z.npy", "the outputs are 'y'"),
        ("--input x=gone.npy", "gone.npy: cannot read: No such file"),
        ("--input x=x.npy x=x.npy", "input 'x' is given twice"),
        ("--fill0 z", "--fill0: there is no input 'z'; the inputs are 'x'"),
        ("--input x=x.bin", "input 'x': x.bin: it has 96 bytes, but float32[1, 8] takes 32"),
        ("--input x=x.bin:float32:4x8", "it has 96 bytes, but float32[4, 8] takes 128"),
        ("--input x=x.bin:float32:2x12", "input 'x' must have shape [1, 8], not [2, 12]"),
        ("--input x=x.bin:float32:24", "input 'x' must have shape [1, 8], not [24]"),
        ("--input x=x.bin:int32:3x8", "input 'x' must hold float32, not int32"),
        ("--input x=x.bin:quad:3x8", "unknown element type 'quad'"),
        ("--input x=x.npy:float32:1x8", "it holds float32[3, 8], not float32[1, 8]"),
        ("--input x=x.npy --input-dim @x 2 8", "input 'x' must have shape [2, 8], not [3, 8]"),
        ("--input x=x.npy --dim-param @batch 2", "input 'x' must have shape [2, 8], not [3, 8]"),
        ("--input x=objects.npy", "not an array of numbers"),
        ("--input x=x.npy --output y=gone/y.npy", "gone/y.npy: cannot write: No such file"),
        ("--input x=x.npy --dump-all x.npy", "x.npy: cannot make the folder"),
    ],
)
def test_wrong_tensors_are_reported_with_what_was_expected(model, x, words, message):
    x.tofile("x.bin")
    np.save("objects.npy", np.array([None]))
    found = refusal("run", model, "--ref", *words.split())
    assert found.startswith("error: m.onnx: ") and message in found


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
@pytest.mark.parametrize("file", ["x.npy", "named.npz", "x.pb"])
def test_damaged_tensor_files_end_in_a_result_or_a_message(x, file):
    Path("p.mxt").write_text("x = @param:x -> float, {3, 8}")
    FORMATS[file](x)
    original, chance, statuses = Path(file).read_bytes(), random.Random(0), set()
    for _ in range(40):
        damaged = bytearray(original[: chance.choice([None, chance.randrange(1, len(original))])])
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        Path(file).write_bytes(damaged)
        statuses.add(attempt("run", "p.mxt", "--ref", "--input", f"x={file}").status)
    assert {2} <= statuses <= {0, 2}
