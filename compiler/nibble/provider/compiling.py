"""The provider of one session: it turns partitions into programs, and programs into context nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeGuard

from onnx import NodeProto, ValueInfoProto

from nibble.compilation import cache
from nibble.frontends.onnx.options import ImportOptions, Range
from nibble.frontends.onnx.source import declared_lens, read, without_weights
from nibble.frontends.onnx.tensors import TensorReader
from nibble.graph import Array
from nibble.programs import context
from nibble.programs.dispatch import compile_source
from nibble.programs.documents import to_saved
from nibble.programs.dynamic import Dynamic
from nibble.programs.opening import open_model
from nibble.programs.runners import Runner, load_executables
from nibble.programs.sources import Source, Varying
from nibble.provider.graphs import OrtGraph, OrtNode
from nibble.provider.ranks import ByRank
from nibble.provider.settings import BATCHES_VARIABLE, MAX_BATCH_VARIABLE, ProviderSettings, read_settings
from nibble.targets import REFERENCE, default_target
from nibble_runtime import selection
from nibble_runtime.errors import Error

_WAYS_FORWARD = (
    "fix its inputs with SessionOptions.add_free_dimension_override_by_name, "
    f"or leave just the batch open with {MAX_BATCH_VARIABLE} or {BATCHES_VARIABLE}"
)


@dataclass(frozen=True)
class FusedNode:
    """A compiled partition. `inputs` and `outputs` are in the order in which ONNX Runtime passes them."""

    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    runner: Runner
    cache: cache.CacheSettings

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        with cache.using(self.cache):  # A run that the program cannot take compiles.
            results = self.runner.run(dict(zip(self.inputs, arrays, strict=True)))
        by_name = {result.name: result.array for result in results}
        return [by_name[name] for name in self.outputs]


@dataclass
class Provider:
    configuration: Mapping[str, str]
    model_inputs: list[ValueInfoProto] = field(default_factory=list)
    model_outputs: list[str] = field(default_factory=list)

    @cached_property
    def settings(self) -> ProviderSettings:
        """The settings, parsed only when compiling: on an earlier error, ONNX Runtime would drop the provider."""
        return read_settings(self.configuration)

    @property
    def _options(self) -> ImportOptions:
        return ImportOptions(
            default_range=Range(), named_ranges=self.settings.ranges, batch_sizes=self.settings.batch_sizes
        )

    def compile(self, graphs: Sequence[OrtGraph], fused: Sequence[OrtNode]) -> tuple[list[FusedNode], list[NodeProto]]:
        """Compiles a partition for each graph, and if the session asks for them, a context node for each."""
        model_path = graphs[0].model_path
        self._check_ranges()
        contents = list(map(self._read, graphs, fused))
        if self.settings.writes_context:
            self._check_context(contents, model_path)
        with cache.using(self.settings.cache):
            partitions = [
                FusedNode(node.name, node.inputs, node.outputs, self._runner(content, model_path), self.settings.cache)
                for node, content in zip(fused, contents, strict=True)
            ]
            return partitions, self._context_nodes(partitions, model_path) if self.settings.writes_context else []

    def _check_ranges(self) -> None:
        names = {n for value in self.model_inputs for n in declared_lens(value) or () if n and isinstance(n, str)}
        if unknown := sorted(self.settings.ranges.keys() - names):
            listed = ", ".join(map(repr, sorted(names))) or "none"
            raise Error(f"dim_params: no input has a dimension {unknown[0]!r}; the open ones are {listed}")

    def _read(self, graph: OrtGraph, fused: OrtNode) -> Source | NodeProto:
        if context.is_context(first := graph.nodes[0].proto):
            return first
        positions = {name: position for position, name in enumerate(self.model_outputs)}
        outputs = sorted(fused.outputs, key=lambda name: positions.get(name, len(positions)))
        model = without_weights(graph.model(graph.nodes, outputs), tensors := TensorReader(None))
        file = replace(read(model, self._options), name=str(graph.model_path or fused.name), tensors=tensors)
        if isinstance(source := open_model(file, self._options), Dynamic):
            tensors.spill()  # The model is kept, but only for a run that its program cannot take.
        return source

    def _runner(self, content: Source | NodeProto, model_path: Path | None) -> Runner:
        target, device = self.settings.target, self.settings.device
        if isinstance(content, NodeProto):
            path = model_path or self.settings.context_path
            executables = context.load_node(content, path and path.absolute().parent)
            return load_executables(selection.for_target(executables, str(target) if target else None, device), device)
        compile = partial(compile_source, target=target or default_target(device), fast_math=True)
        runner = ByRank(content, compile) if _lacks_ranks(content) else compile(content)
        if isinstance(content, Dynamic):
            content.file.tensors.evict()
        return runner

    def _check_context(self, contents: Sequence[Source | NodeProto], model_path: Path | None) -> None:
        for source in contents:
            has_batches = self.settings.batch_sizes and not _lacks_ranks(source)
            if isinstance(source, Varying) and source.obstacle and not has_batches:
                reason = f"{source}, and it is not symbolic: {source.obstacle}"
                raise Error(f"the model cannot be an EPContext: {reason}; {_WAYS_FORWARD}")
        if self.settings.target is REFERENCE:
            raise Error("an EPContext holds machine code, which target ref does not have")
        if not (self.settings.embeds or self.settings.context_path or model_path):
            raise Error("a model given as bytes has no folder to save its context in; set ep.context_file_path")

    def _context_nodes(self, partitions: Sequence[FusedNode], model_path: Path | None) -> list[NodeProto]:
        beside = None if self.settings.embeds else self.settings.context_path or model_path
        programs = [to_saved(partition.runner) for partition in partitions]  # All may still fail, so none is written.
        return [context.context_node(p.executables, x.name, beside) for p, x in zip(programs, partitions, strict=True)]


def _lacks_ranks(source: Source | NodeProto) -> TypeGuard[Dynamic]:
    return isinstance(source, Dynamic) and None in source.dims.values()
