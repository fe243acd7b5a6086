"""Reads the graph that ONNX Runtime offers, after its own optimisations, as ONNX. It lasts only for one callback."""

import os
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from nibble.provider import abi, values
from nibble.provider.abi import Handle


def _name(value_info: Handle | None) -> str:
    return abi.text("GetValueInfoName", value_info) if value_info else ""


def _initializer(value_info: Handle) -> TensorProto:
    return values.tensor(abi.get("ValueInfo_GetInitializerValue", value_info), _name(value_info))


@dataclass(frozen=True)
class OrtNode:
    handle: Handle

    @cached_property
    def name(self) -> str:
        return abi.text("Node_GetName", self.handle)

    @cached_property
    def operator(self) -> str:
        return abi.text("Node_GetOperatorType", self.handle)

    @cached_property
    def inputs(self) -> list[str]:
        return list(map(_name, abi.items("Node_GetInputs", self.handle)))

    @cached_property
    def outputs(self) -> list[str]:
        return list(map(_name, abi.items("Node_GetOutputs", self.handle)))

    @cached_property
    def reads(self) -> list[str]:
        """The names that the node reads: its present inputs, and what its subgraphs capture."""
        return [*filter(None, self.inputs), *map(_name, abi.items("Node_GetImplicitInputs", self.handle))]

    @property
    def is_taken(self) -> bool:
        """Whether a provider that comes earlier in the session has claimed the node."""
        return bool(abi.text("Node_GetEpName", self.handle))

    @cached_property
    def subgraphs(self) -> "dict[str, OrtGraph]":
        """The node's bodies or branches, by the names of their attributes."""
        count = abi.get("Node_GetNumSubgraphs", self.handle, of=c_size_t)
        graphs, names = (c_void_p * count)(), (c_char_p * count)()
        if count:
            abi.call("Node_GetSubgraphs", self.handle, graphs, count, names)
        return {name.decode(): OrtGraph(graph) for name, graph in zip(names, graphs, strict=True)}

    @property
    def nested(self) -> "list[OrtNode]":
        """The node, and those in its subgraphs, however deep."""
        return [self, *(x for graph in self.subgraphs.values() for node in graph.nodes for x in node.nested)]

    @cached_property
    def proto(self) -> NodeProto:
        domain = abi.text("Node_GetDomain", self.handle)
        node = helper.make_node(self.operator, self.inputs, self.outputs, self.name, domain=domain)
        handles = {abi.text("OpAttr_GetName", x): x for x in abi.items("Node_GetAttributes", self.handle)}
        attributes = [values.attribute(x) for name, x in handles.items() if name not in self.subgraphs]
        attributes += [helper.make_attribute(name, graph.body(name)) for name, graph in self.subgraphs.items()]
        node.attribute.extend(sorted(attributes, key=lambda attribute: attribute.name))
        return node


@dataclass(frozen=True)
class OrtGraph:
    handle: Handle

    @cached_property
    def nodes(self) -> list[OrtNode]:
        """The graph's nodes, in topological order."""
        return list(map(OrtNode, abi.items("Graph_GetNodes", self.handle)))

    @property
    def inputs(self) -> list[ValueInfoProto]:
        return list(map(values.declaration, abi.items("Graph_GetInputs", self.handle)))

    @property
    def outputs(self) -> list[str]:
        return list(map(_name, abi.items("Graph_GetOutputs", self.handle)))

    @property
    def is_subgraph(self) -> bool:
        return bool(abi.get("Graph_GetParentNode", self.handle))

    @property
    def model_path(self) -> Path | None:
        path = abi.get("Graph_GetModelPath", self.handle, of=c_char_p)
        return Path(os.fsdecode(path)) if path else None

    @cached_property
    def _values(self) -> dict[str, Handle]:
        kinds = "Node_GetImplicitInputs", "Node_GetInputs", "Node_GetOutputs"
        lists = (abi.items(kind, node.handle) for node in self.nodes for kind in kinds)
        return {_name(value): value for listed in lists for value in listed if value}

    def declaration(self, name: str) -> ValueInfoProto:
        return values.declaration(self._values[name])

    def is_constant(self, name: str) -> bool:
        return name in self._values and abi.get("ValueInfo_IsConstantInitializer", self._values[name], of=c_bool)

    @cached_property
    def _opsets(self) -> list[onnx.OperatorSetIdProto]:
        count = abi.get("Graph_GetNumOperatorSets", self.handle, of=c_size_t)
        domains, versions = (c_char_p * count)(), (c_int64 * count)()
        abi.call("Graph_GetOperatorSets", self.handle, domains, versions, count)
        return list(map(helper.make_opsetid, domains, versions))

    def body(self, name: str) -> GraphProto:
        """A subgraph as ONNX, with a copy of its own constants."""
        outputs = list(map(values.declaration, abi.items("Graph_GetOutputs", self.handle)))
        constants = list(map(_initializer, abi.items("Graph_GetInitializers", self.handle)))
        return helper.make_graph([node.proto for node in self.nodes], name, self.inputs, outputs, constants)

    def model(self, nodes: Sequence[OrtNode], outputs: Sequence[str]) -> ModelProto:
        """Builds a model of these nodes, with a copy of their constants. Whatever else they read is an input."""
        model = ModelProto(ir_version=onnx.IR_VERSION, opset_import=self._opsets)
        model.graph.node.extend(node.proto for node in nodes)
        model.graph.output.extend(ValueInfoProto(name=name) for name in outputs)
        made = {name for node in nodes for name in node.outputs}
        for name in dict.fromkeys(name for node in nodes for name in node.reads if name not in made):
            if self.is_constant(name):
                model.graph.initializer.add().CopyFrom(_initializer(self._values[name]))
            else:
                model.graph.input.append(self.declaration(name))
        return model
