"""Writes a product's kernel. One whose rows are symbolic gets variants, as no tile suits both one row and thousands."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from math import prod

from nibble.graph import Value, ops
from nibble.lowering.kernel.attention import attention_form, attention_tilings
from nibble.lowering.kernel.contractions import contraction_form, tilings
from nibble.lowering.kernel.perf_configs import chosen_tiling
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.schedules.attention import AttentionTiling
from nibble.lowering.schedules.matmul import Tiling
from nibble_dialects import records
from nibble_dialects.kernel import forms
from nibble_dialects.kernel.operations import VARIANTS, Variant, Variants
from nibble_runtime.sizes import Values, evaluate, expecting, is_fixed, symbols_in, upper_bound

MOST_OPTIMALS = 4
"""How many of the symbols' optimal values get a variant of their own, counting from the largest."""


def write_product(writer: KernelWriter, products: Sequence[Value]) -> None:
    """Writes the kernel that takes every size, after the variants that take its place at small ones."""
    *batch, m, _ = products[0].lens
    rows = prod(batch) if is_fixed(m) else m
    *smaller, (_, largest) = [(0, {})] if is_fixed(rows) else _classes(rows, writer.backend.row_classes)
    with expecting(largest):
        general = chosen = ranked_candidates(writer, products[0])[0]
    variants: list[Variant] = []
    untuned = replace(writer, perf_config="")  # A `perf_config` is for the general kernel alone.
    for up_to, values in reversed(smaller):
        with expecting(values):
            fitting = (x for x in ranked_candidates(untuned, products[0]) if _packings(x) == _packings(general))
            if (tiling := next(fitting, chosen)).choice == chosen.choice:
                continue
        own = replace(untuned, graph=replace(writer.graph, name=f"{writer.graph.name}_up_to_{up_to}"), tables={})
        function = own.finish(product_form(own, products, chosen := tiling))
        variants.insert(0, Variant(records.SymbolRef(function.name.value), up_to))
    function = writer.finish(product_form(writer, products, general))
    if variants:
        function.attributes[VARIANTS] = records.write(Variants(rows, tuple(variants)))


def ranked_candidates(writer: KernelWriter, product: Value) -> Sequence[Tiling | AttentionTiling]:
    """Lists the candidates for a product of either kind, the best first; with a `perf_config`, only what that names."""
    offered: Sequence[Tiling | AttentionTiling]
    offered = (attention_tilings if isinstance(product.op, ops.Attention) else tilings)(writer, product)
    return [chosen_tiling(offered, writer.perf_config)] if writer.perf_config else offered


def product_form(writer: KernelWriter, products: Sequence[Value], tiling: Tiling | AttentionTiling) -> forms.Form:
    if isinstance(tiling, Tiling):
        return contraction_form(writer, products[0], tiling)
    return attention_form(writer, products, tiling)


def _packings(tiling: Tiling | AttentionTiling) -> object:
    return tiling.packings if isinstance(tiling, Tiling) else {}


def _classes(rows: int, limits: Sequence[int]) -> list[tuple[int, Values]]:
    """Lists rising numbers of rows, each with values of the symbols that give about so many."""
    symbols = sorted(symbols_in(rows), key=str)
    optimal = zip_longest(*(sorted(x.optimals, reverse=True)[:MOST_OPTIMALS] for x in symbols))
    classes: dict[int, Values] = {min(n, upper_bound(rows)): _values_for(rows, n) for n in limits}
    for numbers in optimal:
        values = {
            x.name: min(x.optimals, default=x.max) if n is None else n for x, n in zip(symbols, numbers, strict=True)
        }
        classes[evaluate(rows, values)] = values
    return sorted((up_to, values) for up_to, values in classes.items() if up_to >= evaluate(rows, values) > 0) or [
        (0, {})
    ]


def _values_for(rows: int, limit: int) -> Values:
    """Doubles the symbols in turn, for as long as `rows` stays within `limit`."""
    symbols = sorted(symbols_in(rows), key=str)
    values = {x.name: max(x.min, 1) for x in symbols}
    for symbol in symbols * limit.bit_length():
        larger = values | {symbol.name: min(2 * values[symbol.name], symbol.max)}
        values = larger if evaluate(rows, larger) <= limit else values
    return values
