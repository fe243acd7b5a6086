"""The `ref` target: each operator's meaning in NumPy."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nibble.graph import ops
from nibble.graph.module import Module, in_order
from nibble.graph.value import Value
from nibble_runtime.element_type import Array, ElementType
from nibble_runtime.errors import AssumptionFailed, Error
from nibble_runtime.sizes import NeedsValue, Values, solve, substituted


def _rounded(exact: Array, type: ElementType) -> Array:
    """Rounds to `type` just once.

    `ml_dtypes` takes f64 by way of f32, so that step rounds to odd, against false ties.
    """
    if exact.dtype == np.float64 and type.is_float and type.size < 4:
        near = exact.astype(np.float32)
        bits = near.view(np.uint32) - (np.abs(near) > np.abs(exact))
        exact = np.asarray(bits | (near != exact) & np.isfinite(exact), np.uint32).view(np.float32)
    return exact.astype(type.dtype, copy=False)


def apply(value: Value, inputs: Sequence[Array], sizes: Mapping[str, int] = {}) -> Array:
    """What `value` holds when its inputs hold `inputs`, and its symbols have these values."""
    unknown = [symbol.name for symbol in value.symbols if symbol.name not in sizes]
    if unknown and not isinstance(value.op, ops.Measure):
        raise NeedsValue(f"needs a fixed length, not {min(unknown)}")
    try:
        with np.errstate(all="ignore"):
            result = _rounded(np.asarray(_exact(value, inputs, sizes)), value.type)
    except Error as error:
        kind = AssumptionFailed if isinstance(error, AssumptionFailed) else Error
        raise kind(f'node "{value.origin}": {error}' if value.origin else str(error)) from None
    assert result.shape == substituted(value.lens, sizes), f"{value} evaluated to lengths {result.shape}"
    return result


def _exact(value: Value, inputs: Sequence[Array], sizes: Values) -> Array:
    if isinstance(value.op, ops.Measure) or (not value.symbols and all(x.shape.is_fixed for x in value.inputs)):
        return value.op.evaluate(*inputs)
    if broken := [condition for condition in value.assumptions if substituted(condition.slack, sizes) < 0]:
        raise AssumptionFailed(f"{value.op.name} needs {broken[0]}")
    if isinstance(value.op, ops.Reshaping):  # To some of these, a length of 0 or 1 means more than itself.
        return inputs[0].reshape(substituted(value.lens, sizes))
    return value.op.at(sizes).evaluate(*inputs)


def trace(
    outputs: Sequence[Value], known: Mapping[Value, Array], sizes: dict[str, int] | None = None
) -> Iterator[tuple[Value, Array]]:
    """Every value between `known` and `outputs`, with its contents. Each is forgotten after its last use.

    `sizes` gives the values of symbols that the shapes of `known` do not, and gains the others as they are found.
    """
    values = list(in_order(outputs, stop=known.__contains__))
    uses = Counter(operand for value in values if value not in known for operand in value.inputs)
    live: dict[Value, Array] = {}
    sizes = {} if sizes is None else sizes
    sizes |= solve((pair for x, array in known.items() for pair in zip(x.lens, np.shape(array), strict=False)), sizes)
    regions: dict[tuple[ops.Region, tuple[Value, ...]], list[Array]] = {}
    for value in values:
        if value in known:
            live[value] = known[value]
        else:
            operands = [live[operand] for operand in value.inputs]
            if not isinstance(op := value.op, ops.Region):
                live[value] = apply(value, operands, sizes)
            else:
                if (key := (op.whole, value.inputs)) not in regions:
                    regions[key] = op.run(operands, sizes)
                live[value] = regions[key][op.result]
            if isinstance(value.op, ops.Measure):
                sizes[value.op.symbol.name] = live[value.inputs[0]].item()
            uses.subtract(value.inputs)
            for operand in value.inputs:
                if not uses[operand]:
                    live.pop(operand, None)
        yield value, live[value]


def evaluate(
    outputs: Sequence[Value], known: Mapping[Value, Array] | None = None, sizes: Mapping[str, int] = {}
) -> list[Array]:
    """The contents of `outputs`. They may be views of each other, of literals or of `known`."""
    wanted = set(outputs)
    found = {value: array for value, array in trace(outputs, known or {}, dict(sizes)) if value in wanted}
    return [found[value] for value in outputs]


def run(module: Module, arguments: Sequence[Array]) -> list[Array]:
    """The module's outputs, each in memory of its own."""
    known = dict(zip(module.parameters, arguments, strict=True))
    return [np.array(output, order="C") for output in evaluate(module.outputs, known)]
