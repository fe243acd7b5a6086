"""Puts nodes in an order that can be parsed. Files are not always sorted, and may hold nodes that nothing uses."""

from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, GraphProto, NodeProto

from nibble.frontends.onnx.report import quoted
from nibble_runtime.errors import Error


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH)


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and all that their subgraphs hold."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def names_read(node: NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from the scopes around them."""
    return [*filter(None, node.input), *(name for graph in subgraphs(node) for name in _captured(graph))]


def schedule(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that `outputs` need, each after those it reads, and in the file's order if that will do."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise Error(f"two nodes write {quoted(name)}")

    needs: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (position := pending.pop()) not in needs:
            needs[position] = [producers[name] for name in names_read(nodes[position]) if name in producers]
            pending += needs[position]

    if all(earlier < position for position, needed in needs.items() for earlier in needed):
        return [nodes[position] for position in sorted(needs)]
    try:
        return [nodes[position] for position in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise Error(f"{quoted(nodes[error.args[1][0]].output[0])} is computed from itself") from None


def _captured(graph: GraphProto) -> list[str]:
    own = {value.name for value in (*graph.input, *graph.initializer)}
    own.update(name for node in graph.node for name in node.output)
    read = [*(name for node in graph.node for name in names_read(node)), *(value.name for value in graph.output)]
    return [name for name in read if name not in own]
