"""A model whose inputs take their lengths from each run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nibble.frontends.onnx.options import Dims, ImportOptions, Range
from nibble.graph import Array, ElementType, Module, Shape
from nibble.programs.sources import Fixed, Source, Varying, from_model
from nibble_runtime.errors import Error

if TYPE_CHECKING:
    from nibble.frontends.onnx.model import Model
    from nibble.frontends.onnx.source import ModelFile

Lengths = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Dynamic(Varying):
    file: ModelFile
    options: ImportOptions
    dims: Dims
    changes: tuple[Callable[[Module], Module], ...] = ()
    """Transformations that are applied to the graph at each shape."""

    def symbolic(self) -> Module:
        from nibble.frontends.onnx.symbolic import symbolic_graph

        graph = symbolic_graph(self.file, self.options, self.dims)
        for change in self.changes:
            graph = change(graph)
        return graph

    def transformed(self, change: Callable[[Module], Module]) -> Dynamic:
        return replace(self, changes=(*self.changes, change))

    def check(self) -> None:
        if self.obstacle:
            _ = self.example

    def __str__(self) -> str:
        names = [name for name, dims in self.dims.items() if dims is None or any(isinstance(n, Range) for n in dims)]
        return f"input {', '.join(map(repr, names))} may have several shapes"

    @cached_property
    def example(self) -> Model:
        """The model at typical lengths, or if those are too much for it, at the least."""
        with suppress(Error):
            return self.model(self.lens(lambda n: max(n.optimals, default=n.max)))
        return self.model(self.lens(lambda n: min(n.optimals, default=max(n.min, 1))))

    @property
    def inputs(self) -> Mapping[str, Shape]:
        return self.example.inputs if self.obstacle else Fixed(self.graph()).inputs

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.example.output_names if self.obstacle else self.graph().output_labels

    def admits(self, inputs: Mapping[str, object]) -> bool:
        return self.admits_lens({name: np.asarray(x).shape for name, x in inputs.items()})

    def admits_lens(self, lens: Lengths) -> bool:
        """Whether the options allow these lengths although the graph does not, as unifying has narrowed it."""
        fitted = self.inputs_at(lens)
        if not lens.keys() <= self.dims.keys() or all(fitted[name].lens == each for name, each in lens.items()):
            return False
        try:
            for name, each in lens.items():
                _check_fit(name, each, self.dims[name] or ())
        except Error:
            return False
        return True

    def output_dims(self) -> list[tuple[ElementType, list[int | Range]]]:
        """Each output's type, and the lengths that it has between the least inputs and the largest."""
        least, most = (self.at(self.lens(end)).graph().outputs for end in (lambda n: max(n.min, 1), lambda n: n.max))
        return [(y.type, _between(x.lens, y.lens)) for x, y in zip(least, most, strict=True)]

    def graph_for(self, inputs: Mapping[str, Array]) -> Module:
        return self.at(self.lens_of(inputs)).graph_for(inputs)

    def model(self, lens: Lengths) -> Model:
        from nibble.frontends.onnx.model import Model

        model = Model(self.file, replace(self.options, map_input_dims={**self.options.map_input_dims, **lens}))
        if model.refusal:
            raise model.refusal
        return model

    def at(self, lens: Lengths) -> Source:
        source = from_model(self.model(lens))
        for change in self.changes:
            source = source.transformed(change)
        return source

    def lens(self, choose: Callable[[Range], int]) -> Lengths:
        return {
            name: tuple(choose(n) if isinstance(n, Range) else n for n in dims or ())
            for name, dims in self.dims.items()
        }

    def lens_of(self, inputs: Mapping[str, Any]) -> Lengths:
        return self.completed({name: tuple(np.shape(array)) for name, array in inputs.items()})

    def completed(self, given: Lengths) -> Lengths:
        """Completes `given` with lengths for the other inputs, which follow the given ones, or else the example."""
        chosen: dict[int | Range, int] = {}
        for name, dims in self.dims.items():
            if name in given and dims:
                _check_fit(name, given[name], dims)
                chosen |= zip(dims, given[name], strict=True)
        return {
            name: given[name] if name in given and dims != () else self._following(name, chosen)
            for name, dims in self.dims.items()
        }

    def _following(self, name: str, chosen: Mapping[int | Range, int]) -> tuple[int, ...]:
        dims = self.dims[name]
        return tuple(map(chosen.get, dims, self.example.inputs[name].lens)) if dims else ()

    @cached_property
    def ranges(self) -> list[Range]:
        return list(dict.fromkeys(n for dims in self.dims.values() for n in dims or () if isinstance(n, Range)))


def _between(least: tuple[int, ...], most: tuple[int, ...]) -> list[int | Range]:
    if len(least) != len(most):
        return list(most)
    return [Range(min(m, n), max(m, n)) for m, n in zip(least, most, strict=True)]


def _check_fit(name: str, lens: tuple[int, ...], dims: tuple[int | Range, ...]) -> None:
    if len(lens) != len(dims) or any(n != wanted for n, wanted in zip(lens, dims, strict=True) if type(wanted) is int):
        raise Error(f"input {name!r} must have shape [{', '.join(map(str, dims))}], not {list(lens)}")
    for axis, (n, span) in enumerate(zip(lens, dims, strict=True)):
        if isinstance(span, Range) and not span.min <= n <= span.max:
            raise Error(f"input {name!r} has length {n} on axis {axis}, which is outside its range, {span}")
