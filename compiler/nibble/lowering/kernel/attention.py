"""Writes the attention form."""

from collections.abc import Sequence
from functools import partial

from nibble.graph import Value, ops
from nibble.graph.index import Index, unravel
from nibble.lowering.emit.ssa import Val, select
from nibble.lowering.kernel import epilogue
from nibble.lowering.kernel.contractions import operand
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.schedules.matmul import AttentionProblem, AttentionTiling, Factor
from nibble_dialects.kernel import forms
from nibble_runtime.errors import Error


def attention(writer: KernelWriter, products: Sequence[Value]) -> forms.Attention:
    """Writes the form for a `masked_attention`, its `attention_lse`, or both."""
    value = products[0]
    assert isinstance(value.op, ops.Attention)
    (q, k, v, bias, keep), scale = value.inputs, value.op.scale
    heads = AttentionProblem(Factor(q), Factor(k.swapped), Factor(v.swapped))
    if not (candidates := writer.backend.candidates(forms.Attention, heads)):
        raise Error(f"{writer.target} has no attention kernel for {v.type}")
    tiling: AttentionTiling = candidates[0]
    (batch, queries, depth), (_, width, keys) = heads.q.extents, heads.v.extents

    def score(scalars: Scalars, batch: Index, query: Index, key: Index, product: Val) -> Val:
        point = *unravel(batch, value.lens[:-2]), query, key
        addend = scalars.element(bias, point)
        return select(scalars.element(keep, point).equals(0), addend, product * scale + addend)

    by_op = {product.op: product for product in products}
    sums, lse = (by_op.get(op) or op(*value.inputs) for op in (ops.Attention(scale), ops.AttentionLse(scale)))
    finish = partial(epilogue.store, writer, sums, v.type.accumulator)

    def finish_row(scalars: Scalars, batch: Index, query: Index, number: Val) -> None:
        epilogue.store(writer, lse, lse.type, scalars, batch, query, Index(), number)

    return forms.Attention(
        tiling.schedule,
        batch,
        queries,
        keys,
        depth,
        width,
        tiling.tile,
        q=operand(writer, "q", heads.q, v.type, tiling.loads[0]),
        k=operand(writer, "k", heads.k, v.type, tiling.loads[1]),
        v=operand(writer, "v", heads.v, v.type, tiling.loads[2]),
        score=writer.function("score", (batch, queries, keys), score, ["f32"]),
        body=writer.function("body", (batch, queries, width), finish, ["f32"]),
        per_row=(writer.function("per_row", (batch, queries), finish_row, ["f32"]),) if lse in products else (),
    )
