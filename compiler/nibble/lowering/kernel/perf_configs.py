"""A `perf_config` names one of the tiles that a target offers for a product, and a problem key names the product."""

import re
from collections.abc import Collection, Sequence
from dataclasses import asdict

from mlir import ir
from mlir.dialects.func import FuncOp

from nibble.graph import ops
from nibble.graph.module import in_order
from nibble.lowering.kernel.arithmetic import element_name
from nibble.lowering.kernel.forms import Tile
from nibble.lowering.kernel.problem import Factor, Problem
from nibble.lowering.kernel.thread_mapping import offsets, stride_along
from nibble_dialects import Diagnostic
from nibble_dialects.attributes import attributes_of, to_attribute
from nibble_runtime.errors import Error

ATTRIBUTE = "perf_config"

_PRODUCTS = {
    f"migraphx.{name}"
    for name in ("dot", "quant_dot", "convolution", "quant_convolution", "backwards_data_convolution")
}
_OF_ROCMLIR = re.compile(r"((gemm|attn):.*|(v[0-9]+:)?[-0-9,]*)")
"""Such a string describes another compiler's kernel, and chooses nothing here."""


def spelling(tile: Tile) -> str:
    return "tile:" + ",".join(f"{name}={value}" for name, value in asdict(tile).items())


def chosen_tile(tiles: Sequence[Tile], perf_config: str) -> Tile:
    """With no `perf_config`, the first."""
    by_spelling = {spelling(tile): tile for tile in tiles}
    if perf_config:
        check_offered(perf_config, by_spelling)
    return by_spelling.get(perf_config, tiles[0])


def check_offered(perf_config: str, offered: Collection[str]) -> None:
    if perf_config not in offered:
        raise Error(f"{ATTRIBUTE} {perf_config[:200]!r} is not one of this product's: {'; '.join(offered)}")


def _products(function: FuncOp) -> list[ir.Operation]:
    return [op.operation for op in function.entry_block.operations if op.operation.name in _PRODUCTS]


def perf_config_of(function: FuncOp) -> str:
    """Empty if the function's product has none."""
    products = _products(function)
    for product in products:
        if not _OF_ROCMLIR.fullmatch(found := attributes_of(product).get(ATTRIBUTE, "")):
            if len(products) > 1:
                raise Diagnostic(product, f"may have a {ATTRIBUTE} only as the one product of its function")
            return found
    return ""


def set_perf_config(function: FuncOp, perf_config: str) -> None:
    if len(products := _products(function)) != 1:
        raise Diagnostic(function, f"needs one product to take a {ATTRIBUTE}, and has {len(products)}")
    products[0].attributes[ATTRIBUTE] = to_attribute(perf_config)


def problem_key(problem: Problem) -> str:
    """In the manner of rocMLIR's keys. Products with one key are taken to have the same best tile."""
    settings = {
        "t": element_name(problem.operand) if problem.a.scale is None else "f4E2M1FN",
        "transA": str(not _is_along_k(problem.a)).lower(),
        "transB": str(_is_along_k(problem.b)).lower(),
        "g": problem.batch,
        "m": problem.m,
        "n": problem.n,
        "k": problem.a.extents[2],
    }
    hidden = (ops.Parameter, ops.Literal, ops.Bijection, ops.Broadcasting)
    fused = {x.op.name for x in in_order([problem.a.data, problem.b.data]) if not isinstance(x.op, hidden)}
    words = [f"-{name} {value}" for name, value in settings.items()]
    return " ".join([*words, f"-inputFusions={','.join(sorted(fused))}"] if fused else words)


def _is_along_k(factor: Factor) -> bool:
    _, row, k = factor.anywhere
    positions = offsets(factor.data, factor.point(*factor.anywhere))
    return not positions or stride_along(positions[0], k) <= stride_along(positions[0], row)
