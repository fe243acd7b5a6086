"""Runs the float model on calibration inputs, and gathers the statistics of what each layer reads."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from nibble.devtools.quantization.layers import Activation
from nibble.frontends.onnx.model import Model
from nibble.frontends.onnx.options import ImportOptions
from nibble.frontends.onnx.report import quoted, text_of
from nibble.frontends.onnx.source import ModelFile, declared_lens
from nibble.graph import Array
from nibble.programs.dispatch import compile_source
from nibble.programs.sources import from_model
from nibble.targets import get_target
from nibble_runtime.errors import Error

RunInputs = dict[str, Array]
"""The inputs of one run of the model, by name."""


def split_into_runs(source: ModelFile, batches: Sequence[Mapping[str, ArrayLike]]) -> list[RunInputs]:
    """Checks calibration batches, and cuts those longer than the model's fixed first axis into runs of that length."""
    declared = {text_of(value.name): declared_lens(value) for value in source.inputs}
    runs = []
    for number, batch in enumerate(batches, 1):
        try:
            runs += _runs(batch, declared)
        except Error as error:
            raise Error(f"calibration batch {number}: {error}") from None
    return runs


def _runs(batch: Mapping[str, ArrayLike], declared: Mapping[str, tuple[int | str, ...] | None]) -> list[RunInputs]:
    if not isinstance(batch, Mapping) or batch.keys() != declared.keys():
        given = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise Error(f"it must map each of the inputs {list(declared)} to an array, but is {given}")
    parts = {name: _parts(name, np.asarray(batch[name]), lens) for name, lens in declared.items()}
    count = max(map(len, parts.values()), default=1)
    if any(len(found) not in (1, count) for found in parts.values()):
        raise Error(f"its inputs make different numbers of runs: { {name: len(x) for name, x in parts.items()} }")
    return [{name: found[run % len(found)] for name, found in parts.items()} for run in range(count)]


def _parts(name: str, array: Array, lens: tuple[int | str, ...] | None) -> list[Array]:
    if array.shape[:1] == (0,):
        raise Error(f"input {name!r} is empty")
    if lens is None:
        return [array]
    count = len(array) // lens[0] if array.ndim and lens and isinstance(lens[0], int) and lens[0] else 1
    parts = np.array_split(array, count) if count > 1 else [array]
    first = parts[0].shape
    if len(first) != len(lens) or any(isinstance(n, int) and n != got for n, got in zip(lens, first, strict=True)):
        raise Error(f"input {name!r} must have shape {list(lens)}, not {list(array.shape)}")
    return parts


def lens_of(run: RunInputs) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in run.items()}


def gram_matrices(
    source: ModelFile, activations: Iterable[Activation], runs: Sequence[RunInputs], options: ImportOptions
) -> dict[Activation, Array]:
    """Computes each activation's Gram matrix: the sum of `x' x` over every row `x` that multiplies the weights."""
    grams = {activation: np.zeros((activation.depth,) * 2) for activation in activations}
    names = list(dict.fromkeys(activation.name for activation in grams))
    for tensors in _observe(source, names, runs, options):
        for activation, gram in grams.items():
            rows = np.moveaxis(tensors[activation.name], activation.axis, -1).reshape(-1, activation.depth)
            if not np.isfinite(rows).all():
                raise Error(f"the calibration inputs make {quoted(activation.name)} NaN or infinite")
            rows = rows.astype(np.float32, copy=False)
            gram += rows.T @ rows
    return grams


def _observe(
    source: ModelFile, names: list[str], runs: Sequence[RunInputs], options: ImportOptions
) -> Iterator[RunInputs]:
    """Yields the tensors `names` of each run. The model is compiled for the CPU once for each set of input shapes."""
    probe = replace(source, outputs=names)
    for lens, alike in groupby(sorted(runs, key=lambda run: list(lens_of(run).values())), lens_of):
        model = Model(probe, replace(options, map_input_dims=lens))
        runner = compile_source(from_model(model), get_target("cpu"), fast_math=True)
        for run in alike:
            yield {name: output.array for name, output in zip(names, runner.run(run), strict=True)}
