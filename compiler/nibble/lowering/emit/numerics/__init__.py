"""Conversions and elementary functions for every target, on scalars and vectors, with no call to any library."""

from collections.abc import Callable
from functools import partial

from nibble.lowering.emit.numerics import exponentials, floats, logarithms, remainder, trigonometry
from nibble.lowering.emit.numerics.conversions import narrow, widen
from nibble.lowering.emit.ssa import Val, intrinsic

__all__ = ["FUNCTIONS", "narrow", "widen"]

FUNCTIONS: dict[str, Callable[..., Val]] = {
    "math.absf": abs,
    "math.copysign": floats.copysign,
    "math.floor": partial(intrinsic, "llvm.floor"),
    "math.ceil": partial(intrinsic, "llvm.ceil"),
    "math.roundeven": partial(intrinsic, "llvm.roundeven"),
    "math.sqrt": floats.sqrt,
    "math.rsqrt": lambda x: 1 / floats.sqrt(x),
    "math.exp": exponentials.exp,
    "math.erf": exponentials.erf,
    "math.sinh": exponentials.sinh,
    "math.cosh": exponentials.cosh,
    "math.tanh": exponentials.tanh,
    "math.log": logarithms.log,
    "math.log2": logarithms.log2,
    "math.powf": logarithms.power,
    "math.asinh": logarithms.asinh,
    "math.acosh": logarithms.acosh,
    "math.atanh": logarithms.atanh,
    "math.sin": trigonometry.sin,
    "math.cos": trigonometry.cos,
    "math.tan": trigonometry.tan,
    "math.asin": trigonometry.asin,
    "math.acos": trigonometry.acos,
    "math.atan": trigonometry.atan,
    "arith.remf": remainder.fmod,
}
"""What stands in for each MLIR op, on f32 and on f64."""
