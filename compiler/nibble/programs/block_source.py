"""Makes a source to compile from a module of MIGraphX's instructions."""

from collections.abc import Mapping

from nibble.builders.folding import Evaluate, Folder
from nibble.frontends.migraphx.blocks import InstructionBlock
from nibble.graph import Array, Module
from nibble.graph.module import numbered_outputs
from nibble.programs.sources import Dependent, Fixed, Source


def source_of(main: InstructionBlock) -> Source:
    return Dependent(_Replayed(main)) if main.waits_for else Fixed(main.graph())


class _Replayed:
    refusal = None

    def __init__(self, main: InstructionBlock) -> None:
        self._main, self.deciding = main, main.waits_for
        self.inputs = {name: value.shape for name, value in main.inputs.items()}
        self.output_names = main.output_names or numbered_outputs(main.output_count)

    def halves(self) -> None:
        return None

    def module(self, known: Mapping[str, Array] = {}, evaluate: Evaluate | None = None) -> Module:
        graph = self._main.graph(folder := Folder(known, evaluate))
        self.deciding |= folder.consulted
        return graph
