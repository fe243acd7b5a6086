"""Finds the products that have stored weights, and chooses among them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from nibble.devtools.quantization.recipe import Recipe
from nibble.frontends.onnx.functions import canonical_domain
from nibble.frontends.onnx.report import quoted, text_of
from nibble.frontends.onnx.schedule import names_read
from nibble.frontends.onnx.types import numpy_type, type_name
from nibble.graph import Array, ops
from nibble_runtime.errors import Error

_PRODUCTS = {("", "MatMul"), ("", "Gemm"), ("", "Conv"), ("com.microsoft", "Attention")}
"""The operators that can be quantised. Each takes activations first and weights second."""

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_PASSAGES = ("Identity", "Transpose", "Cast")


@dataclass(frozen=True)
class Weights:
    """A stored tensor as products read it. Layers that have equal `Weights` share one quantised copy."""

    name: str
    permutation: tuple[int, ...]
    """The permutation from the stored tensor's axes to those of the operand."""
    type: int
    axis: int
    """The operand's reduction axis, counted from the end."""


@dataclass(frozen=True)
class Activation:
    name: str
    axis: int
    """The reduction axis, counted from the end."""
    depth: int
    groups: int = 1
    """The number of groups of `depth` along the reduction axis, each of which is summed alone."""


@dataclass(frozen=True, eq=False)
class Layer:
    node: NodeProto
    weights: Weights
    activation: Activation
    tensor: TensorProto
    exemption: str = ""
    """Why the layer is not quantised, or empty if it is."""

    @property
    def name(self) -> str:
        return text_of(self.node.name or self.node.output[0])

    @property
    def lens(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims[axis] for axis in self.weights.permutation)

    def array(self) -> Array:
        """The weights in f32, with the reduction axis last."""
        operand = numpy_helper.to_array(self.tensor).astype(numpy_type(self.weights.type), copy=False)
        return np.moveaxis(operand.transpose(self.weights.permutation), self.weights.axis, -1).astype(np.float32)

    def matches(self, pattern: str) -> bool:
        """Whether a pattern is in the layer's or its weights' name, as a glob or as text: names hold brackets."""
        names = self.name, self.weights.name
        return any(pattern in name or fnmatchcase(name, f"*{pattern}*") for name in names)


@dataclass(frozen=True)
class Survey:
    graph: GraphProto

    @cached_property
    def producers(self) -> dict[str, NodeProto]:
        return {node.output[0]: node for node in self.graph.node if _is_passage(node)}

    @cached_property
    def stored(self) -> dict[str, TensorProto]:
        constants = [node for node in self.graph.node if node.op_type == "Constant"]
        tensors = {node.output[0]: given.t for node in constants for given in node.attribute if given.name == "value"}
        return tensors | {tensor.name: tensor for tensor in self.graph.initializer}

    def route(self, name: str) -> tuple[str, list[NodeProto]]:
        """Traces `name` back through nodes that only pass it on. Returns its origin, and those nodes in order."""
        nodes: list[NodeProto] = []
        while node := self.producers.get(name):
            nodes.insert(0, node)
            name = node.input[0]
        return name, nodes

    def layers(self) -> Iterator[Layer]:
        for node in filter(_is_product, self.graph.node):
            name, route = self.route(node.input[1])
            if (tensor := self.stored.get(name)) and len(tensor.dims) > 1 and all(tensor.dims):
                yield _layer(node, name, tensor, route)

    def read_elsewhere(self) -> set[str]:
        """The tensors that are used other than as the weights of a product, as an embedding table may be."""
        names = [output.name for output in self.graph.output]
        for node in self.graph.node:
            if not _is_passage(node):
                names += [node.input[0], *node.input[2:]] if _is_product(node) else names_read(node)
        return {self.route(name)[0] for name in names}


def _is_passage(node: NodeProto) -> bool:
    return node.op_type in _PASSAGES and not canonical_domain(node.domain)


def _is_product(node: NodeProto) -> bool:
    return (canonical_domain(node.domain), node.op_type) in _PRODUCTS


def _layer(node: NodeProto, name: str, tensor: TensorProto, route: list[NodeProto]) -> Layer:
    permutation, type = tuple(range(len(tensor.dims))), tensor.data_type
    for step in route:
        given = {attribute.name: attribute for attribute in step.attribute}
        if step.op_type == "Transpose":
            permutation = tuple(permutation[i] for i in given["perm"].ints) if "perm" in given else permutation[::-1]
        elif step.op_type == "Cast":
            type = given["to"].i

    numbers = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type == "Conv":
        axis = activation_axis = 1 - len(permutation)
    else:
        axis, activation_axis = -1 if numbers.get("transB") else -2, -2 if numbers.get("transA") else -1
    activation = Activation(node.input[0], activation_axis, tensor.dims[permutation[axis]], numbers.get("group", 1))
    return Layer(node, Weights(name, permutation, type, axis), activation, tensor)


def choose_layers(graph: GraphProto, recipe: Recipe) -> list[Layer]:
    """Lists every layer with stored weights. Each that is not to be quantised has an exemption that says why."""
    survey = Survey(graph)
    layers, tied = list(survey.layers()), survey.read_elsewhere()
    if not layers:
        raise Error("nothing to quantise: no MatMul, Gemm, Conv or Attention has stored weights as its second input")
    for pattern in (*recipe.include, *recipe.exclude):
        if not any(layer.matches(pattern) for layer in layers):
            raise Error(f"the pattern {pattern!r} matches no layer; {_example(layers[0])}")
    layers = [replace(layer, exemption=_exemption(layer, recipe, layer.weights.name in tied)) for layer in layers]
    if all(layer.exemption for layer in layers):
        raise Error(f"nothing to quantise: every layer is left out; {_example(layers[0])}: {layers[0].exemption}")
    return layers


def _example(layer: Layer) -> str:
    return f"the first is {quoted(layer.name)}, with the weights {quoted(layer.weights.name)}"


def _exemption(layer: Layer, recipe: Recipe, is_tied: bool) -> str:
    """Why the layer is to be left out, if it is. What seldom pays is done only for a layer that a pattern includes."""
    if any(map(layer.matches, recipe.exclude)):
        return "excluded"
    if recipe.include and not any(map(layer.matches, recipe.include)):
        return "not included"
    if layer.weights.type not in _FLOATS:
        return f"its weights are {type_name(layer.weights.type)}"
    if is_tied and not recipe.include:
        return "its weights have another use"
    if layer.activation.depth < ops.MX_BLOCK and not recipe.include:
        return f"less than a block of {ops.MX_BLOCK} inputs"
    return "" if np.isfinite(layer.array()).all() else "its weights are not all finite"
