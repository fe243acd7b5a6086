"""Operators that compute each element from the elements at the same place. Nothing broadcasts implicitly."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from nibble.graph.operator import Op
from nibble.graph.shape import LengthsDiffer, Shape, ShapeError, braces, paired
from nibble_runtime.element_type import Array, ElementType


def precise(x: Array) -> Array:
    """Widens floats to f64, so that a reference result is rounded just once, and leaves anything else as it is."""
    return x if x.dtype.kind in "iub" else x.astype(np.float64)


def saturate(x: Array, type: ElementType) -> Array:
    """Converts floats to integers of `type`, rounding towards zero and saturating. NaN gives 0."""
    low, high = type.limits
    inside = np.where((x > low) & (x < high), x, 0).astype(type.dtype)
    return np.where(x >= high, type.dtype.type(high), np.where(x <= low, type.dtype.type(low), inside))


def check_computable(x: Shape) -> None:
    if x.type is ElementType.FP4X2:
        raise ShapeError(f"{x.type} holds two numbers in a byte; apply unpack_fp4 first")


def check_same_lens(*inputs: Shape) -> None:
    if len({x.lens for x in inputs}) > 1:
        lens = [x.lens for x in inputs]
        raise LengthsDiffer(f"inputs must have equal lengths, not {' and '.join(map(braces, lens))}", paired(*lens))


def check_same_type(*inputs: Shape) -> None:
    if len({x.type for x in inputs}) > 1:
        raise ShapeError(f"inputs must have one type, not {' and '.join(str(x.type) for x in inputs)}")


class Elementwise(Op):
    """A pointwise operator. `function` is its meaning, and `takes` its kind of element: `float`, `int` or any."""

    function: ClassVar[Callable[..., Array]]
    takes: ClassVar[type | None]

    def __init_subclass__(
        cls, name: str | None = None, function: Callable[..., Array] | None = None, takes: type | None = None
    ) -> None:
        super().__init_subclass__(name)
        cls.takes = takes
        if function:
            cls.function = staticmethod(function)

    def common(self, *inputs: Shape) -> Shape:
        check_same_lens(*inputs)
        check_same_type(*inputs)
        check_computable(x := inputs[0])
        if self.takes is (int if x.type.is_float else float):
            raise ShapeError(f"takes {'floats' if self.takes is float else 'integers'}, not {x.type}")
        return x.standard()

    def evaluate(self, *inputs: Array) -> Array:
        return type(self).function(*map(precise, inputs))


class Unary(Elementwise):
    def shape(self, x: Shape) -> Shape:
        return self.common(x)


class Binary(Elementwise):
    def shape(self, a: Shape, b: Shape) -> Shape:
        return self.common(a, b)


class Test(Elementwise):
    def shape(self, x: Shape) -> Shape:
        return self.common(x).standard(ElementType.BOOL)


def _numbers(x: Array) -> Array:
    """Converts booleans to numbers, as NumPy refuses some arithmetic on them."""
    return x.astype(np.uint8) if x.dtype == np.bool_ else x


def _divide(a: Array, b: Array) -> Array:
    """Divides. Integers round towards zero, and a zero divisor gives 0."""
    return a / b if a.dtype.kind == "f" else (_numbers(a) - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Array:
    """Raises to a power. Integers wrap. A negative power of an integer rounds towards zero."""
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where(b < 0, np.where(np.abs(a) == 1, np.power(a, b & 1), 0), np.power(a, np.maximum(b, 0)))


# fmt: off
class Abs(Unary, name="abs", function=np.abs): ...
class Neg(Unary, name="neg", function=lambda x: -_numbers(x)): ...
class Sign(Unary, name="sign", function=lambda x: np.sign(_numbers(x))): ...
class Relu(Unary, name="relu", function=lambda x: np.maximum(x, 0)): ...
class Not(Unary, name="not", function=np.logical_not): ...
class Ceil(Unary, name="ceil", function=np.ceil, takes=float): ...
class Floor(Unary, name="floor", function=np.floor, takes=float): ...
class Nearbyint(Unary, name="nearbyint", function=np.rint, takes=float): ...
class Recip(Unary, name="recip", function=np.reciprocal, takes=float): ...
class Sqrt(Unary, name="sqrt", function=np.sqrt, takes=float): ...
class Rsqrt(Unary, name="rsqrt", function=lambda x: 1 / np.sqrt(x), takes=float): ...
class Exp(Unary, name="exp", function=np.exp, takes=float): ...
class Log(Unary, name="log", function=np.log, takes=float): ...
class Log2(Unary, name="log2", function=np.log2, takes=float): ...
class Erf(Unary, name="erf", function=np.vectorize(math.erf, otypes=[np.float64]), takes=float): ...
class Sigmoid(Unary, name="sigmoid", function=lambda x: 1 / (1 + np.exp(-x)), takes=float): ...
class Sin(Unary, name="sin", function=np.sin, takes=float): ...
class Cos(Unary, name="cos", function=np.cos, takes=float): ...
class Tan(Unary, name="tan", function=np.tan, takes=float): ...
class Asin(Unary, name="asin", function=np.arcsin, takes=float): ...
class Acos(Unary, name="acos", function=np.arccos, takes=float): ...
class Atan(Unary, name="atan", function=np.arctan, takes=float): ...
class Sinh(Unary, name="sinh", function=np.sinh, takes=float): ...
class Cosh(Unary, name="cosh", function=np.cosh, takes=float): ...
class Tanh(Unary, name="tanh", function=np.tanh, takes=float): ...
class Asinh(Unary, name="asinh", function=np.arcsinh, takes=float): ...
class Acosh(Unary, name="acosh", function=np.arccosh, takes=float): ...
class Atanh(Unary, name="atanh", function=np.arctanh, takes=float): ...

class IsNan(Test, name="isnan", function=np.isnan, takes=float): ...
class IsInf(Test, name="isinf", function=np.isinf, takes=float): ...

class Add(Binary, name="add", function=np.add): ...
class Sub(Binary, name="sub", function=lambda a, b: _numbers(a) - b): ...
class Mul(Binary, name="mul", function=np.multiply): ...
class Div(Binary, name="div", function=_divide): ...
class Pow(Binary, name="pow", function=_power): ...
class Max(Binary, name="max", function=np.maximum): ...
class Min(Binary, name="min", function=np.minimum): ...
class Mod(Binary, name="mod", function=np.mod): ...
class Fmod(Binary, name="fmod", function=np.fmod): ...
class Sqdiff(Binary, name="sqdiff", function=lambda a, b: np.square(_numbers(a) - b)): ...
class Prelu(Binary, name="prelu", function=lambda x, slope: np.where(x < 0, x * slope, x)): ...

# As in MIGraphX, these give 0 or 1 in the type of their inputs.
class Equal(Binary, name="equal", function=np.equal): ...
class Greater(Binary, name="greater", function=np.greater): ...
class Less(Binary, name="less", function=np.less): ...
class LogicalAnd(Binary, name="logical_and", function=np.logical_and): ...
class LogicalOr(Binary, name="logical_or", function=np.logical_or): ...
class LogicalXor(Binary, name="logical_xor", function=np.logical_xor): ...

class BitwiseAnd(Binary, name="bitwise_and", function=np.bitwise_and, takes=int): ...
class BitwiseOr(Binary, name="bitwise_or", function=np.bitwise_or, takes=int): ...
class BitwiseXor(Binary, name="bitwise_xor", function=np.bitwise_xor, takes=int): ...
class ShiftLeft(Binary, name="shift_left", function=np.left_shift, takes=int): ...
class ShiftRight(Binary, name="shift_right", function=np.right_shift, takes=int): ...
# fmt: on


class Elu(Unary, name="elu", takes=float):
    alpha: float = 1.0

    def evaluate(self, *inputs: Array) -> Array:
        x = precise(*inputs)
        return np.where(x > 0, x, self.alpha * np.expm1(x))


class LeakyRelu(Unary, name="leaky_relu", takes=float):
    alpha: float = 0.01

    def evaluate(self, *inputs: Array) -> Array:
        x = precise(*inputs)
        return np.where(x > 0, x, self.alpha * x)


class Clip(Elementwise, name="clip", function=lambda x, low, high: np.minimum(np.maximum(x, low), high)):
    def shape(self, x: Shape, low: Shape, high: Shape) -> Shape:
        return self.common(x, low, high)


class Where(Elementwise, name="where", function=np.where):
    """Selects between two values. The condition may have any type; whatever is not zero is true."""

    def shape(self, condition: Shape, a: Shape, b: Shape) -> Shape:
        check_computable(condition)
        check_same_lens(condition, a)
        return self.common(a, b)


class Convert(Elementwise, name="convert"):
    """Changes the element type. Floats round to nearest even and overflow as their type does, to infinity or NaN.

    Floats become integers by `saturate`, and integers wrap. E8M0 keeps the exponent bits of the f32 value.
    """

    target_type: ElementType = ElementType.F16

    def shape(self, x: Shape) -> Shape:
        check_computable(result := self.common(x).standard(self.target_type))
        return result

    def evaluate(self, *inputs: Array) -> Array:
        x = precise(*inputs)
        if self.target_type is ElementType.E8M0:
            return (x.astype(np.float32).view(np.uint32) >> 23).astype(np.uint8).view(self.target_type.dtype)
        return saturate(x, self.target_type) if self.target_type.is_integer and x.dtype.kind == "f" else x


class BitCast(Elementwise, name="bit_cast"):
    target_type: ElementType = ElementType.F32

    def shape(self, x: Shape) -> Shape:
        if x.type.size != self.target_type.size or self.target_type is ElementType.BOOL:
            raise ShapeError(f"the bits of {x.type} cannot be read as {self.target_type}")
        return x.standard(self.target_type)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].view(self.target_type.dtype)
