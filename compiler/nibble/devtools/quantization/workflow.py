"""Quantisation from start to finish: choose layers, calibrate, round, rewrite the graph and report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto

from nibble.devtools.quantization import calibration, files, onnx_writer, rounding
from nibble.devtools.quantization.gptq import gptq
from nibble.devtools.quantization.layers import Layer, Weights, choose_layers
from nibble.devtools.quantization.recipe import Method, Recipe
from nibble.devtools.quantization.report import LayerReport, Outcome, QuantizationReport, native_nodes, relative_error
from nibble.frontends.onnx.model import Model
from nibble.frontends.onnx.options import ImportOptions
from nibble.frontends.onnx.source import ModelFile, read
from nibble.graph import Array
from nibble.targets import Target

Progress = Callable[[Sequence[list[Layer]]], Iterable[list[Layer]]]
"""A progress bar: it wraps the list of layers to round, which is the slow part of the work."""


@dataclass(frozen=True)
class Quantized:
    model: ModelProto
    report: QuantizationReport

    def save(self, path: str | Path) -> None:
        files.save(self.model, Path(path))


def quantize(
    source: ModelFile,
    recipe: Recipe,
    batches: Sequence[Mapping[str, ArrayLike]],
    target: Target,
    options: ImportOptions,
    progress: Progress = iter,
) -> Quantized:
    runs = calibration.split_into_runs(source, batches)
    if runs:
        options = replace(options, map_input_dims={**calibration.lens_of(runs[0]), **options.map_input_dims})
    if refusal := Model(source, options).refusal:  # From here on, the model is known to be well formed.
        raise refusal

    model = files.working_copy(source)
    bytes_before = files.stored_bytes(model)
    layers = choose_layers(model.graph, recipe)
    chosen = [layer for layer in layers if not layer.exemption]
    activations = [layer.activation for layer in chosen]
    grams = calibration.gram_matrices(read(model, options), activations, runs, options) if runs else {}

    editor = onnx_writer.Editor(model.graph)
    outcomes: dict[Weights, Outcome] = {}
    for sharers in progress(_by_weights(chosen)):
        gram = np.sum([grams[layer.activation] for layer in sharers], 0) if grams else None
        outcomes[sharers[0].weights] = _replace_weights(editor, sharers, recipe.method, gram)
    if recipe.activations:
        rounded = cache(partial(onnx_writer.rounded_activation, editor, element=recipe.activations))
        for layer in chosen:
            layer.node.input[0] = rounded(layer.activation, layer.weights.type)
    editor.finish()

    native = _native_nodes(model, target, options)
    lines = tuple(_layer_report(layer, outcomes, native) for layer in layers)
    bytes_after = files.stored_bytes(model)
    report = QuantizationReport(recipe, target, lines, tuple(outcomes.values()), bytes_before, bytes_after)
    return Quantized(model, report)


def _by_weights(layers: list[Layer]) -> list[list[Layer]]:
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.weights].append(layer)
    return list(groups.values())


def _replace_weights(editor: onnx_writer.Editor, sharers: list[Layer], method: Method, gram: Array | None) -> Outcome:
    layer = sharers[0]
    matrix = layer.array().reshape(-1, layer.activation.depth)
    rounded = _round(matrix, method, gram)
    operand = onnx_writer.packed_weights(editor, layer, rounded)
    for sharer in sharers:
        sharer.node.input[1] = operand
    values = rounded.values()
    return Outcome(
        values=matrix.size,
        bytes_before=files.tensor_bytes(layer.tensor),
        bytes_after=rounded.packed_bytes,
        weight_error=relative_error(values, matrix),
        output_error=None if gram is None else relative_error(values, matrix, gram),
    )


def _round(matrix: Array, method: Method, gram: Array | None) -> rounding.Rounded:
    if method is Method.GPTQ:
        assert gram is not None
        return gptq(matrix, gram)
    return rounding.floor_rule(matrix) if method is Method.FLOOR else rounding.least_error(matrix)


def _native_nodes(proto: ModelProto, target: Target, options: ImportOptions) -> set[str] | None:
    if not target.multiplies_mx:
        return set()
    model = Model(read(proto, options), options)
    return None if model.deciding else native_nodes(model.module(), target)


def _layer_report(layer: Layer, outcomes: Mapping[Weights, Outcome], native: set[str] | None) -> LayerReport:
    outcome = None if layer.exemption else outcomes[layer.weights]
    is_native = None if native is None else layer.name in native
    return LayerReport(layer.name, layer.weights.name, layer.lens, outcome, layer.exemption, is_native)
