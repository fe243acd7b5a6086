"""Runs a partition of a graph as a program, which is compiled for the weights that it is called with."""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Lock

import torch
from torch import Tensor, fx

from nibble.frontends.aten.tensors import dense_strides, from_array, memory_order, to_array
from nibble.frontends.aten.translation import translate
from nibble.programs.runners import Native, Reference, compile_graph
from nibble.pytorch.settings import BackendSettings, gpu_behind
from nibble.pytorch.weights import Fingerprint, fingerprint
from nibble_runtime.devices.gpu import GpuDevice
from nibble_runtime.errors import Error
from nibble_runtime.executable import LEAST_ALIGNMENT

MOST_CHANGES = 3
"""How often a weight may change before it becomes an input, which is slower to multiply by but needs no packing."""


@dataclass(frozen=True)
class CompiledPartition:
    constants: dict[int, Fingerprint | None]
    """The fingerprint of each input that was compiled in, by its position."""
    runner: Reference | Native | None
    """What runs the program, or None if PyTorch is to do the work."""


@dataclass
class WeightSet:
    """One set of weights, such as those of one layer among several of a class."""

    watchers: list[weakref.ref[Tensor]]
    changes: Counter[int] = field(default_factory=Counter)
    program: CompiledPartition | None = None


class Partition:
    def __init__(
        self, graph: fx.Graph, weights: Sequence[int], device: torch.device, settings: BackendSettings
    ) -> None:
        self.module = fx.GraphModule(torch.nn.Module(), graph)
        self.weights, self.device, self.settings = weights, device, settings
        self.orders = [memory_order(node.meta["val"]) for node in graph.find_nodes(op="placeholder")]
        results = [node.meta["val"] for node in graph.output_node().all_input_nodes]
        self.layouts = [(tuple(x.shape), dense_strides(x)) for x in results]
        self._weight_sets: dict[tuple[int, ...], WeightSet] = {}
        self._lock = Lock()

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        with self._lock:
            program = self._program(inputs)
        if program.runner is None:
            return self.module(*inputs)
        given = {
            f"x{position}": x.detach().permute(self.orders[position]).contiguous()
            for position, x in enumerate(inputs)
            if position not in program.constants
        }
        outputs = self._launch(program.runner, given)
        for valid in outputs[len(self.layouts) :]:
            if valid.is_cuda:
                torch._assert_async(valid, "an index is out of range, or an integer is divided by zero")
            elif not valid:
                return self.module(*inputs)  # For PyTorch to raise its own error.
        return [x.as_strided_(*layout) for x, layout in zip(outputs, self.layouts, strict=False)]

    def _launch(self, runner: Reference | Native, given: dict[str, Tensor]) -> list[Tensor]:
        if isinstance(runner, Native) and self._shares_gpu(runner):
            aligned = {name: x.clone() if x.data_ptr() % LEAST_ALIGNMENT else x for name, x in given.items()}
            with torch.cuda.device(self.device):
                stream = torch.cuda.current_stream().cuda_stream
                return [torch.from_dlpack(output) for output in runner.session.run_async(aligned, stream)]
        outputs = runner.run({name: to_array(x) for name, x in given.items()})
        return [from_array(output.array).to(self.device) for output in outputs]

    def _shares_gpu(self, runner: Native) -> bool:
        """Whether the program runs on the GPU that holds the tensors."""
        loaded = runner.session.device
        return isinstance(loaded, GpuDevice) and loaded.driver.gpu == gpu_behind(self.device)

    def _program(self, inputs: Sequence[Tensor]) -> CompiledPartition:
        weight_set = self._weight_set([inputs[position] for position in self.weights])
        if weight_set.program:
            watched = {} if self.settings.frozen else weight_set.program.constants
            if not (changed := [position for position, old in watched.items() if fingerprint(inputs[position]) != old]):
                return weight_set.program
            weight_set.changes.update(changed)
        weight_set.program = None  # Frees the old constants first.
        steady = {i: inputs[i] for i in self.weights if weight_set.changes[i] <= MOST_CHANGES}
        weight_set.program = self._compile(steady)
        return weight_set.program

    def _weight_set(self, weights: list[Tensor]) -> WeightSet:
        """The record for these weights, which is dropped when any of them is freed."""
        key, weight_sets = tuple(map(id, weights)), self._weight_sets
        if key not in weight_sets:
            weight_sets[key] = WeightSet([weakref.ref(x, lambda _: weight_sets.pop(key, None)) for x in weights])
        return weight_sets[key]

    def _compile(self, constants: dict[int, Tensor]) -> CompiledPartition:
        settings = self.settings
        fingerprints = {position: None if settings.frozen else fingerprint(x) for position, x in constants.items()}
        arrays = {position: to_array(x.detach().to("cpu", copy=True)) for position, x in constants.items()}
        try:
            module = translate(self.module.graph, arrays)
            runner = compile_graph(module, settings.target_for(self.device), settings.fast_math)
        except Error as error:
            settings.report._warn("a program", str(error))
            return CompiledPartition({}, None)
        settings.report.programs += 1
        return CompiledPartition(fingerprints, None if settings.compile_only else runner)
