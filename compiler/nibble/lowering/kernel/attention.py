"""The attention form."""

from collections.abc import Sequence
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


def _tile(target: Gpu, v: Value, batch: int, queries: int) -> forms.Tile:
    """A wave takes 32 queries if its registers have room and there is work for every compute unit, and otherwise 16."""
    width = v.lens[-1]
    is_large = width <= 64 and batch * ceil_div(queries, WAVES * 32) >= 2 * target.compute_units
    rows, columns = 32 if is_large else 16, round_up(width, 32)
    return forms.Tile(WAVES * rows, columns, ROW_BYTES // v.type.size, rows, columns)


def attention(writer: KernelWriter, products: Sequence[Value]) -> forms.Attention:
    """The form for a `masked_attention`, its `attention_lse`, or both."""
    value = products[0]
    assert isinstance(value.op, ops.Attention)
    (q, k, v, bias, keep), scale = value.inputs, value.op.scale
    if not isinstance(writer.target, Gpu) or v.type not in writer.target.attention_types:
        raise Error(f"{writer.target} has no attention kernel for {v.type}")
    factors = {"q": Factor(q), "k": Factor(k.swapped), "v": Factor(v.swapped)}
    (batch, queries, depth), (_, width, keys) = factors["q"].extents, factors["v"].extents

    def score(scalars: Scalars, batch: Index, query: Index, key: Index, product: Val) -> Val:
        point = *unravel(batch, value.lens[:-2]), query, key
        addend = scalars.element(bias, point)
        return select(scalars.element(keep, point).equals(0), addend, product * scale + addend)

    by_op = {product.op: product for product in products}
    sums, lse = (by_op.get(op) or op(*value.inputs) for op in (ops.Attention(scale), ops.AttentionLse(scale)))
    finish = partial(epilogue.store, writer, sums, v.type.accumulator)

    def finish_row(scalars: Scalars, batch: Index, query: Index, number: Val) -> None:
        epilogue.store(writer, lse, lse.type, scalars, batch, query, Index(), number)

    left, middle, right = (operand(writer, name, x, v.type, staged=name != "q") for name, x in factors.items())
    return forms.Attention(
        batch,
        queries,
        keys,
        depth,
        width,
        _tile(writer.target, v, batch, queries),
        q=left,
        k=middle,
        v=right,
        score=writer.function("score", (batch, queries, keys), score, ["f32"]),
        body=writer.function("body", (batch, queries, width), finish, ["f32"]),
        per_row=(writer.function("per_row", (batch, queries), finish_row, ["f32"]),) if lse in products else (),
    )
