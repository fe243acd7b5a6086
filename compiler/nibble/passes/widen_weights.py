"""Widens MXFP4 weights once, ahead of a product that would otherwise widen them again for every tile of rows."""

from functools import partial

from nibble.graph import Module, Value, ops
from nibble.graph.mx import data_and_scale, is_fp4
from nibble.passes.rewriting import rewrite
from nibble.targets.chips import GPUS
from nibble_runtime.sizes import hint

_MOST_SKINNY_ROWS = max(gpu.skinny_rows for gpu in GPUS)


def widen_weights(module: Module, skinny_rows: int = _MOST_SKINNY_ROWS) -> Module:
    """Adds a launch that widens the packed weights of each 16-bit product of more than `skinny_rows` rows.

    It is for a target whose fastest such product only copies its operands.
    """
    return rewrite(module, partial(_widen, skinny_rows))


def _widen(skinny_rows: int, value: Value) -> Value | None:
    match value:
        case Value(ops.Dot(), [_, Value(ops.Transpose(), [Value(ops.Layout())])]):
            return None
        case Value(ops.Dot() as dot, [a, b]) if a.type.size == 2 and hint(a.lens[-2]) > skinny_rows:
            if (found := data_and_scale(b)) and is_fp4(found[0]):
                return dot(a, ops.Layout(tuple(range(b.rank)))(b.swapped).swapped)
    return None
