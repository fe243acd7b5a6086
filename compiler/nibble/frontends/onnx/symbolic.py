"""Imports a model as one graph for all the lengths in its ranges, and for all that its data decides."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

from nibble.builders.symbolic_folding import SymbolicFolder
from nibble.frontends.onnx.main_graph import MainGraph
from nibble.frontends.onnx.options import Dims, ImportOptions, Range
from nibble.frontends.onnx.report import Refusal
from nibble.frontends.onnx.source import ModelFile
from nibble.graph import Module
from nibble_runtime.shapes import given_symbols
from nibble_runtime.sizes import (
    Condition,
    Length,
    NeedsValue,
    identifier_for,
    proved,
    substituted,
    symbols_in,
)

Lens = Mapping[str, tuple[Length, ...]]


def symbolic_graph(file: ModelFile, options: ImportOptions, dims: Dims) -> Module:
    """The graph for inputs of `dims`. Raises `NeedsValue`, with the node and the reason, if there is no such graph."""
    declared = lens = symbolic_lens(dims)
    if hidden := {x.name for x in symbols_in(list(lens.values()))} - given_symbols(list(lens.values())):
        raise NeedsValue(f"symbol {min(hidden)}: no axis of an input gives its value")
    while True:
        axes = [length for each in lens.values() for length in each]
        folder = SymbolicFolder(dict.fromkeys(x for n in axes for x in sorted(symbols_in(n), key=str)))
        _require_ranges(folder, dims, declared, lens)
        try:
            module = MainGraph(
                file, replace(options, map_input_dims={**options.map_input_dims, **lens}), folder
            ).build()
        except Refusal as refusal:
            if not folder.unifier.solved:
                raise NeedsValue(str(refusal.report.problems[0])) from refusal
        if not folder.unifier.solved:
            assert module, "a symbolic folder waits for no input"
            return module
        lens = {name: substituted(each, folder.unifier.solved) for name, each in lens.items()}


def symbolic_lens(dims: Dims) -> Lens:
    """A symbol for each range. Axes share one if they have the same name and range."""
    lengths: dict[object, Length] = {}
    stated = [n.length for each in dims.values() for n in each or () if isinstance(n, Range)]
    taken = {symbol.name for symbol in symbols_in(stated)}

    def length(n: int | Range, unnamed: str) -> Length:
        if not isinstance(n, Range):
            return n
        if n.length is not None:
            return n.length
        if (key := n if n.name else unnamed) not in lengths:
            taken.add(name := next(x for x in _spellings(n.name or unnamed) if x not in taken))
            lengths[key] = n.symbol(name).size
        return lengths[key]

    if ranks := [name for name, each in dims.items() if each is None]:
        raise NeedsValue(f"input {ranks[0]!r}: the model does not say how many axes it has")
    return {
        name: tuple(length(n, f"{name}_d{axis}") for axis, n in enumerate(each or ())) for name, each in dims.items()
    }


def _spellings(name: str) -> Iterator[str]:
    word = identifier_for(name)
    yield from () if word in ("min", "max") else [word]
    yield from (f"{word}_{number}" for number in count(2))


def _require_ranges(folder: SymbolicFolder, dims: Dims, declared: Lens, lens: Lens) -> None:
    """Keeps the range of an axis whose own symbol has been replaced."""
    for name, each in dims.items():
        for axis, (span, own, length) in enumerate(zip(each or (), declared[name], lens[name], strict=True)):
            if isinstance(span, Range) and own != length:
                message = f"axis {axis} of input {name!r} must have a length from {span.min} to {span.max}"
                for slack in (length - span.min, span.max - length):
                    if not proved(slack >= 0):
                        folder.require(Condition(slack), message)
