"""Writes products and reductions. Where rows are symbolic they get variants, as no tile suits one row and thousands."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from math import inf, prod

from nibble.graph import Value, ops
from nibble.graph.index import numeric_factor
from nibble.lowering.kernel.attention import attention_form, attention_tilings
from nibble.lowering.kernel.contractions import contraction_form, tilings
from nibble.lowering.kernel.loops import choose_rows, row_form
from nibble.lowering.kernel.perf_configs import chosen_tiling
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.schedules.attention import AttentionTiling
from nibble.lowering.schedules.matmul import Tiling
from nibble_dialects import records
from nibble_dialects.kernel import forms
from nibble_dialects.kernel.operations import VARIANTS, Variant, Variants
from nibble_runtime.sizes import Values, evaluate, expecting, hint, is_fixed, lower_bound, symbols_in, upper_bound
from nibble_runtime.sizes.binding import TYPICAL

MOST_OPTIMALS = 4
"""How many of the symbols' optimal values get a variant of their own, counting from the largest."""

FEW_KERNELS = 4
"""The number of kernels for one product above which another must gain much, as each adds to the time to compile."""

LOSS_AMONG_FEW, LOSS_AMONG_MANY = 1.05, 1.3
"""How much slower than their best tile any rows may be estimated to run, so that a variant can be left out."""

FEW_ROWS = 256
"""The most rows of a reduction that leave much of a GPU idle, if each gets one wave."""

AnyTiling = Tiling | AttentionTiling


def write_product(writer: KernelWriter, products: Sequence[Value]) -> None:
    """Writes the kernel that takes every size, after the variants that take its place at some."""
    *batch, m, _ = products[0].lens
    rows = prod(batch) if is_fixed(m) else m
    if isinstance(products[0].op, ops.Attention) and not is_fixed(m):  # Its tile depends on the sequences in all.
        rows *= prod(batch) // numeric_factor(prod(batch))
    *smaller, (_, largest) = [(0, {})] if is_fixed(rows) else _classes(rows, m, writer.backend.row_classes)
    if writer.perf_config:  # It is for the likely number of rows, and for any more.
        smaller, largest = [x for x in smaller if x[0] < hint(rows)], {}
    with expecting(largest):
        general = ranked_candidates(writer, products[0])[0]
    untuned = replace(writer, perf_config="")

    def fitting(values: Values) -> list[AnyTiling]:
        with expecting(values):
            return [x for x in ranked_candidates(untuned, products[0]) if _packings(x) == _packings(general)]

    sampled = dict(smaller)
    if isinstance(general, Tiling) and not (is_fixed(rows) or writer.perf_config):
        limits = [n for n in writer.backend.wave_rows if lower_bound(rows) <= n <= upper_bound(rows)]
        sampled = {n: _values_for(rows, m, n, exactly=True) for n in limits} | sampled
    ranked = {up_to: found for up_to, values in sampled.items() if (found := fitting(values))}
    chosen = _assigned(ranked, general, optimal=_optimal_classes(rows) or [TYPICAL])
    names = {general.choice: records.SymbolRef(writer.graph.name)}
    variants: list[Variant] = []
    for (_, above), (up_to, tiling) in pairwise([(0, general), *sorted(chosen.items(), reverse=True)]):
        if tiling.choice != above.choice:
            if tiling.choice not in names:
                own = _variant_writer(untuned, up_to)
                names[tiling.choice] = records.SymbolRef(own.finish(product_form(own, products, tiling)).name.value)
            variants.insert(0, Variant(names[tiling.choice], up_to))
    function = writer.finish(product_form(writer, products, general))
    if variants:
        function.attributes[VARIANTS] = records.write(Variants(rows, tuple(variants)))


def write_rows(writer: KernelWriter, reductions: list[Value]) -> None:
    """Writes a row kernel. If few rows are better shared among more threads than many are, they get a variant."""
    general, variants = choose_rows(writer, reductions), []
    if not is_fixed(count := general.rows.count) and lower_bound(count) <= FEW_ROWS < hint(count):
        with expecting(_values_for(count, count, FEW_ROWS // 2)):
            few = choose_rows(writer, reductions)
        if few.candidate.threads > general.candidate.threads:
            own = _variant_writer(writer, FEW_ROWS)
            variants.append(Variant(records.SymbolRef(own.finish(row_form(own, reductions, few)).name.value), FEW_ROWS))
    function = writer.finish(row_form(writer, reductions, general))
    if variants:
        function.attributes[VARIANTS] = records.write(Variants(count, tuple(variants)))


def _variant_writer(writer: KernelWriter, up_to: int) -> KernelWriter:
    return replace(writer, graph=replace(writer.graph, name=f"{writer.graph.name}_up_to_{up_to}"), tables={})


def _assigned(
    ranked: Mapping[int, Sequence[AnyTiling]], general: AnyTiling, optimal: Collection[int]
) -> dict[int, AnyTiling]:
    """Gives each number of rows a tiling. Each takes time to compile, so those that gain least are left out."""
    costs: dict[int, dict[object, float]] = {}
    known = {general.choice: general.cycles}  # Where a tiling is not offered, it costs at most what it does above.
    for rows in sorted(ranked, reverse=True):
        known = costs[rows] = known | {x.choice: x.cycles for x in reversed(ranked[rows])}
    kept = {found[0].choice: found[0] for found in ranked.values()} | {general.choice: general}
    needed = {general.choice, *(ranked[rows][0].choice for rows in optimal if rows in ranked)}

    def loss_without(dropped: object) -> float:
        least = {rows: min(costs[rows].get(x, inf) for x in kept if x != dropped) for rows in ranked}
        return max(cycles / ranked[rows][0].cycles for rows, cycles in least.items())

    while losses := {choice: loss_without(choice) for choice in kept if choice not in needed}:
        cheapest = min(losses, key=losses.__getitem__)
        if losses[cheapest] > (LOSS_AMONG_MANY if len(kept) > FEW_KERNELS else LOSS_AMONG_FEW):
            break
        del kept[cheapest]
    return {
        rows: kept.get(found[0].choice) or kept[min(kept, key=lambda choice: costs[rows].get(choice, inf))]
        for rows, found in ranked.items()
    }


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


def _classes(rows: int, m: int, limits: Sequence[int]) -> list[tuple[int, Values]]:
    """Lists rising numbers of rows, each with values of the symbols that give about so many."""
    classes = {min(n, upper_bound(rows)): _values_for(rows, m, n) for n in limits} | _optimal_classes(rows)
    reached = [(up_to, values) for up_to, values in classes.items() if up_to >= evaluate(rows, values) > 0]
    return sorted(reached) or [(0, {})]


def _optimal_classes(rows: int) -> dict[int, Values]:
    """Maps the numbers of rows at the symbols' optimal values to those values."""
    symbols, classes = sorted(symbols_in(rows), key=str), dict[int, Values]()
    for numbers in zip_longest(*(sorted(x.optimals, reverse=True)[:MOST_OPTIMALS] for x in symbols)):
        pairs = zip(symbols, numbers, strict=True)
        values = {x.name: min(x.optimals, default=x.max) if n is None else n for x, n in pairs}
        classes[evaluate(rows, values)] = values
    return classes


def _values_for(rows: int, m: int, limit: int, exactly: bool = False) -> Values:
    """Doubles the symbols in turn while `rows` stays within `limit`. If `exactly`, each then grows all it can.

    Where `rows` spans a batch, the symbols of `m` first reach a typical length.
    """
    symbols = sorted(symbols_in(rows), key=str)
    values = {x.name: max(x.min, 1) for x in symbols}
    first = [] if rows == m else sorted(symbols_in(m), key=str) * (TYPICAL.bit_length() - 1)
    for symbol in first + symbols * limit.bit_length():
        larger = values | {symbol.name: min(2 * values[symbol.name], symbol.max)}
        values = larger if evaluate(rows, larger) <= limit else values
    for symbol in sorted(symbols, key=lambda x: -values[x.name]) if exactly else ():
        for step in (1 << power for power in reversed(range(limit.bit_length()))):
            larger = values | {symbol.name: min(values[symbol.name] + step, symbol.max)}
            values = larger if evaluate(rows, larger) <= limit else values
    return values
