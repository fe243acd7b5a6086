"""Matches a node's inputs and attributes to a parser's parameters, converting each as its annotation asks."""

from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np
from onnx import AttributeProto, NodeProto, helper

from nibble.builders.arguments import Computed, Count, Floats, Ints, Lens, Offsets, Strings
from nibble.builders.layout import offsets_in
from nibble.builders.limits import check_computed
from nibble.frontends.onnx.parser import Graph, Node, Parser
from nibble.frontends.onnx.types import Item, TensorSequence
from nibble.graph import Array, ElementType, Value
from nibble.graph.value import empty, literal
from nibble_runtime.errors import Error

_ATTRIBUTE_KINDS: dict[object, tuple[int, ...]] = {
    int: (AttributeProto.INT,),
    Count: (AttributeProto.INT,),
    bool: (AttributeProto.INT,),
    float: (AttributeProto.FLOAT, AttributeProto.INT),
    str: (AttributeProto.STRING,),
    Ints: (AttributeProto.INTS,),
    Computed: (AttributeProto.INTS,),
    Lens: (AttributeProto.INTS,),
    Offsets: (AttributeProto.INTS,),
    Floats: (AttributeProto.FLOATS, AttributeProto.INTS),
    Strings: (AttributeProto.STRINGS,),
    Value: (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR),
    Graph: (AttributeProto.GRAPH,),
}


def attribute_faults(parser: Parser, proto: NodeProto) -> Iterator[str]:
    """Why `parser` would refuse each attribute that it refuses. This needs none of the inputs."""
    takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parser.parameters.values())
    for attribute in proto.attribute:
        if (parameter := _attribute_parameter(parser, attribute.name)) is None:
            if not takes_any:
                yield f"the attribute {attribute.name!r} is not supported"
        elif not attribute.ref_attr_name and (fault := _value_fault(attribute, _required(parameter.annotation))):
            yield fault
    given = {"node", *(attribute.name for attribute in proto.attribute)}
    for name, parameter in parser.parameters.items():
        if parameter.kind is Parameter.KEYWORD_ONLY and parameter.default is Parameter.empty and name not in given:
            yield f"the attribute {name!r} is required"


def attribute_names(parser: Parser) -> list[str]:
    return [name for name in parser.parameters if _attribute_parameter(parser, name)]


def used_attributes(parser: Parser, proto: NodeProto) -> list[AttributeProto]:
    return [attribute for attribute in proto.attribute if _attribute_parameter(parser, attribute.name)]


def plain_value(attribute: AttributeProto) -> Any:
    """The attribute's value as a number, a string or a tuple of either."""
    value = helper.get_attribute_value(attribute)
    return tuple(map(_decoded, value)) if isinstance(value, list) else _decoded(value)


def call(parser: Parser, inputs: Sequence[Item], attributes: Mapping[str, Any], node: Node) -> list[Item]:
    """Calls `parser`, and gives the node's outputs. `attribute_faults` must have found no fault."""
    keywords = dict(attributes)
    if "node" in parser.parameters:
        keywords["node"] = node
    left = list(inputs)
    arguments = []
    for name, parameter in parser.parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            arguments += [_argument(parameter, item, node) for item in left]
            left = []
        elif parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
            item = left.pop(0) if left else None
            from_attribute = keywords.pop(name, None)
            use_attribute = item is None and from_attribute is not None
            if use_attribute and parameter.annotation == Computed:
                from_attribute = literal(from_attribute, ElementType.I64)
            arguments.append(from_attribute if use_attribute else _argument(parameter, item, node))
        elif isinstance(parameter.default, float):  # A float attribute is an f32, its default too.
            keywords.setdefault(name, float(np.float32(parameter.default)))
    if any(item is not None for item in left):
        raise Error(f"takes at most {len(arguments)} inputs, not {len(inputs)}")
    result = parser.function(*arguments, **keywords)
    return list(result) if isinstance(result, tuple | list) else [result]


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (UnionType, Union) else (annotation,)


def _required(annotation: Any) -> Any:
    """`T` for `T | None`."""
    return next(kind for kind in _alternatives(annotation) if kind is not NoneType)


def _attribute_parameter(parser: Parser, name: str) -> Parameter | None:
    parameter = parser.parameters.get(name)
    if parameter is None or name == "node" or parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
        return None
    is_tensor = _required(parameter.annotation) in (Value, TensorSequence, Array)
    return None if is_tensor and parameter.kind is not Parameter.KEYWORD_ONLY else parameter


def _value_fault(attribute: AttributeProto, wanted: Any) -> str | None:
    choices = get_args(wanted) if get_origin(wanted) is Literal else ()
    kinds = _ATTRIBUTE_KINDS[type(choices[0]) if choices else wanted]
    if attribute.type not in kinds:
        expected, found = map(AttributeProto.AttributeType.Name, (kinds[0], attribute.type))
        return f"the attribute {attribute.name!r} must be of type {expected}, not {found}"
    if choices and (value := plain_value(attribute)) not in choices:
        return f"{attribute.name}={value!r} is not supported; it must be {' or '.join(map(repr, choices))}"
    return None


def _argument(parameter: Parameter, item: Item, node: Node) -> Any:
    kinds = _alternatives(parameter.annotation)
    if item is None and parameter.default is not Parameter.empty:
        return parameter.default
    if (Value if isinstance(item, Value) else type(item)) in kinds:
        return item
    if item is None:
        raise Error(f"the input {parameter.name!r} is required")
    if TensorSequence in kinds or not isinstance(item, Value):
        raise Error(f"the input {parameter.name!r} must be a {'tensor' if Value in kinds else 'sequence'}")
    return _folded(parameter.name, item, _required(parameter.annotation), node)


def _folded(name: str, x: Value, wanted: Any, node: Node) -> Any:
    if wanted in (int, Ints, Count, Lens, Offsets, Computed) and x.type.is_float:
        raise Error(f"the input {name!r} must hold integers, not {x.type}")
    if wanted in (int, float, bool, Count):
        if x.shape.elements != 1:
            raise Error(f"the input {name!r} must hold one number, not {x.shape.elements}")
        return node.folder.measured(x) if wanted == Count else wanted(node.contents(x).item())
    check_computed(x.shape.elements, f"the input {name!r}")
    x = x if x.shape.elements else empty(x.shape)
    if wanted in (Lens, Offsets, Computed):
        return node.folder.lengths(x) if wanted == Lens else offsets_in(x, node.folder) if wanted == Offsets else x
    contents = node.contents(x)
    return tuple(map(get_args(wanted)[0], contents.flat)) if wanted in (Ints, Floats) else contents
