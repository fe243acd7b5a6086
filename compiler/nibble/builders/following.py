"""Follows shape arithmetic: what a small tensor holds, in terms of symbolic lengths.

The result is an array of objects. Whatever cannot be said exactly is `Unknown`, and is left to a kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from math import isfinite, lcm
from operator import add, mul, neg, sub
from typing import Any

import numpy as np

from nibble.graph import Array, ElementType, Op, Value, ops, reference
from nibble_runtime.sizes import Length, Size, assume, hint, maximum, minimum, proved

HEADROOM = 1 << 10
"""A length is taken to fit a type if this many times its likely value would. A run then checks that it does."""


@dataclass(frozen=True)
class Unknown:
    """Element `index` of the flattened `value`, which only a kernel can give."""

    value: Value
    index: int


@dataclass(frozen=True)
class Ratio:
    """A float that is the rounded quotient of a length and a positive number."""

    numerator: Length
    denominator: int = 1

    @property
    def is_exact(self) -> bool:
        return self.denominator.bit_count() == 1


def is_number(element: object) -> bool:
    return isinstance(element, int | float)


def objects(items: Sequence[object], lens: Sequence[int]) -> Array:
    return np.fromiter(items, object, len(items)).reshape(lens)


def unknown(value: Value) -> Array:
    return objects([Unknown(value, index) for index in range(value.shape.elements)], value.lens)


def follow(value: Value, inputs: Sequence[Array]) -> Array:
    """What `value` holds, given what its inputs hold."""
    match value.op:
        case ops.Iota(start, length):
            return objects([start + i for i in range(length)], value.lens)
        case _ if value.symbols:
            return unknown(value)
        case ops.Reshaping() | ops.Transpose() | ops.Broadcasting() | ops.Strided() | ops.Concat():
            return _as_array(value.op.evaluate(*inputs))
        case ops.Gather() | ops.Scatter(ops.ScatterReduction.none) if all(map(is_number, inputs[1].flat)):
            return _as_array(value.op.evaluate(inputs[0], inputs[1].astype(np.int64), *inputs[2:]))
        case ops.Elementwise():
            return _elementwise(value, inputs)
        case ops.Reduce(axes) if type(value.op) in _REDUCTIONS and value.type.is_integer and inputs[0].size:
            if all(isinstance(n, int | Size) for n in inputs[0].flat):
                rows = np.moveaxis(inputs[0], axes, range(-len(axes), 0)).reshape(value.shape.elements, -1)
                totals = [_typed(reduce(_REDUCTIONS[type(value.op)], row), value.type) for row in rows]
                return _completed(value, totals)
    return unknown(value)


def _as_array(result: object) -> Array:
    """NumPy gives the object itself in place of an array of rank 0."""
    return result if isinstance(result, np.ndarray) else objects([result], ())


def _completed(value: Value, elements: Sequence[object]) -> Array:
    return objects([Unknown(value, i) if x is None else x for i, x in enumerate(elements)], value.lens)


def _elementwise(value: Value, inputs: Sequence[Array]) -> Array:
    stand_ins = [
        np.array([n if is_number(n) else 1 for n in held.flat], x.type.dtype).reshape(x.lens)
        for x, held in zip(value.inputs, inputs, strict=True)
    ]
    numbers = reference.apply(value, stand_ins).ravel().tolist()
    places = zip(numbers, zip(*(x.flat for x in inputs), strict=True), strict=True)
    return _completed(value, [n if all(map(is_number, each)) else _element(value, each) for n, each in places])


def _element(value: Value, operands: Sequence[Any]) -> object:
    """One element of an elementwise `value`, or None if it is unknown."""
    if isinstance(value.op, ops.Where) and is_number(operands[0]):
        return operands[1 if operands[0] else 2]
    if any(isinstance(x, Unknown) for x in operands):
        return None
    if any(x.type.is_float for x in value.inputs):
        result = _of_floats(value, operands)
    elif isinstance(value.op, ops.Convert):
        result = Ratio(operands[0]) if value.type.is_float else operands[0]
    else:
        rule = _INTEGER_RULES.get(type(value.op))
        result = rule(*(int(n) if is_number(n) else n for n in operands)) if rule else None
    return _typed(result, value.type)


def _typed(result: Length | Ratio | None, type: ElementType) -> object:
    """`result`, if `type` holds it exactly."""
    if result is None or type is ElementType.BOOL:
        return None if result is None or isinstance(result, Ratio) else _truth(result)
    if isinstance(result, Ratio):
        import ml_dtypes  # Slow to import, and a saved program runs without it.

        limit = 2 << ml_dtypes.finfo(type.dtype).nmant
        fits = result.denominator <= limit and _fits(result.numerator, -limit, limit)
        return result if fits and isinstance(result.numerator, Size) else None
    if type is ElementType.I64 and isinstance(result, Size):  # No tensor has that many elements.
        return result
    return result if _fits(result, *map(int, type.limits)) else None


def _fits(n: Length, least: int, most: int) -> bool:
    if proved(n >= least) and proved(n <= most):
        return True
    return least < 0 and hint(abs(n)) * HEADROOM <= most and assume(n >= least) and assume(n <= most)


def _is_positive(n: Length) -> Length:
    """1 or 0."""
    return minimum(maximum(n, 0), 1)


def _truth(n: Length) -> Length:
    return _is_positive(abs(n))


def _quotient(a: Length, b: Length) -> Length | None:
    """Divides as a kernel does, towards zero."""
    if not (b and proved(b >= 0)):
        return None
    return a // b if proved(a >= 0) else maximum(a, 0) // b - maximum(-a, 0) // b


_INTEGER_RULES: dict[type[Op], Callable[..., Any]] = {
    ops.Add: add,
    ops.Sub: sub,
    ops.Mul: mul,
    ops.Div: _quotient,
    ops.Mod: lambda a, b: a % b if proved(b > 0) else None,
    ops.Fmod: lambda a, b: a % b if proved(b > 0) and proved(a >= 0) else None,
    ops.Neg: neg,
    ops.Abs: abs,
    ops.Relu: lambda n: maximum(n, 0),
    ops.Min: minimum,
    ops.Max: maximum,
    ops.Clip: lambda n, low, high: minimum(maximum(n, low), high),
    ops.Less: lambda a, b: _is_positive(b - a),
    ops.Greater: lambda a, b: _is_positive(a - b),
    ops.Equal: lambda a, b: 1 - _truth(a - b),
    ops.Not: lambda n: 1 - _truth(n),
    ops.LogicalAnd: lambda a, b: minimum(_truth(a), _truth(b)),
    ops.LogicalOr: lambda a, b: maximum(_truth(a), _truth(b)),
    ops.Where: lambda condition, a, b: b + _truth(condition) * (a - b),
}

_REDUCTIONS: dict[type[Op], Callable[[Any, Any], Any]] = {
    ops.ReduceSum: add,
    ops.ReduceProd: mul,
    ops.ReduceMin: minimum,
    ops.ReduceMax: maximum,
}


def as_ratio(element: object) -> Ratio | None:
    if isinstance(element, int | Size):
        return Ratio(element)
    if isinstance(element, float):
        return Ratio(*element.as_integer_ratio()) if isfinite(element) else None
    return element if isinstance(element, Ratio) else None


def _of_floats(value: Value, operands: Sequence[Any]) -> Length | Ratio | None:
    """A quotient of whole numbers that fit a float never rounds to a whole number, so it has the exact one's floor."""
    ratios = [ratio for x in operands if (ratio := as_ratio(x))]
    if len(ratios) < len(operands):
        return None
    match value.op, ratios:
        case ops.Floor(), [x]:
            return Ratio(x.numerator // x.denominator)
        case ops.Ceil(), [x]:
            return Ratio(-(-x.numerator // x.denominator))
        case ops.Convert(target), [x] if target.is_integer:
            return _quotient(x.numerator, x.denominator)
        case _ if not all(x.is_exact for x in ratios):
            return None
        case ops.Convert(target), [x] if target.is_float:
            return x
        case ops.Mul(), [a, b]:
            return Ratio(a.numerator * b.numerator, a.denominator * b.denominator)
        case ops.Div(), [a, Ratio(int(divisor), scale)] if divisor:
            factor = Fraction(scale, divisor * a.denominator)
            return Ratio(a.numerator * factor.numerator, factor.denominator)
        case ops.Add() | ops.Sub() | ops.Neg() | ops.Min() | ops.Max() as op, _:
            shared = lcm(*(x.denominator for x in ratios))
            return Ratio(_INTEGER_RULES[type(op)](*(x.numerator * (shared // x.denominator) for x in ratios)), shared)
    return None
