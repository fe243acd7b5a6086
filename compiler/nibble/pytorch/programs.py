"""Runs a part of a graph as a program, which is compiled for the weights that it is called with."""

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
"""A weight that changes more often than this becomes an input, which is slower to multiply by but needs no packing."""


@dataclass(frozen=True)
class CompiledPart:
    constants: dict[int, Fingerprint | None]
    """What the inputs at these places held when they were compiled in."""
    runner: Reference | Native | None
    """None if PyTorch is to do the work."""


@dataclass
class Instance:
    """One set of weights, such as those of one layer among several of a class."""

    watchers: list[weakref.ref[Tensor]]
    changes: Counter[int] = field(default_factory=Counter)
    program: CompiledPart | None = None


class Part:
    def __init__(
        self, graph: fx.Graph, weights: Sequence[int], device: torch.device, settings: BackendSettings
    ) -> None:
        self.module = fx.GraphModule(torch.nn.Module(), graph)
        self.weights, self.device, self.settings = weights, device, settings
        self.orders = [memory_order(node.meta["val"]) for node in graph.find_nodes(op="placeholder")]
        results = [node.meta["val"] for node in graph.output_node().all_input_nodes]
        self.layouts = [(tuple(x.shape), dense_strides(x)) for x in results]
        self._instances: dict[tuple[int, ...], Instance] = {}
        self._lock = Lock()

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        with self._lock:
            program = self._program(inputs)
        if program.runner is None:
            return self.module(*inputs)
        given = {
            f"x{place}": x.detach().permute(self.orders[place]).contiguous()
            for place, x in enumerate(inputs)
            if place not in program.constants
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

    def _program(self, inputs: Sequence[Tensor]) -> CompiledPart:
        instance = self._instance([inputs[place] for place in self.weights])
        if instance.program:
            watched = {} if self.settings.frozen else instance.program.constants
            if not (changed := [place for place, old in watched.items() if fingerprint(inputs[place]) != old]):
                return instance.program
            instance.changes.update(changed)
        instance.program = None  # Frees the old constants first.
        instance.program = self._compile({i: inputs[i] for i in self.weights if instance.changes[i] <= MOST_CHANGES})
        return instance.program

    def _instance(self, weights: list[Tensor]) -> Instance:
        """It goes when any of its weights does."""
        key, instances = tuple(map(id, weights)), self._instances
        if key not in instances:
            instances[key] = Instance([weakref.ref(x, lambda _: instances.pop(key, None)) for x in weights])
        return instances[key]

    def _compile(self, constants: dict[int, Tensor]) -> CompiledPart:
        settings = self.settings
        fingerprints = {place: None if settings.frozen else fingerprint(x) for place, x in constants.items()}
        arrays = {place: to_array(x.detach().to("cpu", copy=True)) for place, x in constants.items()}
        try:
            module = translate(self.module.graph, arrays)
            runner = compile_graph(module, settings.target_for(self.device), settings.fast_math)
        except Error as error:
            settings.report._warn("a program", str(error))
            return CompiledPart({}, None)
        settings.report.programs += 1
        return CompiledPart(fingerprints, None if settings.compile_only else runner)
