"""Applies the converters: to one node, to see whether it can be taken, and to a part of a graph, to make a module."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from inspect import signature
from operator import getitem
from typing import Any

from torch import SymFloat, Tensor, fx

from nibble.builders.arguments import require
from nibble.builders.basic import both, flattened
from nibble.builders.symbolic_folding import SymbolicFolder
from nibble.frontends.aten.converters import CONVERTERS, Checked, aten
from nibble.frontends.aten.converters.registry import aligned
from nibble.frontends.aten.sizes import FloatInput, Sizer, Symbolic, as_size, formula, hinted
from nibble.frontends.aten.tensors import is_dense, memory_order, shape_of, tensors_in
from nibble.graph import Array, ElementType, Module, Shape, Value, ops, originating
from nibble.graph.effects import after
from nibble.graph.ops.views import inverse
from nibble.graph.shape import braces
from nibble.graph.value import literal, parameter
from nibble_runtime.errors import Error
from nibble_runtime.shapes import given_symbols
from nibble_runtime.sizes import Size, lower_bound

_SHOWN_BY_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def is_view(node: fx.Node) -> bool:
    if node.target is getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False)


def check(node: fx.Node) -> None:
    """Raises `Error`, with the reason, unless a program can compute `node` at the sizes that were traced."""
    require(node.target in CONVERTERS, "Nibble has no such operator")
    require(node.target is not aten.as_strided.default or _moves_nothing(node), "it moves elements")
    result = _convert(node, {x: _stand_in(x) for x in node.all_input_nodes}, [], hinted)
    if isinstance(result, list):
        wanted: list[Any] = [user.args[1] for user in node.users]
        require(max(wanted, default=0) < len(result), "only its first result is supported")
    is_laid_out = is_view(node) or is_dense(tensors_in(node.meta["val"])[0]) or _is_only_scattered(node)
    require(is_laid_out, "its result would have gaps in memory")


def _stand_in(node: fx.Node) -> Any:
    example = node.meta.get("val")
    return hinted(example) if isinstance(example, Symbolic) else parameter(node.name, shape_of(example))


def _is_only_scattered(node: fx.Node) -> bool:
    """Whether `node` is only written into a slice. Then its strides, those of `x[:, 1]` in `x[:, 1] = y`, are moot."""
    scatters = aten.slice_scatter.default, aten.select_scatter.default
    return all(user.target in scatters and user.args[0] is not node for user in node.users)


def _moves_nothing(view: fx.Node) -> bool:
    """Whether an `as_strided` changes only the strides of axes of length 1, as after channels-last pooling."""
    x, y = view.all_input_nodes[0].meta["val"], view.meta["val"]
    return is_dense(x) and is_dense(y) and _placement(x) == _placement(y)


def _placement(x: Tensor) -> list[object]:
    """What decides where the elements of `x` lie, at any size."""
    strides = (stride for n, stride in zip(x.shape, x.stride(), strict=True) if formula(n) != formula(1))
    return [x.ndim, *map(formula, (*x.shape, *strides, x.storage_offset()))]


def translate(graph: fx.Graph, constants: Mapping[int, Array], sizer: Sizer) -> Module:
    """The module for `graph`, with inputs and outputs in memory order. Inputs listed in `constants` become literals.

    If PyTorch would refuse some inputs, such as an index out of range, one more output tells whether these are valid.
    """
    inputs = graph.find_nodes(op="placeholder")
    values: dict[fx.Node, Any] = {}
    parameters: list[Value] = []
    conditions: list[Value] = []
    for position, node in enumerate(inputs):
        example = node.meta["val"]
        if position in constants:
            values[node] = literal(constants[position], shape_of(example).type)
        elif isinstance(example, Tensor):
            shape, order = shape_of(example, sizer), memory_order(example)
            parameters.append(parameter(f"x{position}", Shape(shape.type, [shape.lens[axis] for axis in order])))
            values[node] = parameters[-1].transpose(inverse(order))
        elif isinstance(example, SymFloat) and sizer is as_size:
            parameters.append(parameter(f"x{position}", Shape(ElementType.F64, ())))
            values[node] = FloatInput(parameters[-1])
        else:
            values[node] = sizer(example)
    folder = SymbolicFolder()
    for node in graph.nodes:
        if node.target is getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op == "call_function":
            with originating(node.name), folder.requiring(node.name), _blaming(node):
                values[node] = _convert(node, values, conditions, sizer)
    outputs = [values[x].transpose(memory_order(x.meta["val"])) for x in graph.output_node().all_input_nodes]
    if conditions:
        outputs.append(reduce(both, (ops.ReduceAll((0,))(flattened(valid)) for valid in conditions)))
    return _with_carriers(Module(tuple(parameters), tuple(after(folder.guards, outputs))), [values[x] for x in inputs])


def _with_carriers(module: Module, inputs: list[Any]) -> Module:
    """Adds an empty parameter for each integer input that no tensor's shape gives. Its first length carries that."""
    missing = {x.name for x in module.symbols} - given_symbols([x.lens for x in module.parameters])
    positions = {n: position for position, n in enumerate(inputs) if isinstance(n, Size) and n.symbol}
    carriers = [
        parameter(f"x{position}", Shape(ElementType.U8, (n - lower_bound(n), 0)))
        for n, position in positions.items()
        if str(n) in missing
    ]
    return replace(module, parameters=(*module.parameters, *carriers))


@contextmanager
def _blaming(node: fx.Node) -> Iterator[None]:
    try:
        yield
    except (Error, TypeError) as error:  # The latter is from a builder that was written for plain numbers.
        raise Error(f"{getattr(node.target, '__name__', node.name)}: {error}") from error


def _convert(
    node: fx.Node, values: Mapping[fx.Node, Any], conditions: list[Value], sizer: Sizer
) -> Value | list[Value]:
    arguments, keywords = fx.map_arg(node.args, values.__getitem__), fx.map_arg(node.kwargs, values.__getitem__)
    keywords = {name: x for name, x in keywords.items() if name not in _SHOWN_BY_THE_RESULT}
    examples: Any = node.meta.get("val")
    out = shape_of(examples[0] if isinstance(examples, tuple | list) else examples, sizer)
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
    return [_fitted(x, shape_of(example, sizer)) for x, example in zip(result, examples, strict=False)]


def _fitted(x: Value, shape: Shape) -> Value:
    x = aligned(x, shape.lens)
    require(x.lens == shape.lens, f"these arguments give lengths {braces(shape.lens)}, and Nibble {braces(x.lens)}")
    return x.convert(shape.type)
