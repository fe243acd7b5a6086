"""Writes the contraction and attention forms, for a function built around a product."""

from collections.abc import Callable, Sequence

from nibble.graph import ElementType, Value, ops
from nibble.graph.index import Index, unravel
from nibble.graph.module import in_order
from nibble.graph.results import route
from nibble.lowering.emit.ssa import Val, element_name, select
from nibble.lowering.integers import ceil_div
from nibble.lowering.kernel import arithmetic
from nibble.lowering.kernel.perf_configs import chosen_tiling
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.schedules.matmul import AttentionProblem, AttentionTiling, ContractionProblem, Factor, Tiling
from nibble_dialects.kernel import forms
from nibble_runtime.errors import Error

_ALONG_K = (forms.Load.BUFFER, forms.Load.DIRECT, forms.Load.CP_ASYNC)
"""The loads that move runs along k, whatever the stride between rows: a broadcast has none."""


def tilings(writer: KernelWriter, product: Value) -> list[Tiling]:
    """Lists every way in which the target can compute the product. The first is the default."""
    return writer.backend.candidates(forms.Contraction, ContractionProblem(product, frozenset(writer.constants)))


def ranked_candidates(writer: KernelWriter, product: Value) -> Sequence[Tiling | AttentionTiling]:
    """Lists the candidates for a product of either kind, the best first; with a `perf_config`, only what that names."""
    if not isinstance(product.op, ops.Attention):
        offered = tilings(writer, product)
        return [chosen_tiling(offered, writer.perf_config)] if writer.perf_config else offered
    if not (candidates := writer.backend.candidates(forms.Attention, _heads(product))):
        raise Error(f"{writer.target} has no attention kernel for {product.inputs[2].type}")
    return candidates


def product_form(writer: KernelWriter, products: Sequence[Value], tiling: Tiling | AttentionTiling) -> forms.Form:
    return (
        _contraction(writer, products[0], tiling)
        if isinstance(tiling, Tiling)
        else _attention(writer, products, tiling)
    )


def _contraction(writer: KernelWriter, product: Value, tiling: Tiling) -> forms.Contraction:
    matmul, writer.packings = tiling.matmul, tiling.packings
    sums = matmul.operand.accumulator
    a = _operand(writer, "a", matmul.a, matmul.operand, tiling.loads[0])
    b = _operand(writer, "b", matmul.b, matmul.operand, tiling.loads[1])
    batch, m, n, k = matmul.extents
    body = writer.function("body", (batch, m, n), _epilogue(writer, product, sums), [element_name(sums)])
    return forms.Contraction(tiling.schedule, batch, m, n, k, tiling.tile, a, b, body, tiling.stages, tiling.paired)


def _operand(writer: KernelWriter, name: str, factor: Factor, type: ElementType, load: forms.Load) -> forms.Operand:
    """Writes the scalar functions of one side of a product, whose elements are converted to `type`."""
    (batch, rows, depth), in_pairs = factor.extents, factor.scale and not factor.type

    def element(scalars: Scalars, batch: Index, row: Index, k: Index) -> Val:
        if in_pairs:
            return scalars.fp4_pair(factor.data, factor.point(batch, row, k * 2), factor.point(batch, row, k * 2 + 1))
        return scalars.element(factor.data.convert(factor.type or type), factor.point(batch, row, k))

    def scale(scalars: Scalars, batch: Index, row: Index, block: Index) -> Val:
        assert factor.scale
        return scalars.element(factor.scale, factor.point(batch, row, block * ops.MX_BLOCK))

    elements = writer.function(name, (batch, rows, depth // 2 if in_pairs else depth), element)
    blocks = ceil_div(depth, ops.MX_BLOCK)
    scales = (writer.function(f"{name}_scale", (batch, rows, blocks), scale),) if factor.scale else ()
    return forms.Operand(elements, scales, load in _ALONG_K or factor.runs_along_k(writer.packings), load)


def _heads(attention: Value) -> AttentionProblem:
    q, k, v, *_ = attention.inputs
    return AttentionProblem(Factor(q), Factor(k.swapped), Factor(v.swapped))


def _attention(writer: KernelWriter, products: Sequence[Value], tiling: AttentionTiling) -> forms.Attention:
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
        _epilogue(writer, lse, lse.type)(scalars, batch, query, Index(), number)

    return forms.Attention(
        tiling.schedule,
        batch,
        queries,
        keys,
        depth,
        width,
        tiling.tile,
        q=_operand(writer, "q", heads.q, v.type, tiling.loads[0]),
        k=_operand(writer, "k", heads.k, v.type, tiling.loads[1]),
        v=_operand(writer, "v", heads.v, v.type, tiling.loads[2]),
        score=writer.function("score", (batch, queries, keys), score, ["f32"]),
        body=writer.function("body", (batch, queries, width), _epilogue(writer, sums, v.type.accumulator), ["f32"]),
        per_row=(writer.function("per_row", (batch, queries), finish_row, ["f32"]),) if lse in products else (),
    )


def check_epilogue(results: Sequence[Value], products: Sequence[Value]) -> None:
    """Raises `Error` unless there is one product, or the two results of one attention, and every result follows it."""
    first, *others = products
    if others and (len(others) > 1 or (others[0].op, others[0].inputs) != (first.op.twin(), first.inputs)):
        raise Error(f"one kernel cannot hold this {first.op.name} beside the rest of the function")
    if not all(any(route(product, result) for product in products) for result in results):
        raise Error(f"one kernel cannot hold this {first.op.name}: its elements do not map one to one to the result")


def _epilogue(writer: KernelWriter, product: Value, sums: ElementType) -> Callable[..., None]:
    """Makes the body that stores one element of each result that follows `product`, from its finished sum."""

    def store(scalars: Scalars, batch: Index, m: Index, n: Index, total: Val) -> None:
        scalars.give(product, arithmetic.convert(total, sums, product.type))
        for place, result in enumerate(writer.results):
            if product in in_order([result]):
                point = (*unravel(batch, product.lens[:-2]), m, n)
                for value in route(product, result) or ():
                    if isinstance(value.op, ops.Bijection):
                        point = value.op.destination(point, value.inputs[0].shape)
                scalars.store(place, scalars.element(result, point), point)

    return store
