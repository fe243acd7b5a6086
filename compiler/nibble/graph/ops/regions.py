"""Loops and branches: operators that run modules of their own. Each value is one of the results of such a run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np

from nibble.graph.ops.sizing import HostOp
from nibble.graph.shape import Shape, ShapeError, braces
from nibble_runtime.element_type import Array, ElementType
from nibble_runtime.errors import Error
from nibble_runtime.sizes import Symbol, evaluate, maximum, solve, substituted, symbols_in

__all__ = ["Branch", "Loop", "Region"]


def _symbol(size: int, role: str) -> Symbol:
    if not (symbol := getattr(size, "symbol", None)):
        raise ShapeError(f"{role} must be a symbol, not {size}")
    return symbol


def _check_flag(x: Shape) -> None:
    if x.type is not ElementType.I64 or x.elements != 1:
        raise ShapeError(f"a condition must be one {ElementType.I64}, not {x}")


def _is_set(flag: Array) -> bool:
    if flag.item() not in (0, 1):
        raise Error(f"a condition must be 0 or 1, not {flag.item()}")
    return bool(flag.item())


def evaluated(module: Any, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
    """The outputs of a module."""
    from nibble.graph import reference

    return reference.evaluate(module.outputs, dict(zip(module.parameters, inputs, strict=True)), sizes)


Call = Callable[[Any, Sequence[Array], Mapping[str, int]], list[Array]]


class Region(HostOp):
    """An operator that runs modules. The values that differ only in `result` come of one run."""

    result: int = 0
    sizes: tuple[int, ...] = ()
    """Symbols that stand for the lengths that it decides."""

    module_fields: ClassVar[tuple[str, ...]]

    @property
    def modules(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.module_fields)

    def with_modules(self, modules: Sequence[Any]) -> Self:
        return self.replace(**dict(zip(self.module_fields, modules, strict=True)))

    @cached_property
    def whole(self) -> Self:
        """What the operators of all its results have in common."""
        return self.replace(result=0) if self.result else self

    @property
    def defined(self) -> tuple[Symbol, ...]:
        return tuple(_symbol(size, "each of its sizes") for size in self.sizes)

    @cached_property
    def inner_symbols(self) -> frozenset[Symbol]:
        """The symbols that have values only inside its modules."""
        return frozenset(x for module in self.modules for x in module.defined)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        own = [x for name, x in self.attributes().items() if name not in self.module_fields]
        return symbols_in(own).union(*(module.symbols for module in self.modules)) - self.inner_symbols

    def at(self, lengths: Mapping[str, int]) -> Self:
        own = {x.name for x in (*self.defined, *self.inner_symbols)}
        lengths = {name: n for name, n in lengths.items() if name not in own}
        attributes = self.attributes().items()
        return self.replace(
            **{name: x.at(lengths) if name in self.module_fields else substituted(x, lengths) for name, x in attributes}
        )

    def shape(self, *inputs: Shape) -> Shape:
        if None in self.modules:
            raise ShapeError(f"needs its modules: {', '.join(self.module_fields)}")
        if not 0 <= self.result < len(shapes := self.shapes(inputs)):
            raise ShapeError(f"has no result {self.result}")
        return shapes[self.result]

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        """The shapes of all its results."""
        raise NotImplementedError

    def evaluate(self, *inputs: Array) -> Array:
        return self.run(inputs, {})[self.result]

    def run(self, inputs: Sequence[Array], sizes: dict[str, int], call: Call = evaluated) -> list[Array]:
        """Computes all its results, and adds the symbols that it defines to `sizes`. `call` runs a module."""
        raise NotImplementedError

    def _check_fit(self, given: Sequence[Shape], wanted: Sequence[Shape], role: str) -> None:
        """Types and lengths must agree, but where one of `sizes` is wanted."""

        def fits(a: Shape, b: Shape) -> bool:
            are_alike = (a.type, a.rank) == (b.type, b.rank)
            return are_alike and all(m == n or n in self.sizes for m, n in zip(a.lens, b.lens, strict=True))

        if len(given) != len(wanted) or not all(map(fits, given, wanted)):
            raise ShapeError(f"{role} must be {list(map(str, wanted))}, not {list(map(str, given))}")
        assigned = [n for x in wanted for n in x.lens if n in self.sizes]
        if len(assigned) != len(set(assigned)):
            raise ShapeError(f"each of the sizes {braces(self.sizes)} must stand for just one axis")

    def assignments(self, wanted: Sequence[Shape], given: Sequence[Shape]) -> dict[Symbol, int]:
        """The length in `given` that each of `sizes` stands for in `wanted`."""
        pairs = (pair for a, b in zip(wanted, given, strict=True) for pair in zip(a.lens, b.lens, strict=True))
        return {_symbol(size, "a size"): length for size, length in pairs if size in self.sizes}

    def _measured(self, wanted: Sequence[Shape], arrays: Sequence[Array]) -> dict[str, int]:
        pairs = (
            pair for x, array in zip(wanted, arrays, strict=True) for pair in zip(x.lens, array.shape, strict=True)
        )
        return solve(pair for pair in pairs if pair[0] in self.sizes)


def _shapes_of(values: Sequence[Any]) -> list[Shape]:
    return [x.shape.standard() for x in values]


class Loop(Region, name="repeat"):
    """Runs `body` `count` times, with the symbol `counter` at 0, 1 and so on. Ours.

    The body takes the inputs, of which the first `carried` are its own first outputs from the second trip on. The
    results are the last carried values, and then each further output, stacked over the trips. A carried value may
    change its length on an axis for which the body's parameter has one of `sizes`.
    """

    body: Any = None
    counter: int = 0
    count: int = 0
    carried: int = 0
    conditional: bool = False
    """Whether the first carried value, one i64, ends the loop when it is 0 and not 1."""
    trips: int = 0
    """For a conditional loop that stacks outputs, a symbol for the number of trips that it makes."""

    module_fields = ("body",)

    @property
    def counter_symbol(self) -> Symbol:
        return _symbol(self.counter, "the counter")

    @property
    def defined(self) -> tuple[Symbol, ...]:
        return super().defined + ((_symbol(self.trips, "trips"),) if self.trips else ())

    @cached_property
    def inner_symbols(self) -> frozenset[Symbol]:
        return self.body.defined | {self.counter_symbol}

    @cached_property
    def states(self) -> list[Shape]:
        """The shapes of the carried values."""
        return _shapes_of(self.body.parameters[: self.carried])

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if not int(self.conditional) <= self.carried <= min(len(inputs), len(self.body.outputs)):
            raise ShapeError(f"cannot carry {self.carried} values")
        outputs = _shapes_of(self.body.outputs)
        self._check_fit(inputs, _shapes_of(self.body.parameters), "its inputs")
        self._check_fit(outputs[: self.carried], self.states, "the body's first outputs")
        if set(self.sizes) - {n for x in self.states for n in x.lens}:
            raise ShapeError(f"each of the sizes {braces(self.sizes)} must be a length of a carried value")
        if self.conditional:
            _check_flag(inputs[0])
        stacked = outputs[self.carried :]
        if varying := symbols_in((*inputs, *stacked, self.count)) & (self.inner_symbols | set(self.defined)):
            raise ShapeError(f"no input, count or stacked output may depend on {min(map(str, varying))}")
        if stacked and self.conditional and not self.trips:
            raise ShapeError("a conditional loop that stacks outputs needs a symbol for its trips")
        trips = self.trips or maximum(self.count, 0)
        return [*self.states, *(Shape(y.type, (trips, *y.lens)) for y in stacked)]

    def run(self, inputs: Sequence[Array], sizes: dict[str, int], call: Call = evaluated) -> list[Array]:
        state, fixed, steps = list(inputs[: self.carried]), inputs[self.carried :], list[list[Array]]()
        sizes |= self._measured(self.states, state)
        while len(steps) < evaluate(self.count, sizes) and (not self.conditional or _is_set(state[0])):
            outputs = call(self.body, [*state, *fixed], sizes | {self.counter_symbol.name: len(steps)})
            state = outputs[: self.carried]
            steps.append(outputs[self.carried :])
            sizes |= self._measured(self.states, state)
        sizes |= solve([(self.trips, len(steps))])
        stacked = (
            np.array([step[i] for step in steps], y.type.dtype).reshape(len(steps), *substituted(y.lens, sizes))
            for i, y in enumerate(self.body.outputs[self.carried :])
        )
        return [*state, *stacked]


class Branch(Region, name="branch"):
    """Runs `then` if its first input, one i64, is 1, and `otherwise` if it is 0. Both take the other inputs. Ours."""

    then: Any = None
    otherwise: Any = None
    lens: tuple[int, ...] = ()
    """The lengths of all results, one after another. Where the two modules differ, each is one of `sizes`."""

    module_fields = ("then", "otherwise")

    def _results(self) -> Iterator[Shape]:
        ends = list(accumulate((y.rank for y in self.then.outputs), initial=0))
        if ends[-1] != len(self.lens):
            raise ShapeError(f"its results have {ends[-1]} axes in all, so lens cannot be {braces(self.lens)}")
        return (Shape(y.type, self.lens[a:b]) for y, (a, b) in zip(self.then.outputs, pairwise(ends), strict=True))

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if not inputs:
            raise ShapeError("needs a condition")
        _check_flag(inputs[0])
        results = list(self._results())
        for name, module in zip(self.module_fields, self.modules, strict=True):
            self._check_fit(inputs[1:], _shapes_of(module.parameters), f"the inputs of {name}")
            self._check_fit(_shapes_of(module.outputs), results, f"the outputs of {name}")
        if set(self.sizes) - set(self.lens) or symbols_in(self.lens) & self.inner_symbols:
            raise ShapeError(f"lens must hold each of the sizes {braces(self.sizes)}, and no symbol of a module's own")
        return results

    def run(self, inputs: Sequence[Array], sizes: dict[str, int], call: Call = evaluated) -> list[Array]:
        outputs = call(self.then if _is_set(inputs[0]) else self.otherwise, inputs[1:], sizes)
        sizes |= self._measured(list(self._results()), outputs)
        return outputs
