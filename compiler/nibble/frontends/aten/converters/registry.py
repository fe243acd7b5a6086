"""The registry of ATen converters. One takes the result's shape, as PyTorch infers it, and the operator's arguments:

    @converts(aten.permute)
    def permute(out: Shape, x: Value, axes: Axes) -> Value: ...

Arguments such as `dtype` and `memory_format` are not passed. What it returns is converted to the result's type. It
raises `Error`, with the reason, to leave the operator to PyTorch. Lengths and integers may be symbolic.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

from nibble.builders.arguments import require
from nibble.builders.basic import full
from nibble.frontends.aten.sizes import FloatInput
from nibble.graph import ElementType, Value
from nibble_runtime.sizes import LONGEST, Size, assume, is_fixed

aten = torch.ops.aten

Axes = Sequence[int]
TensorOrScalar = Value | FloatInput | float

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
    if isinstance(x := x.value if isinstance(x, FloatInput) else x, Value):
        return (x.convert(ElementType.I64) if x.type.is_float and type.is_integer else x).convert(type)
    require(not isinstance(x, complex), "complex numbers are not supported")
    if type.is_integer:
        low, high = type.limits
        require(assume(x >= low) and assume(x <= high), f"{x} is outside the range of {type.dtype}")
    if isinstance(x, Size):
        require(assume(x >= -LONGEST) and assume(x <= LONGEST), f"{x} is past ±{LONGEST}")
    return full((), x, type)


def aligned(x: Value, lens: Sequence[int]) -> Value:
    """`x` with the last of `lens` for its own symbolic lengths, where the two must be equal. A run checks that."""
    for axis, wanted in zip(reversed(range(x.rank)), reversed(lens), strict=False):
        own = x.lens[axis]
        if own not in (1, wanted) and not is_fixed(own, wanted) and assume(own >= wanted) and assume(own <= wanted):
            x = x.slice(axis, 0, wanted)
    return x
