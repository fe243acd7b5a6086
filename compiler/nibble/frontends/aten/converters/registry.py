"""The registry of ATen converters. One takes the result's shape, as PyTorch infers it, and the operator's arguments:

    @converts(aten.permute)
    def permute(out: Shape, x: Value, axes: Axes) -> Value: ...

Arguments such as `dtype` and `memory_format` are not passed. What it returns is converted to the result's type. It
raises `Error`, with the reason, to leave the operator to PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

from nibble.builders.arguments import require
from nibble.builders.basic import full
from nibble.graph import ElementType, Value

aten = torch.ops.aten

Axes = Sequence[int]
TensorOrScalar = Value | float

Function = TypeVar("Function", bound=Callable[..., Any])

CONVERTERS: dict[object, Callable[..., Any]] = {}


class Checked(NamedTuple):
    """A result that PyTorch refuses to compute unless every element of `valid` is true."""

    value: Value
    valid: Value


def converts(*operators: OpOverload | OpOverloadPacket) -> Callable[[Function], Function]:
    """Registers a converter. A packet stands for all of its overloads."""

    def register(function: Function) -> Function:
        for op in operators:
            overloads = [getattr(op, name) for name in op.overloads()] if isinstance(op, OpOverloadPacket) else [op]
            CONVERTERS.update(dict.fromkeys(overloads, function))
        return function

    return register


def cast(x: TensorOrScalar, type: ElementType) -> Value:
    """Converts `x` as PyTorch does. A float becomes a narrow integer by way of i64, so that it wraps."""
    if isinstance(x, Value):
        return (x.convert(ElementType.I64) if x.type.is_float and type.is_integer else x).convert(type)
    require(not isinstance(x, complex), "complex numbers are not supported")
    require(not type.is_integer or type.limits[0] <= x <= type.limits[1], f"{x} is outside the range of {type.dtype}")
    return full((), x, type)
