"""Writes the attention form."""

from collections.abc import Sequence

from nibble.graph import Value, ops
from nibble.graph.index import Index, unravel
from nibble.lowering.emit.ssa import Val, select
from nibble.lowering.kernel.contractions import epilogue, write_operand
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.schedules.attention import AttentionProblem, AttentionTiling
from nibble.lowering.schedules.matmul import Factor
from nibble_dialects.kernel import forms
from nibble_runtime.errors import Error


def attention_tilings(writer: KernelWriter, attention: Value) -> list[AttentionTiling]:
    """Lists every way in which the target can compute the attention. The first is the default."""
    if not (candidates := writer.backend.candidates(forms.Attention, _heads(attention))):
        raise Error(f"{writer.target} has no attention kernel for {attention.inputs[2].type}")
    return candidates


def _heads(attention: Value) -> AttentionProblem:
    q, k, v, *_ = attention.inputs
    return AttentionProblem(Factor(q), Factor(k.swapped), Factor(v.swapped))


def attention_form(writer: KernelWriter, products: Sequence[Value], tiling: AttentionTiling) -> forms.Attention:
    """Writes the form for a `masked_attention`, its `attention_lse`, or both."""
    value = products[0]
    assert isinstance(value.op, ops.Attention)
    (*_, v, bias, keep), scale, heads = value.inputs, value.op.scale, _heads(value)
    (batch, queries, depth), (_, width, keys) = heads.q.extents, heads.v.extents

    def score(scalars: Scalars, batch: Index, query: Index, key: Index, product: Val) -> Val:
        point = *unravel(batch, value.lens[:-2]), query, key
        addend = scalars.element(bias, point)
        return select(scalars.element(keep, point).equals(0), addend, product * scale + addend)

    by_op = {product.op: product for product in products}
    sums, lse = (by_op.get(op) or op(*value.inputs) for op in (ops.Attention(scale), ops.AttentionLse(scale)))

    def finish_row(scalars: Scalars, batch: Index, query: Index, number: Val) -> None:
        epilogue(writer, lse, lse.type)(scalars, batch, query, Index(), number)

    return forms.Attention(
        tiling.schedule,
        batch,
        queries,
        keys,
        depth,
        width,
        tiling.tile,
        q=write_operand(writer, "q", heads.q, v.type, tiling.loads[0]),
        k=write_operand(writer, "k", heads.k, v.type, tiling.loads[1]),
        v=write_operand(writer, "v", heads.v, v.type, tiling.loads[2]),
        score=writer.function("score", (batch, queries, keys), score, ["f32"]),
        body=writer.function("body", (batch, queries, width), epilogue(writer, sums, v.type.accumulator), ["f32"]),
        per_row=(writer.function("per_row", (batch, queries), finish_row, ["f32"]),) if lse in products else (),
    )
