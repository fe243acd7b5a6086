"""Makes one wide product of those that multiply the same matrix by different weights, as Q, K and V do.

The gate and up projections of a gated feed-forward layer are joined likewise.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from nibble.graph import Array, Module, Value, ops, originating
from nibble.graph.module import with_inputs
from nibble.graph.value import Origins, literal
from nibble.passes.batch_norm import per_channel
from nibble.passes.concat_constants import joined


@dataclass(frozen=True)
class Projection:
    product: Value
    result: Value
    """The product, after its bias if it has one."""
    bias: Array | None = None


def fuse_horizontal(module: Module) -> Module:
    """Joins products that no arithmetic follows, and those whose arithmetic meets and so needs only one more kernel.

    Any other product keeps its epilogue.
    """
    ends = _ends_of_arithmetic(module)
    siblings: dict[tuple[object, ...], list[Projection]] = defaultdict(list)
    for value in module.values:
        match value:
            case Value(ops.Dot() | ops.QuantDot() as op, [x, weights, *_]) if x.rank == 2:
                projection = _with_bias(value, module)
                siblings[op, value.inputs[::2], type(weights.op), ends.get(projection.result)].append(projection)
    groups = {projection.result: group for group in siblings.values() if len(group) > 1 for projection in group}

    new: dict[Value, Value] = {}
    for value in module.values:
        if group := groups.get(value):
            with originating(Origins.of(projection.product for projection in group)):
                new |= _sliced(group, new)
            for projection in group:
                del groups[projection.result]
        if value not in new:
            new[value] = with_inputs(value, (new[x] for x in value.inputs))
    return module.returning(new[value] for value in module.outputs)


def _ends_of_arithmetic(module: Module) -> dict[Value, int]:
    """For each value that elementwise arithmetic follows, the position in `module` of the last such operator."""
    ends: dict[Value, int] = {}
    for position, value in reversed(list(enumerate(module.values))):
        if isinstance(value.op, ops.Elementwise) or (isinstance(value.op, ops.Reshaping) and value in ends):
            end = ends.get(value, position)
            ends |= {x: max(end, ends.get(x, end)) for x in value.inputs}
    return ends


def _with_bias(product: Value, module: Module) -> Projection:
    x = product
    while x not in module.outputs and len(module.users[x]) == 1:
        match user := module.users[x][0]:
            case Value(ops.Reshaping()) if user.lens[-1:] == product.lens[-1:]:
                x = user
            case Value(ops.Add(), [a, b]) if (bias := per_channel(b if a is x else a, x.rank - 1)) is not None:
                return Projection(product, user, bias)
            case _:
                break
    return Projection(product, product)


def _sliced(group: list[Projection], new: dict[Value, Value]) -> dict[Value, Value]:
    """Gives each result as some columns of one product, or nothing if the weights or their scales cannot be joined."""
    first, operands = group[0].product, []
    for place, x in enumerate(first.inputs):
        operand = joined([projection.product.inputs[place] for projection in group], 1) if place % 2 else new[x]
        if operand is None:
            return {}
        operands.append(operand)
    wide, widths = first.op(*operands), [projection.product.lens[1] for projection in group]
    if any(projection.bias is not None for projection in group):
        nothing = np.array(-0.0).astype(wide.type.dtype)  # Adding it changes no number, not even the sign of a zero.
        biases = [np.full(n, nothing) if p.bias is None else p.bias for p, n in zip(group, widths, strict=True)]
        with originating(Origins.of(p.result for p in group if p.bias is not None)):
            wide += literal(np.concatenate(biases), wide.type)
    places = zip(group, widths, accumulate(widths), strict=True)
    return {p.result: wide.slice(1, end - width, end).reshape(p.result.lens) for p, width, end in places}
