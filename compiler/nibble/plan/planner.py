"""Makes the plan of a fused graph, for models and MLIR functions alike."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from nibble.graph import ElementType, Module, Shape, Value, ops
from nibble.graph.effects import beneath_after
from nibble.passes.decompose import inline_kernel
from nibble.passes.rewriting import rewrite
from nibble.plan.calling_convention import MlirFunction, function_kernel, symbol_for
from nibble.plan.checks import check_plan_symbols
from nibble.plan.conditions import PendingChecks, assumptions_of
from nibble.plan.ir import Constant, Plan, Port, Step, Temporary, unused_name
from nibble.plan.kernels import KernelSource
from nibble.plan.launches import GraphLaunch, work_of
from nibble.plan.memory import plan_arena
from nibble.targets import Machine
from nibble_runtime.control import Action, Check, Control, Measure
from nibble_runtime.errors import Error
from nibble_runtime.shapes import given_symbols
from nibble_runtime.sizes import Symbol, minimum, symbols_in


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
    planner = _Planner(module, fused, target, debug)
    buffers = planner.buffers
    control = planner.control(fused, buffers.given, assumptions_of(module))
    plan = Plan(
        fused.name,
        buffers.inputs,
        buffers.outputs,
        tuple(buffers.constants),
        tuple(buffers.temporaries),
        tuple(planner.steps),
        symbols=_distinct(fused.symbols),
        control=() if all(isinstance(action, int) for action in control) else control,
    )
    check_plan_symbols(
        plan, {name: {x.name for x in kernel.module.symbols} for name, kernel in planner.kernels.items()}
    )
    return PlannedGraph(fused, planner.launches, plan_arena(plan), planner.kernels)


def _distinct(symbols: Set[Symbol]) -> tuple[Symbol, ...]:
    ordered = tuple(sorted(symbols, key=lambda symbol: symbol.key))
    for a, b in pairwise(ordered):
        if a.name == b.name:
            raise Error(f"two different symbols have one name: {a.key} and {b.key}")
    return ordered


class _Planner:
    def __init__(self, module: Module, fused: Module, target: Machine, debug: bool) -> None:
        self.module, self.target, self.debug = module, target, debug
        self.buffers = _Buffers(module, fused)
        self.launches: list[GraphLaunch] = []
        self.steps: list[Step] = []
        self.kernels: dict[str, KernelSource] = {}
        self.names: dict[str, str] = {}  # Of the kernels, by structure.

    def control(self, fused: Module, known: Set[str], assumed: Sequence[Check] = ()) -> Control[str]:
        """The actions that compute `fused`. Each check comes as soon as its symbols have values."""
        work = work_of(fused)
        checks = PendingChecks(fused, [x for x in work if isinstance(x, GraphLaunch)], assumed, self.target)
        known = set(known)
        actions: list[Action[str]] = [*checks.take(known)]
        for item in work:
            if isinstance(item, GraphLaunch):
                actions.append(self._launch(item))
            elif isinstance(op := item.op, ops.Measure):
                actions.append(Measure(op.symbol, self.buffers.read(item.inputs[0]), item.origin))
                known.add(op.symbol.name)
                actions += checks.take(known)
        return (*actions, *checks.take(None))

    def _launch(self, launch: GraphLaunch) -> int:
        module, buffers = self.module, self.buffers
        source = function_kernel(module, launch) if isinstance(module, MlirFunction) else KernelSource.of(launch)
        source = replace(source, debug=self.debug)
        if source.structure not in self.names:
            name = self.names[source.structure] = unused_name(symbol_for(source.module.name, self.target), self.kernels)
            self.kernels[name] = source.named(name)
        reads, writes = tuple(map(buffers.read, launch.inputs)), tuple(map(buffers.written, launch.results))
        self.steps.append(Step(self.names[source.structure], reads, writes, launch.nodes))
        self.launches.append(launch)
        return len(self.steps) - 1


class _Buffers:
    """Gives each value of a fused graph its buffer, and answers with the buffer's name."""

    def __init__(self, module: Module, fused: Module) -> None:
        self.names: dict[Value, str] = {}
        self.taken: set[str] = set()
        self.constants: list[Constant] = []
        self.temporaries: list[Temporary] = []
        self.given = given_symbols([x.lens for x in module.parameters])
        """The symbols that the inputs' shapes decide."""
        limits = {x: n for x, n in _index_limits(module).items() if {s.name for s in symbols_in(n)} <= self.given}
        self.inputs = tuple(
            Port(self._name(x, label), x.shape, label, limits.get(x)) for label, x in module.named_parameters.items()
        )
        # A function's output keeps the lengths of its type, though an axis of stride 0 is stored once.
        self.outputs = tuple(
            Port(self._name(beneath_after(y), label), Shape(y.type, declared.lens, y.shape.strides), label)
            for label, y, declared in zip(module.output_labels, fused.outputs, module.outputs, strict=True)
        )

    def _name(self, value: Value, wanted: str) -> str:
        name = self.names[value] = unused_name(wanted, self.taken)
        self.taken.add(name)
        return name

    def read(self, value: Value) -> str:
        """The buffer of an operand. One that no launch has written is a literal, or else has no elements."""
        if value not in self.names:
            shape = value.shape if value.shape.is_fixed else Shape(value.type, (0,))
            data = value.op.data if isinstance(value.op, ops.Literal) else np.empty(shape.lens, value.type.dtype)
            self.constants.append(Constant(self._name(value, f"c{len(self.constants)}"), shape, data))
        return self.names[value]

    def written(self, value: Value) -> str:
        if value not in self.names:
            self.temporaries.append(Temporary(self._name(value, f"t{len(self.temporaries)}"), value.shape))
        return self.names[value]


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
                limits[indices] = minimum(table.lens[axis], limits.get(indices, table.lens[axis]))
    return limits


def _is_widening(value: Value) -> bool:
    return isinstance(value.op, ops.Convert) and value.type is ElementType.I64 and value.inputs[0].type.is_integer
