"""Widens MXFP4 weights once, ahead of a product that would otherwise widen them again for every tile of rows."""

from nibble.graph import Module, Value, ops
from nibble.graph.mx import data_and_scale, is_fp4
from nibble.passes.rewriting import rewrite

MOST_SKINNY_ROWS = 64
"""Up to here a product is bound by reading the weights, and gains from reading them packed."""


def widen_weights(module: Module) -> Module:
    """For a target whose fastest 16-bit product only copies its operands. The weights are still stored packed."""
    return rewrite(module, _widen)


def _widen(value: Value) -> Value | None:
    match value:
        case Value(ops.Dot(), [_, Value(ops.Transpose(), [Value(ops.Layout())])]):
            return None
        case Value(ops.Dot() as dot, [a, b]) if a.type.size == 2 and a.lens[-2] > MOST_SKINNY_ROWS:
            if (found := data_and_scale(b)) and is_fp4(found[0]):
                return dot(a, ops.Layout(tuple(range(b.rank)))(b.swapped).swapped)
    return None
