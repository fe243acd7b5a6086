"""What the names in a graph or a function body stand for, and where a node is for the sake of messages."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import AttributeProto, FunctionProto, NodeProto, defs

from nibble.builders.limits import MAX_NESTING, check_size
from nibble.frontends.onnx.functions import canonical_domain, opset_versions
from nibble.frontends.onnx.report import ImportProblem, ProblemKind, quoted, text_of
from nibble.frontends.onnx.types import Item
from nibble.graph import Value
from nibble_runtime.errors import Error


@dataclass(frozen=True)
class Scope:
    opsets: Mapping[str, int]
    items: ChainMap[str, Item] = field(default_factory=ChainMap)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """The attributes of the node that called the function."""
    caller: str = ""
    """The name of the node that called the function. Errors and values inside the function are attributed to it."""
    depth: int = 0

    def __post_init__(self) -> None:
        if self.depth > MAX_NESTING:
            raise Error(f"subgraphs and functions nest deeper than the limit of {MAX_NESTING}")

    def __getitem__(self, name: str) -> Item:
        if name and name not in self.items:
            raise Error(f"{quoted(name)} is neither an input, an initializer nor the output of a node")
        return self.items[name] if name else None

    def define(self, node: NodeProto, outputs: Sequence[Item]) -> None:
        if any(node.output[len(outputs) :]):
            raise Error(f"gives {len(outputs)} outputs, but the node names {len(node.output)}")
        for name, item in zip(node.output, outputs, strict=False):
            if isinstance(item, Value):
                check_size(item.shape)
            if name:
                self.items[name] = item

    def for_subgraph(self, items: dict[str, Item]) -> "Scope":
        """The scope of a subgraph, which sees the names around it."""
        return replace(self, items=self.items.new_child(items), depth=self.depth + 1)

    def for_function(self, function: FunctionProto, caller: NodeProto) -> "Scope":
        """The scope of a function's body, which sees none of the names around it."""
        return Scope(
            opsets={**self.opsets, **opset_versions(function.opset_import)},
            attributes={attribute.name: attribute for attribute in (*function.attribute_proto, *caller.attribute)},
            caller=self.name(caller),
            depth=self.depth + 1,
        )

    def opset(self, node: NodeProto) -> int:
        """The opset of the node's domain. One that the model does not import is the newest, or 1 for a vendor's."""
        domain = canonical_domain(node.domain)
        return self.opsets.get(domain, 1 if domain else defs.onnx_opset_version())

    def problem(self, node: NodeProto, kind: ProblemKind, reason: str) -> ImportProblem:
        domain = canonical_domain(node.domain)
        subject = f"{text_of(domain)}::{text_of(node.op_type)}" if domain else text_of(node.op_type)
        return ImportProblem(kind, subject, reason, self.name(node), self.opset(node))

    def place(self, node: NodeProto) -> str:
        return f"node {quoted(self.name(node))} ({text_of(node.op_type)})"

    def name(self, node: NodeProto) -> str:
        """The node's name for messages. Most nodes have none, and go by their first output."""
        own = text_of(node.name or next(filter(None, node.output), node.op_type))
        return f"{self.caller}/{own}" if self.caller else own
