"""How each ATen operator is spelt in the graph, mostly by way of the ONNX parsers. Start at `registry`."""

from nibble.frontends.aten.converters import layers, movement, pointwise, reductions
from nibble.frontends.aten.converters.registry import CONVERTERS, Checked, aten

__all__ = ["CONVERTERS", "Checked", "aten", "layers", "movement", "pointwise", "reductions"]
