"""Registers parsers for custom ONNX operators."""

from nibble.frontends.onnx.parser import (
    Floats,
    Graph,
    Ints,
    Node,
    Parser,
    Strings,
    find_parser,
    parses,
    registered,
    require,
)

__all__ = ["Floats", "Graph", "Ints", "Node", "Parser", "Strings", "find_parser", "parses", "registered", "require"]
