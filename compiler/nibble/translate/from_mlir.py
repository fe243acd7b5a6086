"""Raises a function of the `migraphx` dialect to a graph."""

from nibble.lowering.translate.from_mlir import raise_function

__all__ = ["raise_function"]
