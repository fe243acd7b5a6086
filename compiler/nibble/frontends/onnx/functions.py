"""Operators that are defined by other nodes: a model's own functions, and those in the standard's schemas."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TypeProto, defs, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from nibble.builders.limits import MAX_NESTING
from nibble.frontends.onnx.report import quoted
from nibble.frontends.onnx.schedule import nested_nodes
from nibble.frontends.onnx.types import Item, TensorSequence, data_type
from nibble.graph import Value
from nibble_runtime.errors import Error
from nibble_runtime.sizes import is_fixed

Schema = Any
"""An `onnx.defs.OpSchema`, whose type stubs leave out everything about functions."""

FunctionKey = tuple[str, str, str]
"""What identifies a function: its domain, its name and its overload."""


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opset_versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {canonical_domain(entry.domain): entry.version for entry in imports}


def function_key(function: FunctionProto) -> FunctionKey:
    return canonical_domain(function.domain), function.name, function.overload


def callee_key(node: NodeProto) -> FunctionKey:
    return canonical_domain(node.domain), node.op_type, node.overload


def inlined_size(nodes: Iterable[NodeProto], functions: Mapping[FunctionKey, FunctionProto]) -> int:
    """The number of nodes once the model's functions are inlined, found without inlining them."""

    @cache
    def of_function(key: FunctionKey, depth: int) -> int:
        if depth > MAX_NESTING:
            raise Error(f"the function {quoted(key[1])} calls itself, or is nested past the limit of {MAX_NESTING}")
        return of_nodes(functions[key].node, depth)

    def of_nodes(nodes: Iterable[NodeProto], depth: int) -> int:
        keys = map(callee_key, nested_nodes(nodes))
        return sum(1 + (of_function(key, depth + 1) if key in functions else 0) for key in keys)

    return of_nodes(nodes, 0)


def find_schema(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def has_body(schema: Schema) -> bool:
    return schema.has_function or schema.has_context_dependent_function


def attribute_faults(schema: Schema, node: NodeProto) -> Iterator[str]:
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, kind in given.items():
        if name not in schema.attributes:
            yield f"the attribute {name!r} is not supported"
        elif kind != (wanted := schema.attributes[name].type).value:
            yield f"the attribute {name!r} must be of type {wanted.name}"
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in given:
            yield f"the attribute {name!r} is required"


def schema_function(schema: Schema, opset: int, node: NodeProto, inputs: Sequence[Item]) -> FunctionProto:
    """The standard's body for `node`, with the schema's defaults as the defaults of its attributes."""
    if any(item is None for item in inputs[: schema.min_input]) or len(inputs) < schema.min_input:
        raise Error(f"takes at least {schema.min_input} inputs")
    function = FunctionProto.FromString(_serialized_body(schema, opset, node, inputs))
    if not function.node:
        raise Error("the standard gives no definition for these inputs and attributes")
    defaults = [attribute.default_value for attribute in schema.attributes.values()]
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function


def with_attributes(node: NodeProto, bound: Mapping[str, AttributeProto]) -> NodeProto:
    """`node`, with each reference to an attribute of the calling node replaced by its value, or dropped."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = NodeProto()
    resolved.CopyFrom(node)
    del resolved.attribute[:]
    for attribute in node.attribute:
        if value := bound.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            resolved.attribute.append(value)
            resolved.attribute[-1].name = attribute.name
    return resolved


def _serialized_body(schema: Schema, opset: int, node: NodeProto, inputs: Sequence[Item]) -> bytes:
    def newest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_function:
        return schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    version = newest(schema.context_dependent_function_opset_versions)
    types = [_type_proto(item).SerializeToString() for item in inputs]
    try:
        return schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    except (InferenceError, ValidationError, RuntimeError) as error:
        raise Error(str(error)) from None


def _type_proto(item: Item) -> TypeProto:
    match item:
        case Value():
            return helper.make_tensor_type_proto(data_type(item), [n if is_fixed(n) else None for n in item.lens])
        case TensorSequence(tensors):
            return helper.make_sequence_type_proto(_type_proto(tensors[0] if tensors else None))
    return TypeProto()
