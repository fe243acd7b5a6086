"""Builds an MXFP4 layer, shows it at each stage on the way to an AMD code object, and runs that.

Usage: python examples/demo.py [FOLDER]. The stages are left in FOLDER.
"""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
from mxfp4_layer import layer

import nibble
from nibble_tools import driver

TARGET = "gfx950"
BATCH, INPUTS, OUTPUTS = 32, 256, 64
SHOWN_LINES, SHOWN_COLUMNS = 3, 150

STAGES = [
    ("program", "program.mxt", "the graph as built", r"= (mx_scale|pack_fp4|dot)"),
    ("fused", "fused.mxt", "cut into kernels", r"= kernel"),
    ("migraphx", "migraphx.mlir", "the plan, and a function for each kernel", r"migraphx\.(unpack|quant_dot) "),
    ("kernel", "kernel.mlir", "a form for each kernel, with its schedule", r'schedule = "'),
    ("tiled", "tiled.mlir", "upstream dialects only", r"scaled_mfma"),
    ("llvm", "llvm.mlir", "the LLVM and ROCDL dialects", r"rocdl\.mfma"),
    ("asm", "kernels.s", "assembly", r"v_mfma_scale"),
]


def command(*arguments: object) -> None:
    words = list(map(str, arguments))
    print(f"$ nibble {shlex.join(words)}", flush=True)
    if status := driver.main(words):
        sys.exit(status)


def show_stages(model: Path) -> None:
    for stage, filename, summary, pattern in STAGES:
        print(f"\n== {stage}: {summary}")
        command("compile", model, "--target", TARGET, "--emit", stage, "-o", path := model.with_name(filename))
        lines = path.read_text().splitlines()
        for line in [line.strip() for line in lines if re.search(pattern, line)][:SHOWN_LINES]:
            print("   ", line if len(line) <= SHOWN_COLUMNS else f"{line[:SHOWN_COLUMNS]}...")
        print(f"    ({len(lines)} lines in all)")


def run(model: Path, target: str, x: np.ndarray) -> np.ndarray:
    program = nibble.load(model)
    program.compile(nibble.get_target(target))
    [y] = program.run({"x": x})
    return np.asarray(y)


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((BATCH, INPUTS), np.float32)
    weights = random.standard_normal((OUTPUTS, INPUTS), np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    nibble.save(layer(BATCH, weights, bias=random.standard_normal(OUTPUTS, np.float32)), model := folder / "layer.nib")
    show_stages(model)

    print(f"\n== run on {TARGET}, and on the NumPy reference", flush=True)
    for target in (TARGET, "ref"):
        print(f"    {target:8}y[0] = {np.array2string(run(model, target, x)[0], precision=4, threshold=8)}", flush=True)

    print("\n== verify")
    command("verify", model, "--target", TARGET)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo"))
