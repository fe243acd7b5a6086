"""How to call a compiled function: where its arguments lie, and the launches that compute it.

A module keeps this in an attribute from `migraphx-to-launches` on. Each kernel adds its grid when it is tiled.
"""

from dataclasses import dataclass

from mlir import ir

from nibble.lowering.emit.frame import LaunchConfig
from nibble.lowering.kernel import forms
from nibble.lowering.tiled.conversion import LAUNCH
from nibble.plan.ir import Plan, Port
from nibble_dialects.migraphx import Shaped
from nibble_dialects.traversal import walk

SIGNATURES = "nibble.functions"


@dataclass(frozen=True)
class Argument:
    """An input or an output, as the function's type states it. Strides count elements, so nibbles for 4-bit types."""

    element: str
    lens: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    """Bytes, from the first element to the last. A kernel touches none beyond them."""


@dataclass(frozen=True)
class Pointer:
    """`space` is `input` or `output`, with the number of one as `place`; or `workspace`, with an offset in bytes."""

    space: str
    place: int


@dataclass(frozen=True)
class Call:
    symbol: str
    arguments: tuple[Pointer, ...]


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    workspace: int
    launches: tuple[Call, ...]


def describe(type: ir.FunctionType, plan: Plan) -> Signature:
    """The signature of a function of this type that is computed by `plan`."""
    pointers = {x.name: Pointer("workspace", x.offset or 0) for x in plan.temporaries}
    pointers |= {x.name: Pointer("input", place) for place, x in enumerate(plan.inputs)}
    pointers |= {x.name: Pointer("output", place) for place, x in enumerate(plan.outputs)}
    launches = [Call(step.kernel, tuple(pointers[name] for name in step.arguments)) for step in plan.steps]
    inputs, outputs = map(_argument, type.inputs, plan.inputs), map(_argument, type.results, plan.outputs)
    return Signature(plan.name, tuple(inputs), tuple(outputs), plan.arena, tuple(launches))


def _argument(type: ir.Type, port: Port) -> Argument:
    stated = Shaped.from_generic(str(type))
    assert stated
    return Argument(stated.element, stated.lens, stated.strides, port.size)


def signatures_of(module: ir.Module) -> tuple[Signature, ...]:
    """Empty before `migraphx-to-launches`."""
    if SIGNATURES not in (attributes := module.operation.attributes):
        return ()
    return forms.from_attribute(attributes[SIGNATURES], tuple[Signature, ...], SIGNATURES, least=0)


def launch_sizes(module: ir.Module) -> dict[str, LaunchConfig]:
    """By kernel, from the `tiled` stage on."""
    kernels = [op.attributes for op in walk(module.operation) if LAUNCH in op.attributes]
    return {x["sym_name"].value: forms.from_attribute(x[LAUNCH], LaunchConfig, LAUNCH, least=0) for x in kernels}
