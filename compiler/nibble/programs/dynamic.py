"""A model whose inputs take their lengths from each run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nibble.frontends.onnx.options import ImportOptions, Range
from nibble.graph import Array, ElementType, Module, Shape
from nibble.programs.dimensions import Dims
from nibble.programs.sources import Source, from_model
from nibble_runtime.errors import Error

if TYPE_CHECKING:
    from nibble.frontends.onnx.model import Model
    from nibble.frontends.onnx.source import ModelFile

Lengths = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Dynamic(Source):
    file: ModelFile
    options: ImportOptions
    dims: Dims
    changes: tuple[Callable[[Module], Module], ...] = ()
    """Transformations that are applied to the graph at each shape."""

    def graph(self) -> Module:
        raise Error(f"the model has no one graph, as {self}; give fixed lengths, or compile it first")

    def transformed(self, change: Callable[[Module], Module]) -> Dynamic:
        return replace(self, changes=(*self.changes, change))

    def check(self) -> None:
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
        return self.example.inputs

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.example.output_names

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
        return tuple(map(chosen.get, dims, self.inputs[name].lens)) if dims else ()

    @cached_property
    def ranges(self) -> list[Range]:
        """The distinct ranges, the batch first: the one with optimal lengths, or else the one on a first axis."""
        placed = [(axis, n) for dims in self.dims.values() for axis, n in enumerate(dims or ()) if isinstance(n, Range)]
        return list(dict.fromkeys(n for _, n in sorted(placed, key=lambda item: (not item[1].optimals, item[0]))))

    @cached_property
    def batch_axes(self) -> dict[str, int | None]:
        return {
            name: dims.index(self.ranges[0]) if dims and self.ranges and self.ranges[0] in dims else None
            for name, dims in self.dims.items()
        }

    def batch_size(self, lens: Lengths) -> int | None:
        """The batch size of inputs with these lengths, or None unless they agree on one."""
        sizes = {lens[name][axis] for name, axis in self.batch_axes.items() if axis is not None}
        return sizes.pop() if len(sizes) == 1 else None

    def with_batch(self, lens: Lengths, size: int) -> Lengths:
        return {
            name: tuple(size if axis == self.batch_axes[name] else n for axis, n in enumerate(lens[name]))
            for name in self.dims
        }


def _between(least: tuple[int, ...], most: tuple[int, ...]) -> list[int | Range]:
    if len(least) != len(most):
        return list(most)
    return [Range(min(m, n), max(m, n)) for m, n in zip(least, most, strict=True)]


def _check_fit(name: str, lens: tuple[int, ...], dims: tuple[int | Range, ...]) -> None:
    ranges = [n if isinstance(n, Range) else Range(n, n) for n in dims]
    if len(lens) != len(dims) or not all(r.min <= n <= r.max for n, r in zip(lens, ranges, strict=True)):
        raise Error(f"input {name!r} must have shape [{', '.join(map(str, dims))}], not {list(lens)}")
