"""The numbers of a graph with dynamic shapes: its symbols, and what it computes from them."""

from types import CodeType
from typing import Any

from torch import fx

from nibble.frontends.aten.sizes import Symbolic, computed, formula, symbol_names


def given_symbols(graph: fx.Graph) -> dict[str, fx.Node]:
    """The input that holds each symbol. Dynamo passes one for every symbol of its inputs' shapes."""
    examples = {node: node.meta.get("val") for node in graph.find_nodes(op="placeholder")}
    return {x.node.expr.name: node for node, x in examples.items() if isinstance(x, Symbolic) and x.node.expr.is_Symbol}


def hoist_numbers(graph: fx.Graph, symbols: dict[str, fx.Node]) -> set[fx.Node]:
    """Computes numbers from the symbols alone, ahead of every tensor, and returns the nodes that hold them.

    Otherwise the length of a tensor inside a program would be read from that tensor, and cut the program in two.
    """
    hoisted: dict[CodeType, fx.Node] = {}
    for node in list(graph.nodes):
        example = node.meta.get("val")
        if node.op != "call_function" or not isinstance(example, Symbolic):
            continue
        if not symbols or not symbols.keys() >= set(names := sorted(symbol_names(example))):
            continue
        if (code := formula(example)) not in hoisted:
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                hoisted[code] = graph.call_function(_Formula(code, names).at, tuple(map(symbols.get, names)))
            hoisted[code].meta["val"] = example
        node.replace_all_uses_with(hoisted[code])
    return set(hoisted.values())


class _Formula:
    def __init__(self, code: CodeType, names: list[str]) -> None:
        self.code, self.names = code, names

    def at(self, *values: Any) -> Any:
        return computed(self.code, dict(zip(self.names, values, strict=True)))
