"""Applies the converters: to one node, to see whether it can be taken, and to a part of a graph, to make a module."""

from collections.abc import Mapping
from functools import reduce
from inspect import signature
from operator import getitem
from typing import Any

from torch import fx

from nibble.builders.arguments import require
from nibble.builders.basic import both, flattened
from nibble.frontends.aten.converters import CONVERTERS, Checked, aten
from nibble.frontends.aten.tensors import is_dense, memory_order, shape_of, tensors_in
from nibble.graph import Array, Module, Shape, Value, ops, originating
from nibble.graph.ops.views import inverse
from nibble.graph.value import literal, parameter
from nibble_runtime.errors import Error

_SHOWN_BY_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def is_view(node: fx.Node) -> bool:
    if node.target is getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False)


def check(node: fx.Node) -> None:
    """Raises `Error`, with the reason, unless a program can compute `node`."""
    require(node.target in CONVERTERS, "Nibble has no such operator")
    require(node.target is not aten.as_strided.default or _moves_nothing(node), "it moves elements")
    result = _convert(node, {x: parameter(x.name, shape_of(x.meta.get("val"))) for x in node.all_input_nodes}, [])
    if isinstance(result, list):
        wanted: list[Any] = [user.args[1] for user in node.users]
        require(max(wanted, default=0) < len(result), "only its first result is supported")
    is_laid_out = is_view(node) or is_dense(tensors_in(node.meta["val"])[0]) or _is_only_scattered(node)
    require(is_laid_out, "its result would have gaps in memory")


def _is_only_scattered(node: fx.Node) -> bool:
    """Whether `node` is only written into a slice. Then its strides, those of `x[:, 1]` in `x[:, 1] = y`, are moot."""
    scatters = aten.slice_scatter.default, aten.select_scatter.default
    return all(user.target in scatters and user.args[0] is not node for user in node.users)


def _moves_nothing(view: fx.Node) -> bool:
    """Whether an `as_strided` changes only the strides of axes of length 1, as after channels-last pooling."""
    x, y = view.all_input_nodes[0].meta["val"], view.meta["val"]
    return shape_of(x) == shape_of(y) and is_dense(x) and is_dense(y) and memory_order(x) == memory_order(y)


def translate(graph: fx.Graph, constants: Mapping[int, Array]) -> Module:
    """The module for `graph`, with inputs and outputs in memory order. Inputs listed in `constants` become literals.

    If PyTorch would refuse some inputs, such as an index out of range, one more output tells whether these are valid.
    """
    values: dict[fx.Node, Any] = {}
    parameters: list[Value] = []
    conditions: list[Value] = []
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        shape, order = shape_of(node.meta["val"]), memory_order(node.meta["val"])
        if position in constants:
            values[node] = literal(constants[position], shape.type)
        else:
            parameters.append(parameter(f"x{position}", Shape(shape.type, [shape.lens[axis] for axis in order])))
            values[node] = parameters[-1].transpose(inverse(order))
    for node in graph.nodes:
        if node.target is getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op == "call_function":
            with originating(node.name):
                values[node] = _convert(node, values, conditions)
    outputs = [values[x].transpose(memory_order(x.meta["val"])) for x in graph.output_node().all_input_nodes]
    if conditions:
        outputs.append(reduce(both, (ops.ReduceAll((0,))(flattened(valid)) for valid in conditions)))
    return Module(tuple(parameters), tuple(outputs))


def _convert(node: fx.Node, values: Mapping[fx.Node, Any], conditions: list[Value]) -> Value | list[Value]:
    arguments, keywords = fx.map_arg(node.args, values.__getitem__), fx.map_arg(node.kwargs, values.__getitem__)
    keywords = {name: x for name, x in keywords.items() if name not in _SHOWN_BY_THE_RESULT}
    examples: Any = node.meta.get("val")
    out = shape_of(examples[0] if isinstance(examples, tuple | list) else examples)
    converter = CONVERTERS[node.target]
    try:
        signature(converter).bind(out, *arguments, **keywords)
    except TypeError:
        raise Error("this form of it is not supported") from None
    result = converter(out, *arguments, **keywords)
    if isinstance(result, Checked):
        conditions.append(result.valid)
        result = result.value
    if isinstance(result, Value):
        return _fitted(result, out)
    return [_fitted(x, shape_of(example)) for x, example in zip(result, examples, strict=False)]


def _fitted(x: Value, shape: Shape) -> Value:
    require(x.lens == shape.lens, f"these arguments give lengths {list(shape.lens)}, and Nibble {list(x.lens)}")
    return x.convert(shape.type)
