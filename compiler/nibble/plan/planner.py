"""Makes the plan of a fused graph, for models and MLIR functions alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nibble.graph import ElementType, Module, Shape, Value, ops
from nibble.passes.decompose import inline_kernel
from nibble.passes.rewriting import rewrite
from nibble.plan.calling_convention import MlirFunction, function_kernel, symbol_for
from nibble.plan.ir import Constant, Plan, Port, Step, Temporary, unused_name
from nibble.plan.kernels import KernelSource
from nibble.plan.launches import GraphLaunch, launches_of
from nibble.plan.memory import plan_arena
from nibble.targets import Machine
from nibble_runtime.errors import Error


@dataclass(frozen=True, eq=False)
class PlannedGraph:
    """A fused graph with its plan, which has a step for each of `launches`."""

    fused: Module
    launches: list[GraphLaunch]
    plan: Plan
    kernels: dict[str, KernelSource]
    """The kernels, by their names in the plan. Equal layers share a kernel, which has the name of the first."""


def plan_graph(module: Module, fused: Module, target: Machine, debug: bool = False) -> PlannedGraph:
    """Plans `fused`, which was made from `module`. With `debug`, each kernel carries the names of its nodes."""
    launches = launches_of(fused)
    _check_sizes(launches, target)
    names: dict[str, str] = {}  # By structure.
    kernels: dict[str, KernelSource] = {}
    buffers, steps = _Buffers(module, fused), []
    for launch in launches:
        source = function_kernel(module, launch) if isinstance(module, MlirFunction) else KernelSource.of(launch)
        source = replace(source, debug=debug)
        if source.structure not in names:
            name = names[source.structure] = unused_name(symbol_for(source.module.name, target), kernels)
            kernels[name] = source.named(name)
        reads, writes = tuple(map(buffers.read, launch.inputs)), tuple(map(buffers.written, launch.results))
        steps.append(Step(names[source.structure], reads, writes, launch.nodes))
    constants, temporaries = tuple(buffers.constants), tuple(buffers.temporaries)
    plan = Plan(fused.name, buffers.inputs, buffers.outputs, constants, temporaries, tuple(steps))
    return PlannedGraph(fused, launches, plan_arena(plan), kernels)


class _Buffers:
    """Gives each value of a fused graph its buffer, and answers with the buffer's name."""

    def __init__(self, module: Module, fused: Module) -> None:
        self.names: dict[Value, str] = {}
        self.taken: set[str] = set()
        self.constants: list[Constant] = []
        self.temporaries: list[Temporary] = []
        limits = _index_limits(module)
        self.inputs = tuple(
            Port(self._name(x, label), x.shape, label, limits.get(x)) for label, x in module.named_parameters.items()
        )
        # A function's output keeps the lengths of its type, though an axis of stride 0 is stored once.
        self.outputs = tuple(
            Port(self._name(y, label), Shape(y.type, declared.lens, y.shape.strides), label)
            for label, y, declared in zip(module.output_labels, fused.outputs, module.outputs, strict=True)
        )

    def _name(self, value: Value, wanted: str) -> str:
        name = self.names[value] = unused_name(wanted, self.taken)
        self.taken.add(name)
        return name

    def read(self, value: Value) -> str:
        """The buffer of an operand. One that no launch has written is a literal, or else has no elements."""
        if value not in self.names:
            data = value.op.data if isinstance(value.op, ops.Literal) else np.empty(value.lens, value.type.dtype)
            self.constants.append(Constant(self._name(value, f"c{len(self.constants)}"), value.shape, data))
        return self.names[value]

    def written(self, value: Value) -> str:
        if value not in self.names:
            self.temporaries.append(Temporary(self._name(value, f"t{len(self.temporaries)}"), value.shape))
        return self.names[value]


def _check_sizes(launches: Sequence[GraphLaunch], target: Machine) -> None:
    """Refuses tensors past the index type. It counts elements, so one of f32 may reach 8 GiB on a GPU."""
    most = (1 << target.index_bits - 1) - 1
    for launch in launches:
        for value in (*launch.inputs, *launch.results):
            if value.shape.span > most:
                name = _description(value, launch.results[0])
                raise Error(f"{name} has {value.shape.span} elements; on {target} the limit is {most}")


def _description(value: Value, user: Value) -> str:
    if isinstance(value.op, ops.Parameter):
        return f"input {value.op.parameter!r}"
    origin, role = value.origin or user.origin, "a constant" if isinstance(value.op, ops.Literal) else "the result"
    return f"{role} of node {origin!r}" if origin else f"{role} of shape {value.shape}"


def _index_limits(module: Module) -> dict[Value, int]:
    """For each input that is wholly used to index a table, the table's length. A kernel cannot report a bad index."""
    if any(isinstance(value.op, ops.KernelCall) for value in module.values):
        module = rewrite(module, inline_kernel)
    limits: dict[Value, int] = {}
    for value in module.values:
        match value:
            case Value(ops.Gather(axis), [table, indices]):
                while isinstance(indices.op, ops.Bijection) or _is_widening(indices):
                    [indices] = indices.inputs
                limits[indices] = min(table.lens[axis], limits.get(indices, table.lens[axis]))
    return limits


def _is_widening(value: Value) -> bool:
    return isinstance(value.op, ops.Convert) and value.type is ElementType.I64 and value.inputs[0].type.is_integer
