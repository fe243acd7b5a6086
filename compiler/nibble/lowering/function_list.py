"""Reads `nibble.functions`, the attribute in which the first release listed the launches of MLIR functions."""

from collections.abc import Iterable, Mapping

from mlir import ir
from mlir.dialects.func import FuncOp

from nibble.graph import ElementType, Shape, Value
from nibble.graph.value import empty, parameter
from nibble.lowering.kernel.perf_configs import perf_config_of
from nibble.lowering.plan_attribute import declared_type, json_value
from nibble.lowering.translate.from_mlir import raise_function
from nibble.plan.calling_convention import MlirFunction
from nibble.plan.checks import check_plan
from nibble.plan.fusing import viewed_as
from nibble.plan.ir import Plan, Port, Step, Temporary
from nibble_runtime.errors import Error
from nibble_runtime.saved_fields import Field

FUNCTIONS = "nibble.functions"


def listed_plans(module: ir.Module) -> tuple[Plan, ...]:
    """Makes a plan of each entry of the attribute."""
    return Field(json_value(module.operation.attributes[FUNCTIONS]), FUNCTIONS).each(_upgraded)


def _upgraded(function: Field) -> Plan:
    """The plan of one entry, which knows a buffer only as bytes, and a temporary only by its offset."""
    temporaries: dict[str, Temporary] = {}

    def ports(space: str) -> Iterable[Port]:
        for position, x in enumerate(function[f"{space}s"].each(lambda argument: argument)):
            name = f"{space}{position}"
            yield Port(name, Shape(ElementType.U8, [x["size"].count()]), name, declared=declared_type(x))

    def pointer(field: Field) -> str:
        name = f"{field['space'].text()}{field['place'].count()}"
        if field["space"].value == "workspace":
            temporaries[name] = Temporary(name, Shape(ElementType.U8, [0]), field["place"].count())
        return name

    def step(call: Field) -> Step:
        arguments = call["arguments"].each(pointer)
        return Step(call["symbol"].text(), arguments[:-1], arguments[-1:])

    steps, inputs, outputs = function["launches"].each(step), tuple(ports("input")), tuple(ports("output"))
    name, workspace = function["name"].text(), function["workspace"].count()
    check_plan(plan := Plan(name, inputs, outputs, (), tuple(temporaries.values()), steps, workspace))
    return plan


def rejoined(plan: Plan, kernels: Mapping[str, FuncOp]) -> MlirFunction:
    """The graph of the function that was cut into the launches of `plan`. An input's first reader gives its shape."""
    values: dict[str, Value] = {}
    for step in plan.steps:
        kernel = raise_function(kernels[step.kernel]) if step.kernel in kernels else None
        if not kernel or (len(kernel.parameters), len(kernel.outputs)) != (len(step.reads), len(step.writes)):
            raise Error(f"{FUNCTIONS} calls {step.kernel!r}, but no function of that name takes those arguments")
        reads = zip(step.reads, (x.shape for x in kernel.parameters), strict=True)
        operands = [viewed_as(values.setdefault(name, parameter(name, shape)), shape) for name, shape in reads]
        values |= zip(step.writes, kernel.inline(*operands), strict=True)
    inputs = tuple(values.get(x.name) or parameter(x.name, x.shape) for x in plan.inputs)
    outputs = tuple(values[y.name] if y.size else empty(y.shape) for y in plan.outputs)
    perf_config = max((perf_config_of(kernels[step.kernel]) for step in plan.steps), default="")
    return MlirFunction(inputs, outputs, plan.name, perf_config=perf_config)
