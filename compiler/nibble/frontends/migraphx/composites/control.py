"""Tuples, and the operators that take modules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from nibble.builders import control_flow
from nibble.builders.arguments import Ints, require
from nibble.builders.basic import concat
from nibble.builders.folding import Folder
from nibble.frontends.migraphx.blocks import Body
from nibble.frontends.migraphx.operators import BuildContext, as_result, composite
from nibble.frontends.migraphx.tensors import as_scalar, is_scalar
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import common_lens
from nibble.text.parser import Result
from nibble_runtime.errors import Error

Bodies = Sequence[Body]


@composite("get_tuple_elem")
def get_tuple_elem(elements: tuple, *, index: int = 0) -> Value:
    require(0 <= index < len(elements), f"a tuple of {len(elements)} has no element {index}")
    return elements[index]


def _counted(bodies: Bodies, count: int) -> Bodies:
    advice = "" if bodies else "; give them as mod_args, which a script printed by MIGraphX leaves out"
    require(len(bodies) == count, f"takes {count} module{'s' * (count > 1)}, not {len(bodies)}{advice}")
    return bodies


def _bound(names: Sequence[str], inputs: Sequence[Value]) -> dict[str, Value]:
    require(len(names) == len(inputs), f"{len(inputs)} inputs do not go with the parameters {list(names)}")
    return dict(zip(names, inputs, strict=True))


def _called(body: Body, inputs: Sequence[Value], lens: Ints | None = None) -> tuple[Value, ...]:
    """Calls `body`. The inputs go to its parameters in the order of their names."""
    return body(_bound(sorted(body.block.parameters), inputs), lens)


@composite("pointwise")
def pointwise(first: Value, *rest: Value, bodies: Bodies) -> Result:
    outputs = _called(_counted(bodies, 1)[0], (first, *rest), first.lens)
    return as_result(tuple(map(as_scalar, outputs)) if all(map(is_scalar, (first, *rest))) else outputs)


@composite("group")
def group(*inputs: Value, bodies: Bodies, tag: str = "") -> Result:
    return as_result(_called(_counted(bodies, 1)[0], inputs))


@composite("fused_reduce")
def fused_reduce(*inputs: Value, bodies: Bodies, axes: Ints = ()) -> Result:
    return group(*inputs, bodies=bodies)


@composite("split_fused_reduce")
def split_fused_reduce(*inputs: Value, bodies: Bodies, axes: Ints = (), assign: str = "assign_none") -> Result:
    return group(*inputs, bodies=bodies)


@composite("run_on_target")
def run_on_target(*inputs: Value, bodies: Bodies, target_id: int = 0) -> Result:
    """Calls the module. A program has one target, which runs every module."""
    return _called(_counted(bodies, 1)[0], inputs)


@composite("select_module")
def select_module(*inputs: Value, bodies: Bodies, output_dyn_shapes: dict | None = None) -> Result:
    """Calls the module that takes these shapes. Lengths are fixed, so the choice is made once."""
    for body in bodies:
        declared = [(x.type, x.lens) for _, x in sorted(body.block.inputs.items())]
        if declared == [(x.type, x.lens) for x in inputs]:
            return _called(body, inputs)
    raise Error(f"none of its {len(bodies)} modules takes inputs of these shapes")


@composite("fused_concat")
def fused_concat(*inputs: Value, bodies: Bodies, axis: int = 0) -> Result:
    """Concatenates the results of all the pointwise modules but the last, which takes that as its first input."""
    require(len(bodies) > 1, f"takes at least 2 modules, not {len(bodies)}")
    left, parts = iter(inputs), []
    for body in bodies[:-1]:
        own = list(islice(left, len(body.block.parameters)))
        parts.append(_called(body, own, common_lens(*(x.lens for x in own)))[0])
    return pointwise(concat(parts, axis), *left, bodies=bodies[-1:])


def _built(body: Body, arguments: Mapping[str, Value], folder: Folder | None = None) -> tuple[Value, ...]:
    return replace(body, context=replace(body.context, folder=folder or body.context.folder))(arguments)


@composite("if")
def branch(condition: Value, *inputs: Value, context: BuildContext, bodies: Bodies) -> Result:
    """Runs one of two modules, which share the inputs. These go to their parameters in the order of the names."""
    first, second = _counted(bodies, 2)
    arguments = _bound(sorted({*first.block.parameters, *second.block.parameters}), inputs)
    then, otherwise = (partial(_built, body, arguments) for body in (first, second))
    return tuple(control_flow.branch(condition, then, otherwise, context.folder))


@composite("loop", has_fixed_shape=True)
def loop(
    trip_count: Value,
    condition: Value,
    *carried: Value,
    context: BuildContext,
    bodies: Bodies,
    max_iterations: int = 10,
    scan_output_directions: Ints = (),
) -> Result:
    """A loop. A scan output has room for `max_iterations` steps, and zeros for those not taken."""
    [body] = _counted(bodies, 1)
    names, count = _loop_parameters(body), body.block.output_count - 1

    def step(*inputs: Value, folder: Folder | None = None) -> tuple[Value, ...]:
        return _built(body, _bound(names, inputs), folder)

    require(count >= len(carried), f"the module must return a condition and {len(carried)} carried values")
    steps, has_scan_outputs = control_flow.trip_count_of(trip_count, context.folder), count > len(carried)
    outputs = control_flow.Loop(steps, condition, step, has_scan_outputs, context.folder, context.budget).build(carried)
    for position, scanned in enumerate(outputs[len(carried) :]):
        require(scanned.lens[0] <= max_iterations, f"{scanned.lens[0]} steps are past max_iterations={max_iterations}")
        if scan_output_directions and scan_output_directions[position]:
            scanned = ops.Reverse((0,))(scanned)
        outputs[len(carried) + position] = scanned.pad_end(0, max_iterations - scanned.lens[0])
    return tuple(outputs)


def _loop_parameters(body: Body) -> list[str]:
    """The names of the step's number, the condition and the carried values, which MIGraphX saves in reverse."""
    names, types = list(body.block.inputs), [x.type for x in body.block.inputs.values()]
    leading = [ElementType.I64, ElementType.BOOL]
    return names[::-1] if types[:2] != leading and types[::-1][:2] == leading else names
