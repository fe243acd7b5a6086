"""Operators that give a symbol its value from data, or check symbols. The host does their work, between launches."""

import numpy as np

from nibble.graph.operator import Op
from nibble.graph.shape import Shape, ShapeError
from nibble_runtime.element_type import Array, ElementType
from nibble_runtime.errors import AssumptionFailed
from nibble_runtime.sizes import Symbol

_NOTHING = Shape(ElementType.BOOL, (0,))


class HostOp(Op):
    """An operator that no kernel holds. Its inputs lie in memory."""

    @property
    def defined(self) -> tuple[Symbol, ...]:
        """The symbols to which it gives values."""
        return ()


class Measure(HostOp, name="measure"):
    """Gives the symbol `size` the value of its input, which is one i64. A value out of its bounds is an error. Ours.

    Its result is empty. Only `After` uses it.
    """

    size: int = 0

    @property
    def symbol(self) -> Symbol:
        if not (symbol := getattr(self.size, "symbol", None)):
            raise ShapeError(f"measures a symbol, not {self.size}")
        return symbol

    @property
    def defined(self) -> tuple[Symbol, ...]:
        return (self.symbol,)

    def shape(self, count: Shape) -> Shape:
        if count.type is not ElementType.I64 or count.elements != 1:
            raise ShapeError(f"{self.symbol} must be measured from one {ElementType.I64}, not {count}")
        return _NOTHING

    def evaluate(self, count: Array) -> Array:
        if not self.symbol.min <= count.item() <= self.symbol.max:
            bounds = f"from {self.symbol.min} to {self.symbol.max}"
            raise AssumptionFailed(f"a computed length must be {bounds}, not {count.item()}")
        return np.empty(0, bool)


class Require(HostOp, name="require"):
    """Fails the run with `message` if `slack` is negative. Its result is empty, and only `After` uses it. Ours."""

    slack: int = 0
    message: str = ""

    def shape(self) -> Shape:
        return _NOTHING

    def evaluate(self) -> Array:
        if self.slack < 0:
            raise AssumptionFailed(self.message)
        return np.empty(0, bool)


class After(Op, name="after"):
    """Its last input, once the `Measure`s and `Require`s before it are done, in their order. Ours.

    It stands at each output of a module that has any, and so keeps them in the graph, ahead of all that they size.
    """

    def shape(self, first: Shape, *rest: Shape) -> Shape:
        return (first, *rest)[-1]

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[-1]
