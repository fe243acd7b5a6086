"""Takes apart and puts together the `After`s that keep a module's measures and requirements in its graph."""

from collections.abc import Iterable, Sequence

from nibble.graph import ops
from nibble.graph.module import Module
from nibble.graph.value import Value


def beneath_after(value: Value) -> Value:
    while isinstance(value.op, ops.After):
        value = value.inputs[-1]
    return value


def after(effects: Sequence[Value], outputs: Iterable[Value]) -> list[Value]:
    """The outputs of a module that has these effects."""
    return [ops.After()(*effects, y) if effects else y for y in outputs]


def separate_effects(module: Module) -> tuple[list[Value], list[Value]]:
    """The effects of a module in their order, and its outputs, with no `After` left beneath either."""
    afters = [value for value in module.values if isinstance(value.op, ops.After)]
    if not afters:
        return [], list(module.outputs)
    waited_for = {x for value in afters for x in value.inputs[:-1]}
    effects = [x for x in module.values if x in waited_for and isinstance(x.op, ops.HostOp)]
    bare = module.returning([*effects, *module.outputs]).mapped(lambda _, new: beneath_after(new)).outputs
    return list(bare[: len(effects)]), list(bare[len(effects) :])


def effects_before(module: Module, values: Sequence[Value]) -> list[Value]:
    """The effects of a module that come before the last of these values, and so give all the symbols that they use."""
    waited_for = {x for value in module.values if isinstance(value.op, ops.After) for x in value.inputs[:-1]}
    earlier = module.values[: max(map(module.values.index, values))] if waited_for else []
    return [x for x in earlier if x in waited_for]
