"""Registers parsers for custom ONNX operators."""

from nibble.builders.arguments import Floats, Ints, Strings, require
from nibble.frontends.onnx.parser import Graph, Node, Parser, find_parser, parses, registered

__all__ = ["Floats", "Graph", "Ints", "Node", "Parser", "Strings", "find_parser", "parses", "registered", "require"]

registered()  # Loads Nibble's own parsers now, so that the user's come later and replace them.
