"""Computes at compile time whatever does not depend on an input."""

from nibble.graph import Module, Value, ops, reference
from nibble.graph.module import with_inputs
from nibble.graph.value import literal

ALWAYS_FOLDED = 1 << 16
"""A result of up to this many elements is folded, however small the literals that it comes from."""


def propagate_constant(module: Module) -> Module:
    """Folds constants. Quantised weights stay packed and broadcasts stay views, so the constants never grow much."""
    stored: dict[Value, int] = {}  # For each constant, the elements that it takes to store.
    repeats: set[Value] = set()
    for value in module.values:
        if isinstance(value.op, ops.Literal):
            stored[value] = value.shape.elements
        elif value.inputs and all(x in stored for x in value.inputs) and not _widens(value) and _is_foldable(value):
            size = sum(stored[x] for x in set(value.inputs))
            if isinstance(value.op, ops.Broadcasting) or (
                isinstance(value.op, ops.View) and value.inputs[0] in repeats
            ):
                repeats.add(value)
            if value in repeats or value.shape.elements <= max(4 * size, ALWAYS_FOLDED):
                stored[value] = size if value in repeats else value.shape.elements

    kept, folded = set(module.outputs), []
    for value in reversed(module.values):
        if value in kept:
            if value in stored and value not in repeats and value.inputs:
                folded.append(value)
            else:
                kept.update(value.inputs)

    new = {value: literal(data, value.type) for value, data in zip(folded, reference.evaluate(folded), strict=True)}
    for value in module.values:
        if value in kept and value not in new:
            new[value] = with_inputs(value, (new[x] for x in value.inputs))
    return module.returning(new[value] for value in module.outputs)


def _is_foldable(value: Value) -> bool:
    return not value.symbols and not isinstance(value.op, ops.HostOp | ops.After)


def _widens(value: Value) -> bool:
    return isinstance(value.op, ops.Unpack | ops.DequantizeLinear)
