"""Which nodes the provider takes, and how they fall into partitions."""

import logging
from collections import defaultdict
from collections.abc import Mapping

from onnx import TensorProto

from nibble.frontends.onnx.model import load_unfitted
from nibble.frontends.onnx.options import ImportOptions, Range
from nibble.frontends.onnx.source import read
from nibble.frontends.onnx.types import element_type
from nibble.programs.context import OPERATOR, PROVIDER, is_context, maker
from nibble.programs.opening import open_model
from nibble.programs.sources import Varying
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
    deciding: dict[OrtNode, str] = {}  # The nodes whose shapes depend on data, each with the name of that data.
    foreseeable: set[str] = set()  # What follows from constants and from the lengths of tensors.
    for node in graph.nodes:
        if node.operator in _MEASURING or all(x in foreseeable or graph.is_constant(x) for x in node.reads):
            foreseeable.update(node.outputs)
        try:
            if data := _check(graph, node) - foreseeable:
                deciding[node] = min(data)
            taken.add(node)
        except Error as error:
            _leave(node, str(error))
    contexts = [node for node in graph.nodes if node in taken and node.operator == OPERATOR]
    taken.difference_update(contexts)
    while unfit := _compiled_at_each_run(graph, taken, deciding):
        taken -= unfit
    return [*([node] for node in contexts), *_group(graph.nodes, taken)]


def _leave(node: OrtNode, reason: str) -> None:
    _log.info("leaving node %r (%s): %s", node.name, node.operator, reason.removeprefix("<model>: "))


def _check(graph: OrtGraph, node: OrtNode) -> frozenset[str]:
    """Raises `Error` unless Nibble computes the node as ONNX Runtime would. Gives the inputs that decide a shape."""
    if node.is_taken:
        raise Error("another provider has claimed it")
    if is_context(node.proto):
        if maker(node.proto) != PROVIDER:
            raise Error(f"this context was made by the provider {maker(node.proto)!r}")
        return frozenset()
    if any(x.operator in _RANDOM and (x.operator != "Dropout" or len(x.reads) > 2) for x in node.nested):
        raise Error("Nibble would draw its random numbers only once")
    for name in filter(None, [*node.reads, *node.outputs]):
        _check_type(name, graph.declaration(name).type.tensor_type.elem_type)
    return load_unfitted(graph.model([node], list(filter(None, node.outputs))), ImportOptions()).deciding


def _obstacle(graph: OrtGraph, nodes: list[OrtNode]) -> str:
    """Why the nodes cannot be one symbolic program, or nothing."""
    options = ImportOptions(default_range=Range())
    model = graph.model(nodes, [name for node in nodes for name in node.outputs if name])
    try:
        source = open_model(read(model, options), options)
    except Error as error:
        return str(error)
    return source.obstacle if isinstance(source, Varying) else ""


def _compiled_at_each_run(graph: OrtGraph, taken: set[OrtNode], deciding: Mapping[OrtNode, str]) -> set[OrtNode]:
    """The nodes of `deciding` to leave, as their partitions are not symbolic: first any that is not so even alone."""
    unfit: dict[OrtNode, str] = {}
    for group in _group(graph.nodes, taken):
        if (nodes := [node for node in group if node in deciding]) and (obstacle := _obstacle(graph, group)):
            alone = {node: reason for node in nodes if (reason := _obstacle(graph, [node]))}
            unfit |= alone or dict.fromkeys(nodes, obstacle)
    for node, reason in unfit.items():
        _leave(node, f"its shapes depend on the values of {deciding[node]!r}, and it is not symbolic: {reason}")
    return set(unfit)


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
