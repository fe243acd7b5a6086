"""Which nodes the provider takes, and how they fall into partitions."""

import logging
from collections import defaultdict
from collections.abc import Container

from onnx import TensorProto

from nibble.frontends.onnx.model import load_unfitted
from nibble.frontends.onnx.options import ImportOptions
from nibble.frontends.onnx.types import element_type
from nibble.programs.context import OPERATOR, PROVIDER, is_context, maker
from nibble.provider.graphs import OrtGraph, OrtNode
from nibble_runtime.errors import Error

_log = logging.getLogger(__package__)

_RANDOM = {
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_MEASURING = {"Shape", "Size"}


def partitions(graph: OrtGraph) -> list[list[OrtNode]]:
    """Groups the nodes that Nibble can take into partitions, one program each, and logs why any other node is left."""
    taken: set[OrtNode] = set()
    foreseeable: set[str] = set()  # What follows from constants and from the lengths of tensors.
    for node in graph.nodes:
        if node.operator in _MEASURING or all(x in foreseeable or graph.is_constant(x) for x in node.reads):
            foreseeable.update(node.outputs)
        try:
            _check(graph, node, foreseeable)
            taken.add(node)
        except Error as error:
            _log.info("leaving node %r (%s): %s", node.name, node.operator, str(error).removeprefix("<model>: "))
    contexts = [node for node in graph.nodes if node in taken and node.operator == OPERATOR]
    return [*([node] for node in contexts), *_group(graph.nodes, taken.difference(contexts))]


def _check(graph: OrtGraph, node: OrtNode, foreseeable: Container[str]) -> None:
    """Raises `Error` unless Nibble computes the node as ONNX Runtime would, and without compiling at every run."""
    if node.is_taken:
        raise Error("another provider has claimed it")
    if is_context(node.proto):
        if maker(node.proto) != PROVIDER:
            raise Error(f"this context was made by the provider {maker(node.proto)!r}")
        return
    if node.operator in _RANDOM and (node.operator != "Dropout" or len(node.reads) > 2):
        raise Error("Nibble would draw its random numbers only once")
    for name in filter(None, [*node.inputs, *node.outputs]):
        _check_type(name, graph.declaration(name).type.tensor_type.elem_type)
    model = load_unfitted(graph.model([node], list(filter(None, node.outputs))), ImportOptions())
    if deciding := sorted(name for name in model.deciding if name not in foreseeable):
        raise Error(f"its shapes depend on the values of {deciding[0]!r}")


def _check_type(name: str, code: int) -> None:
    if code == TensorProto.UNDEFINED:
        raise Error(f"{name!r} is not a tensor of a known type")
    element_type(code)


def _group(nodes: list[OrtNode], taken: set[OrtNode]) -> list[list[OrtNode]]:
    """Groups taken nodes by how many times a path to them leaves the taken nodes, so no path re-enters a group."""
    made_at: dict[str, tuple[int, bool]] = {}
    stages: defaultdict[int, list[OrtNode]] = defaultdict(list)
    for node in nodes:
        sources = [made_at[name] for name in node.reads if name in made_at]
        stage = max((earlier + (by_us and node not in taken) for earlier, by_us in sources), default=0)
        made_at |= dict.fromkeys(node.outputs, (stage, node in taken))
        if node in taken:
            stages[stage].append(node)
    return [stages[stage] for stage in sorted(stages)]
