"""Writes the attention form."""

from collections.abc import Sequence

from nibble.builders.fused_attention import FusedAttention
from nibble.graph import ElementType, Shape, Value, ops
from nibble.graph.index import Index, unravel
from nibble.graph.value import parameter
from nibble.lowering.emit.ssa import Val
from nibble.lowering.kernel.contractions import epilogue, write_operand
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.schedules.attention import AttentionProblem, AttentionTiling
from nibble_dialects.kernel import forms
from nibble_dialects.records import SymbolRef
from nibble_runtime.errors import Error


def attention_tilings(writer: KernelWriter, attention: Value) -> list[AttentionTiling]:
    """Lists every way in which the target can compute the attention. The first is the default."""
    if not (candidates := writer.backend.candidates(forms.Attention, AttentionProblem.of(attention))):
        q, _, v, *_ = attention.inputs
        raise Error(f"{writer.target} has no attention kernel for {v.type} heads of {q.lens[-1]} and {v.lens[-1]}")
    return candidates


def attention_form(writer: KernelWriter, products: Sequence[Value], tiling: AttentionTiling) -> forms.Attention:
    """Writes the form for a `masked_attention`, its `attention_lse`, or both."""
    value = products[0]
    fused, problem, twin = FusedAttention.of(value), AttentionProblem.of(value), value.op.twin()
    assert twin
    other = products[1] if products[1:] else twin(*value.inputs)
    sums, lse = (other, value) if isinstance(value.op, ops.AttentionLse) else (value, other)
    batch, queries, keys, _, width = problem.extents

    def score(scalars: Scalars, batch: Index, query: Index, key: Index, product: Val) -> Val:
        scalars.give(given := parameter("product", Shape(ElementType.F32, fused.bias.lens)), product)
        return scalars.element(fused.scores(given), (*unravel(batch, value.lens[:-2]), query, key))

    def per_query(name: str, x: Value) -> SymbolRef:
        def element(scalars: Scalars, batch: Index, query: Index) -> Val:
            return scalars.element(x, (*unravel(batch, value.lens[:-2]), query, Index()))

        return writer.function(name, (batch, queries), element)

    def finish_row(scalars: Scalars, batch: Index, query: Index, number: Val) -> None:
        epilogue(writer, lse, lse.type)(scalars, batch, query, Index(), number)

    first, end, sink = fused.per_query
    return forms.Attention(
        tiling.schedule,
        *problem.extents,
        tiling.tile,
        q=write_operand(writer, "q", problem.q, tiling.operand, tiling.loads[0]),
        k=write_operand(writer, "k", problem.k, tiling.operand, tiling.loads[1]),
        v=write_operand(writer, "v", problem.v, tiling.operand, tiling.loads[2]),
        score=writer.function("score", (batch, queries, keys), score, ["f32"]),
        body=writer.function("body", (batch, queries, width), epilogue(writer, sums, ElementType.F32), ["f32"]),
        per_row=(writer.function("per_row", (batch, queries), finish_row, ["f32"]),) if lse in products else (),
        limits=(per_query("first", first), per_query("end", end)) if fused.is_limited else (),
        sinks=(per_query("sink", sink),) if fused.sink else (),
        stages=tiling.stages,
    )
