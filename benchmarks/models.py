"""Makes real models under build/models, runs each on a target, and prints how far it is from ONNX Runtime."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import nibble
from model_files import model_path
from nibble.devtools.verification.oracles import onnxruntime_outputs
from recipes import RECIPES, Inputs
from roundings import cut_at_roundings


def compiled(model: Path | bytes, inputs: Inputs, target: str) -> nibble.program:
    dims = {name: list(x.shape) for name, x in inputs.items()}
    if isinstance(model, Path):
        program = nibble.parse_onnx(str(model), map_input_dims=dims)
    else:
        program = nibble.parse_onnx_buffer(model, map_input_dims=dims)
    program.compile(nibble.get_target(target))
    return program


def relative_error(program: nibble.program, model: Path | bytes, inputs: Inputs) -> float:
    """The norm of the difference from ONNX Runtime over the norm of its result, for the output where that is worst."""
    wanted = [output.astype(np.float64) for output in onnxruntime_outputs(model, inputs)]
    pairs = zip(map(np.asarray, program.run(inputs)), wanted, strict=True)
    return float(np.max([np.linalg.norm(got - right) / np.linalg.norm(right) for got, right in pairs]))


def check(name: str, target: str, random_weights: bool, compile_only: bool) -> tuple[bool, str]:
    """Whether the model passes, and what was seen."""
    recipe, path = RECIPES[name], model_path(name, random_weights)
    inputs = recipe.inputs()
    forms: dict[str, tuple[Path | bytes, Inputs]] = {"error": (path, inputs)}
    if recipe.rounds:
        forms["cut at each rounding"] = cut_at_roundings(path, inputs)
    start = time.perf_counter()
    programs = {label: compiled(*form, target) for label, form in forms.items()}
    seen = [f"compiled in {time.perf_counter() - start:5.1f} s"]
    if compile_only:
        return True, seen[0]
    errors = [relative_error(programs[label], *form) for label, form in forms.items()]
    seen += [f"{label} {error:.1e}" for label, error in zip(forms, errors, strict=True)]
    return errors[-1] <= recipe.tolerance, f"{', '.join(seen)} (limit {recipe.tolerance:.0e})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu", help="a gfx target implies --compile-only (default: cpu)")
    parser.add_argument("--only", action="append", choices=RECIPES, help="this model alone; may be repeated")
    parser.add_argument("--random-weights", action="store_true", help="the same architectures, with no download")
    parser.add_argument("--compile-only", action="store_true", help="run nothing; this fills the kernel cache")
    args = parser.parse_args()

    failures = 0
    for name in args.only or RECIPES:
        try:
            passed, seen = check(
                name, args.target, args.random_weights, args.compile_only or args.target.startswith("gfx")
            )
        except nibble.Error as error:
            passed, seen = False, str(error)
        print(f"{name:17} {args.target}  {'ok    ' if passed else 'FAILED'}  {seen}", flush=True)
        failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
