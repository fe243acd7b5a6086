"""Cuts a graph into programs and what is left to PyTorch.

Each unbroken run of operators that Nibble can take becomes a program, so PyTorch's own keep their order, which random
ones depend on. A view belongs to no run. It is copied into every program that reads it, so a transposed weight is still
a constant there. For other readers PyTorch makes it, with the strides and the aliasing that they expect.
"""

from collections.abc import Callable, Collection
from itertools import groupby
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nibble.builders.arguments import require
from nibble.frontends.aten.tensors import tensors_in
from nibble.frontends.aten.translation import check, is_view
from nibble.pytorch.programs import Part
from nibble.pytorch.settings import BackendSettings
from nibble_runtime.errors import Error

aten = torch.ops.aten


def with_programs(whole: fx.GraphModule, weights: Collection[int], settings: BackendSettings) -> Callable[..., Any]:
    """`weights` are the places of those inputs that seldom change."""
    graph = whole.graph
    _tidy(graph)
    steady = {node for place, node in enumerate(graph.find_nodes(op="placeholder")) if place in weights}
    steady.update(graph.find_nodes(op="get_attr"))
    devices: dict[fx.Node, torch.device | None] = {}
    for node in graph.nodes:
        if node.op == "call_function":
            devices[node] = devices.get(node.all_input_nodes[0]) if node.target is getitem else _device(node, settings)
    views = {node for node, device in devices.items() if device and is_view(node)}
    for device, run in groupby((node for node in devices if node not in views), devices.get):
        if device:
            _replace(list(run), views, steady, device, settings)
    graph.eliminate_dead_code()
    whole.recompile()
    return whole.forward


def _tidy(graph: fx.Graph) -> None:
    """Clears away what would break a run for nothing."""
    first = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    for node in graph.find_nodes(op="get_attr"):
        first.prepend(node)
    for node in graph.nodes:
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)  # Tracing has checked it.
        elif node.target is aten.cat.default:
            _drop_empty_parts(node)
    graph.eliminate_dead_code()


def _drop_empty_parts(cat: fx.Node) -> None:
    """A cache of keys and values starts as `torch.tensor([])`."""
    parts: Any = cat.args[0]
    kept = [x for x in parts if not statically_known_true(x.meta["val"].numel() == 0)]
    if any(x.meta["val"].dtype is cat.meta["val"].dtype for x in kept):
        cat.update_arg(0, kept)


def _device(node: fx.Node, settings: BackendSettings) -> torch.device | None:
    """Where the node's tensors lie, or None if it is left to PyTorch."""
    try:
        check(node)
        operands = [x.meta["val"] for x in node.all_input_nodes]
        device, *others = {x.device for x in tensors_in([node.meta["val"], operands])}
        require(not others, "its tensors lie on several devices")
        settings.target_for(device)
    except Error as error:
        settings.report._leave(getattr(node.target, "__name__", str(node.target)), str(error))
        return None
    return device


def _replace(
    run: list[fx.Node], views: set[fx.Node], steady: set[fx.Node], device: torch.device, settings: BackendSettings
) -> None:
    """Puts a program ahead of the run, and leaves the run's nodes without users."""
    graph, members = run[0].graph, set(run)

    def escapes(node: fx.Node) -> bool:
        return any(escapes(user) if user in views else user not in members for user in node.users)

    outputs = [node for node in run if escapes(node)]
    part, copies, inputs = fx.Graph(), {}, []

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            if node in members or node in views:
                copies[node] = part.node_copy(node, copy)
            else:
                inputs.append(node)
                copies[node] = part.placeholder(node.name)
                copies[node].meta["val"] = node.meta["val"]
        return copies[node]

    for node in run:
        copy(node)
    part.output([copies[node] for node in outputs])
    weights = [place for place, node in enumerate(inputs) if node in steady]
    with graph.inserting_before(run[0]):
        call = graph.call_function(Part(part, weights, device, settings).run, tuple(inputs))
        for place, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(getitem, (call, place)), propagate_meta=True)
