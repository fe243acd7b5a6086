"""Times a saved MiniLM from the start of a process to its first result, on the CPU."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import nibble
from model_files import model_path
from recipes import RECIPES

FIRST_RESULT = """
import sys, time, numpy
inputs = {{name: numpy.load(f"{{name}}.npy") for name in sys.argv[1:]}}
{statement}
print(time.monotonic())
"""

WAYS = {
    "Python and NumPy alone": "pass",
    "nibble_runtime": "import nibble_runtime; nibble_runtime.load('m.nib').run(inputs)",
    "nibble": "import nibble; nibble.load('m.nib').run(inputs)",
    "ONNX Runtime, from the model": "import onnxruntime; onnxruntime.InferenceSession('m.onnx').run(None, inputs)",
}


def seconds_to_result(statement: str, names: list[str], folder: Path) -> tuple[float, float]:
    """On the clock, which all processes share, and then the processor time of the whole process."""
    command = [sys.executable, "-c", FIRST_RESULT.format(statement=statement), *names]
    before, start = os.times(), time.monotonic()
    end = float(subprocess.check_output(command, cwd=folder))
    after = os.times()
    return end - start, after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9, help="processes to start for each figure (9)")
    runs = parser.parse_args().runs

    model, inputs = model_path("minilm", random_weights=False), RECIPES["minilm"].inputs()
    program = nibble.parse_onnx(model, map_input_dims={name: x.shape for name, x in inputs.items()})
    program.compile(nibble.get_target("cpu"))
    with TemporaryDirectory() as name:
        folder = Path(name)
        nibble.save(program, folder / "m.nib")
        (folder / "m.onnx").symlink_to(model)
        for key, x in inputs.items():
            np.save(folder / f"{key}.npy", x)
        print(f"inputs of {list(x.shape)}, a file of {(folder / 'm.nib').stat().st_size / 1e6:.1f} MB, {runs} runs")
        for way, statement in WAYS.items():
            clock, busy = zip(*(seconds_to_result(statement, list(inputs), folder) for _ in range(runs)), strict=True)
            print(f"{way:30} median {median(clock):.3f} s, best {min(clock):.3f} s, processor {median(busy):.2f} s")


if __name__ == "__main__":
    main()
