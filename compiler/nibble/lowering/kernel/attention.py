"""The attention form."""

from functools import partial

from nibble.graph import Value, ops
from nibble.graph.index import Index, unravel
from nibble.lowering.backends.gpu.plan import ROW_BYTES
from nibble.lowering.emit.ssa import Val, select
from nibble.lowering.integers import ceil_div, round_up
from nibble.lowering.kernel import epilogue, forms
from nibble.lowering.kernel.contractions import operand
from nibble.lowering.kernel.problem import Factor
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.targets import Gpu
from nibble_runtime.errors import Error

WAVES = 4


def _tile(target: Gpu, value: Value, batch: int) -> forms.Tile:
    """A wave takes 32 queries if its registers have room and there is work for every compute unit, and otherwise 16."""
    *_, queries, width = value.lens
    is_large = width <= 64 and batch * ceil_div(queries, WAVES * 32) >= 2 * target.compute_units
    rows, columns = 32 if is_large else 16, round_up(width, 32)
    return forms.Tile(WAVES * rows, columns, ROW_BYTES // value.type.size, rows, columns)


def attention(writer: KernelWriter, value: Value) -> forms.Attention:
    assert isinstance(value.op, ops.Attention)
    if not isinstance(writer.target, Gpu) or value.type not in writer.target.attention_types:
        raise Error(f"{writer.target} has no attention kernel for {value.type}")
    (q, k, v, bias, keep), scale = value.inputs, value.op.scale
    factors = {"q": Factor(q), "k": Factor(k.swapped), "v": Factor(v.swapped)}
    (batch, queries, depth), (_, width, keys) = factors["q"].extents, factors["v"].extents

    def score(scalars: Scalars, batch: Index, query: Index, key: Index, product: Val) -> Val:
        point = *unravel(batch, value.lens[:-2]), query, key
        addend = scalars.element(bias, point)
        return select(scalars.element(keep, point).equals(0), addend, product * scale + addend)

    finish = partial(epilogue.store, writer, value, value.type.accumulator)
    left, middle, right = (operand(writer, name, x, value.type, staged=name != "q") for name, x in factors.items())
    return forms.Attention(
        batch,
        queries,
        keys,
        depth,
        width,
        _tile(writer.target, value, batch),
        q=left,
        k=middle,
        v=right,
        score=writer.function("score", (batch, queries, keys), score, ["f32"]),
        body=writer.function("body", (batch, queries, width), finish, ["f32"]),
    )
