"""ONNX's standard backend interface. The environment variable `NIBBLE_TARGET` picks the target."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from nibble.frontends.onnx.model import ImportOptions, load
from nibble.frontends.onnx.report import ImportReport, Refusal
from nibble.frontends.onnx.source import true_inputs
from nibble.frontends.onnx.types import CARRIERS, numpy_type
from nibble.graph import Array
from nibble.onnx.check import check
from nibble.programs.dispatch import compile_source
from nibble.programs.runners import Runner
from nibble.programs.sources import from_model
from nibble.targets import Target, default_target, get_target
from nibble_runtime.errors import Error

__all__ = ["NibbleBackend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(BackendRep):
    """A model that is imported and compiled for each set of input lengths that it meets."""

    def __init__(self, model: ModelProto, target: Target) -> None:
        self._model, self._target = model, target
        self._inputs = {value.name: value for value in true_inputs(model.graph)}
        self._runners: dict[tuple[tuple[int, ...], ...], Runner] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs the model on a dict by name, a list in the model's order, or a single array."""
        arrays = {name: _to_carrier(np.asarray(array), self._inputs.get(name)) for name, array in self._named(inputs)}
        outputs = self._runner(arrays).run(arrays)
        declared = self._model.graph.output
        results = (_from_carrier(output.array, value) for output, value in zip(outputs, declared, strict=True))
        return namedtupledict("Outputs", [output.name for output in outputs])(*results)

    def _named(self, inputs: Any) -> Iterable[tuple[str, Any]]:
        if isinstance(inputs, Mapping):
            return inputs.items()
        listed = inputs if isinstance(inputs, Sequence) else [inputs]
        if len(listed) != len(self._inputs):
            raise Error(f"the model takes {len(self._inputs)} inputs, not {len(listed)}")
        return zip(self._inputs, listed, strict=True)

    def _runner(self, arrays: Mapping[str, Array]) -> Runner:
        dims = {name: arrays[name].shape for name in self._inputs if name in arrays}
        if (key := tuple(dims.values())) not in self._runners:
            model = load(self._model, ImportOptions(map_input_dims=dims))
            self._runners[key] = compile_source(from_model(model), self._target, fast_math=True)
        return self._runners[key]


class NibbleBackend(Backend):
    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device) and _obstacles(model).ok

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if (report := _obstacles(model)).problems:
            raise Refusal(report)
        name = os.environ.get("NIBBLE_TARGET")
        return PreparedModel(model, get_target(name) if name else default_target())

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        graph = helper.make_graph([node], "node", declared, [ValueInfoProto(name=name) for name in node.output if name])
        opset = helper.make_opsetid("", kwargs.get("opset_version", defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether `device` is the CPU: inputs and outputs are in the host's memory, whatever the target."""
        return device.partition(":")[0] == "CPU"


is_compatible = NibbleBackend.is_compatible
prepare = NibbleBackend.prepare
run_model = NibbleBackend.run_model
run_node = NibbleBackend.run_node
supports_device = NibbleBackend.supports_device


def _obstacles(model: ModelProto) -> ImportReport:
    """The report of the problems that stop the model whatever the lengths of its inputs."""
    report = check(model)
    return replace(report, problems=tuple(problem for problem in report.problems if problem.kind != "node"))


def _to_carrier(array: Array, declared: ValueInfoProto | None) -> Array:
    code = declared.type.tensor_type.elem_type if declared else 0
    return array.astype(np.float32).astype(CARRIERS[code].dtype) if code in CARRIERS else array


def _from_carrier(array: Array, declared: ValueInfoProto) -> Array:
    code = declared.type.tensor_type.elem_type
    return array.astype(np.float32).astype(numpy_type(code)) if code in CARRIERS else array
