"""Translates a graph into a function of the `migraphx` dialect."""

from nibble.lowering.translate.to_mlir import add_function

__all__ = ["add_function"]
