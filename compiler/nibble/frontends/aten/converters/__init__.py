"""The converter of each ATen operator, mostly a call of a builder. Start at `registry`."""

from nibble.frontends.aten.converters import layers, movement, pointwise, reductions
from nibble.frontends.aten.converters.registry import CONVERTERS, Checked, aten

__all__ = ["CONVERTERS", "Checked", "aten", "layers", "movement", "pointwise", "reductions"]
