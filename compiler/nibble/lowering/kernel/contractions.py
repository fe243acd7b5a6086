"""Writes the contraction form, for a function built around a product."""

from functools import partial

from nibble.graph import ElementType, Value, ops
from nibble.graph.index import Index
from nibble.lowering.emit.ssa import Val, element_name
from nibble.lowering.integers import ceil_div
from nibble.lowering.kernel import epilogue
from nibble.lowering.kernel.perf_configs import chosen_tiling
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.schedules.matmul import ContractionProblem, Factor, Tiling
from nibble_dialects.kernel import forms

_ALONG_K = (forms.Load.BUFFER, forms.Load.DIRECT, forms.Load.CP_ASYNC)
"""The loads that move runs along k, whatever the stride between rows: a broadcast has none."""


def tilings(writer: KernelWriter, product: Value) -> list[Tiling]:
    """Lists every way in which the target can compute the product. The first is the default."""
    return writer.backend.candidates(forms.Contraction, ContractionProblem(product, frozenset(writer.constants)))


def contraction(writer: KernelWriter, product: Value) -> forms.Contraction:
    tiling = chosen_tiling(tilings(writer, product), writer.perf_config)
    matmul, writer.packings = tiling.matmul, tiling.packings
    sums = matmul.operand.accumulator
    finish = partial(epilogue.store, writer, product, sums)
    return forms.Contraction(
        tiling.schedule,
        matmul.batch,
        matmul.m,
        matmul.n,
        matmul.k,
        tiling.tile,
        operand(writer, "a", matmul.a, matmul.operand, tiling.loads[0]),
        operand(writer, "b", matmul.b, matmul.operand, tiling.loads[1]),
        writer.function("body", (matmul.batch, matmul.m, matmul.n), finish, [element_name(sums)]),
        tiling.stages,
        tiling.paired,
    )


def operand(writer: KernelWriter, name: str, factor: Factor, type: ElementType, load: forms.Load) -> forms.Operand:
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
