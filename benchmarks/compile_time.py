"""CPU seconds and peak memory to compile for gfx950, cold and warm, beside IREE; and how time grows with depth."""

import argparse
import os
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper

from model_files import model_path
from recipes import RECIPES, SEED

TARGET = "gfx950"
MODELS = ("minilm-exported", "resnet-50")
IREE_OPSET = 17
"""The oldest that its importer is meant for."""

DEPTHS = (50, 500)
MB = 1e6
SAMPLING = 0.05
"""Seconds between looks at the memory."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    """Of CPU, for the command and every process that it starts."""
    peak: int
    """Bytes resident in all those processes together, sampled. A page that they share counts once."""
    largest: int
    """The same, for the largest of them."""


def cost(tool: str, *words: object, cache: Path | None = None) -> Cost:
    command = [str(Path(sysconfig.get_path("scripts"), tool)), *map(str, words)]
    environment = os.environ | ({"NIBBLE_CACHE_DIR": str(cache), "NIBBLE_TUNING_FILE": ""} if cache else {})
    before, samples = _seconds_of_children(), [[0]]
    with psutil.Popen(command, env=environment) as process:
        while process.poll() is None:
            with suppress(psutil.Error):  # A process may end while it is being looked at.
                samples.append([x.memory_full_info().pss for x in [process, *process.children(recursive=True)]])
            time.sleep(SAMPLING)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(_seconds_of_children() - before, max(map(sum, samples)), max(map(max, samples)))


def _seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def nibble_costs(model: Path) -> tuple[Cost, Cost]:
    """From the file to a saved program, with an empty kernel cache and then with the one that this leaves."""
    with TemporaryDirectory() as name:
        words = "compile", model, "--target", TARGET, "-o", Path(name, "model.nib")
        return cost("nibble", *words, cache=Path(name)), cost("nibble", *words, cache=Path(name))


def iree_seconds(model: Path) -> float:
    opset = next(x.version for x in onnx.load(model).opset_import if not x.domain)
    upgrade = ["--opset-version", IREE_OPSET] if opset < IREE_OPSET else []
    with TemporaryDirectory() as name:
        imported, target = Path(name, "model.mlir"), ["--iree-hal-target-device=hip", f"--iree-rocm-target={TARGET}"]
        importing = cost("iree-import-onnx", model, *upgrade, "-o", imported)
        return importing.seconds + cost("iree-compile", imported, *target, "-o", Path(name, "model.vmfb")).seconds


def for_one_input(name: str, random_weights: bool, path: Path) -> None:
    """Both compilers get this file, whose lengths are fixed."""
    model, inputs = onnx.load(model_path(name, random_weights)), RECIPES[name].inputs()
    for declared in model.graph.input:
        for dim, length in zip(declared.type.tensor_type.shape.dim, inputs[declared.name][:1].shape, strict=True):
            dim.dim_value = length
    onnx.save(model, path)


def residual_stack(depth: int, path: Path) -> None:
    """Each layer is a norm, a product with weights of its own, an activation and a residual sum."""
    rng, nodes, weights = np.random.default_rng(SEED), [], []
    for i in range(depth):
        weights += [
            numpy_helper.from_array(rng.standard_normal(lens, np.float32), f"{role}{i}")
            for role, lens in {"gain": 64, "w": (64, 64)}.items()
        ]
        nodes += [
            helper.make_node("LayerNormalization", [f"x{i}", f"gain{i}"], [f"normal{i}"]),
            helper.make_node("MatMul", [f"normal{i}", f"w{i}"], [f"product{i}"]),
            helper.make_node("Gelu", [f"product{i}"], [f"active{i}"]),
            helper.make_node("Add", [f"x{i}", f"active{i}"], [f"x{i + 1}"]),
        ]
    ends = [[helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, (32, 64))] for i in (0, depth)]
    graph = helper.make_graph(nodes, "stack", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), path)


def report_model(name: str, path: Path, with_iree: bool) -> None:
    cold, warm = nibble_costs(path)
    limit = 2 * path.stat().st_size + 500 * MB
    line = f"{name}: cold {cold.seconds:.2f} s, warm {warm.seconds:.2f} s"
    line += f"; peak {max(cold.peak, warm.peak) / MB:.0f} MB, {max(cold.largest, warm.largest) / MB:.0f} in one process"
    line += f" (twice the weights plus 500 MB is {limit / MB:.0f})"
    print(line, flush=True)
    if with_iree:
        peer = iree_seconds(path)
        print(
            f"  IREE {peer:.2f} s: speed-up {peer / cold.seconds:.2f} cold, {peer / warm.seconds:.2f} warm", flush=True
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=[*RECIPES, "depth"], help="this alone; may be repeated")
    parser.add_argument("--without-iree", action="store_true", help="measure Nibble alone")
    parser.add_argument("--random-weights", action="store_true", help="the same architectures, with no download")
    args = parser.parse_args()

    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for name in args.only or [*MODELS, "depth"]:
            for depth in DEPTHS if name == "depth" else ():
                residual_stack(depth, path)
                report_model(f"{depth} layers", path, with_iree=False)
            if name != "depth":
                for_one_input(name, args.random_weights, path)
                report_model(name, path, not args.without_iree)
    return 0


if __name__ == "__main__":
    sys.exit(main())
