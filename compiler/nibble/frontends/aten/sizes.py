"""PyTorch's symbolic numbers, such as `SymInt`s, as numbers and as Nibble's lengths."""

import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from types import CodeType
from typing import Any, NoReturn

import sympy
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._pytree import tree_leaves
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from nibble.graph import Value
from nibble_runtime.errors import Error
from nibble_runtime.sizes import LONGEST, Length, NeedsValue, Symbol, maximum, minimum

Symbolic = SymInt | SymFloat | SymBool

Sizer = Callable[[Any], Any]
"""Says what a number that may be symbolic stands for: `hinted`, `as_size`, or `evaluated` at some values."""

UNKNOWN = "a shape or a number is not known until the graph runs"

_OPERATIONS: dict[type, Callable[[Length, Length], Length]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    sympy.Max: maximum,
    sympy.Min: minimum,
    functions.PowByNatural: operator.pow,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Max: maximum,
    functions.Min: minimum,
}


class FloatInput:
    """A float that each run supplies. Arithmetic on tensors can take it, and an operator's attribute cannot."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def _refuse(self, *_: object) -> NoReturn:
        raise NeedsValue("needs a fixed float, not one that is computed from a length")

    __float__ = __bool__ = _refuse


def symbol_names(traced: object) -> set[str]:
    """The symbols in traced numbers, and in the lengths of traced tensors."""
    numbers = (n for x in tree_leaves(traced) for n in (x.shape if isinstance(x, Tensor) else [x]))
    return {symbol.name for n in numbers if isinstance(n, Symbolic) for symbol in n.node.expr.free_symbols}


def hinted(number: Any) -> Any:
    """The value that it had when it was traced. Unlike `int`, this adds no guard."""
    if not isinstance(number, Symbolic):
        return number
    if number.node.hint is None:
        raise Error(UNKNOWN)
    return number.node.hint


def formula(number: Any) -> CodeType:
    """Python that computes a traced number from its symbols."""
    return _code(number.node.expr if isinstance(number, Symbolic) else number)


@lru_cache(maxsize=1 << 12, typed=True)
def _code(expression: Any) -> CodeType:
    return compile(PythonPrinter().doprint(expression), "<traced number>", "eval")


def computed(code: CodeType, values: Mapping[str, Any]) -> Any:
    return eval(code, SYMPY_INTERP, values)  # As PyTorch evaluates its guards.


def evaluated(values: Mapping[str, Any], number: Any) -> Any:
    return computed(formula(number), values) if isinstance(number, Symbolic) else number


def as_size(number: Any) -> Any:
    """A traced integer as a length, whose symbols have the ranges that PyTorch guards."""
    return _length(number.node.expr, number.node.shape_env.var_to_range) if isinstance(number, Symbolic) else number


def _length(expression: Any, ranges: Mapping[sympy.Symbol, Any]) -> Length:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol and expression.is_integer:
        span = ranges[expression]
        least, most = (int(min(max(end, -LONGEST), LONGEST)) for end in (span.lower, span.upper))
        return Symbol(expression.name, least, max(most, min(least + 1, LONGEST))).size
    if operation := _OPERATIONS.get(type(expression)):
        return reduce(operation, (_length(x, ranges) for x in expression.args))
    if isinstance(expression, functions.FloorToInt | functions.CeilToInt | functions.TruncToInt):
        a, b = (_length(x, ranges) for x in _ratio(*expression.args))
        is_up = isinstance(expression, functions.CeilToInt)
        is_up |= isinstance(expression, functions.TruncToInt) and bool(a * b < 0)
        return -(-a // b) if is_up else a // b
    raise NeedsValue(f"needs a fixed number, not {expression}")


def _ratio(expression: Any) -> tuple[Any, Any]:
    """A float as a quotient of integers: `n / 8`, or `n` times a scale that is short enough to multiply exactly."""
    if isinstance(expression, functions.IntTrueDiv):
        return expression.args
    scale, rest = expression.as_coeff_Mul()
    numerator, denominator = float(scale).as_integer_ratio()
    if isinstance(rest, functions.ToFloat) and abs(numerator) < 1 << 20:
        return rest.args[0] * numerator, sympy.Integer(denominator)
    raise NeedsValue(f"needs a fixed number, not {expression}")
