"""Constant folding for the values that decide shapes, on demand and each only once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from nibble.builders.limits import check_computed
from nibble.graph import Array, Module, Value, ops, reference
from nibble.graph.module import in_order, with_inputs
from nibble.graph.value import literal, parameter
from nibble_runtime.errors import Error
from nibble_runtime.sizes import LONGEST, Length, NeedsValue

Evaluate = Callable[[Module, Mapping[str, Array]], Sequence[Array]]
"""Runs a module on the named inputs, on the target that the model is being compiled for."""

SHAPE_SIZED = 64
"""The most elements that are still folded in NumPy: such arithmetic is about shapes, and not worth a kernel."""


class Undecided(Error):
    """A shape depends on the values of `inputs`, and they were not given."""

    def __init__(self, inputs: frozenset[str]) -> None:
        super().__init__(f"a shape depends on the values of input {', '.join(map(repr, sorted(inputs)))}")
        self.inputs = inputs


class Folder:
    """Gives builders the numbers that decide shapes, from constants and from the inputs' values that it is given."""

    is_symbolic = False
    """Whether the lengths that it gives may be symbolic."""

    def __init__(self, inputs: Mapping[str, Array], evaluate: Evaluate | None = None) -> None:
        self.consulted: set[str] = set()
        """The inputs whose values were needed."""
        self.guards: list[Value] = []
        """The `Measure`s and `Require`s that the graph needs, in order. Only a symbolic folder makes any."""
        self._inputs = inputs
        self._evaluate = evaluate
        self._contents: dict[Value, Array] = {}
        self._sources: dict[Value, frozenset[str]] = {}

    def is_constant(self, x: Value) -> bool:
        return not self._inputs_of(x)

    def contents(self, x: Value, progress: Sequence[Value] = ()) -> Array:
        """The array that `x` holds. The model's inputs that it depends on become deciding inputs."""
        needed = self._inputs_of(x)
        self.consulted |= needed
        if missing := needed.difference(self._inputs):
            raise Undecided(missing)
        steps = self._steps([x])
        is_data = any(y.shape.elements > SHAPE_SIZED for step in steps if step.inputs for y in (step, *step.inputs))
        if self._evaluate and needed and is_data:
            self._run_on_target([x, *(y for y in progress if self._inputs_of(y) <= needed)], self._evaluate)
        else:
            self._fold(steps)
        return self._contents[x]

    def followed(self, x: Value) -> tuple[Length | None, ...]:
        """The whole numbers that `x` holds. A symbolic folder gives None for one that only a kernel can compute."""
        return tuple(map(int, self.contents(x).flat))

    def lengths(self, x: Value, least: Length = 0, most: Length = LONGEST) -> tuple[Length, ...]:
        """The whole numbers that `x` holds. One that must be measured fails the run if it is outside the bounds."""
        return tuple(map(int, self.contents(x).flat))

    def measured(self, count: Value, least: Length = 0, most: Length = LONGEST) -> Length:
        """The one whole number that `count` holds, as `lengths` gives it."""
        [length] = self.lengths(count, least, most)
        return length

    def built(self, build: Callable[[list[Any]], list[Any]], inputs: list[Any], place: str) -> list[Any]:
        """The outputs of a node, `build(inputs)`. A symbolic folder unifies its lengths, and keeps its assumptions."""
        return build(inputs)

    @contextmanager
    def scope(self) -> Iterator[list[Value]]:
        """Gives the guards of a loop's body or of a branch. What holds inside the block is not known outside."""
        yield []

    def new_length(self, most: int = LONGEST) -> Length:
        """A symbol that a loop or a branch is to define. Whoever makes that adds one of its results to the guards."""
        raise NeedsValue("needs a length that only a run can give")

    def _steps(self, wanted: Sequence[Value]) -> list[Value]:
        return [step for step in in_order(wanted, stop=self._contents.__contains__) if step not in self._contents]

    def _inputs_of(self, x: Value) -> frozenset[str]:
        for value in in_order([x], stop=self._sources.__contains__):
            if value not in self._sources:
                own = self._own_inputs(value)
                self._sources[value] = frozenset(own).union(*(self._sources[operand] for operand in value.inputs))
        return self._sources[x]

    def _own_inputs(self, x: Value) -> list[str]:
        return [x.op.parameter] if isinstance(x.op, ops.Parameter) else []

    def _fold(self, steps: list[Value]) -> None:
        for step in steps:
            if isinstance(step.op, ops.Parameter):
                self._contents[step] = self._inputs[step.op.parameter]
            else:
                check_computed(step.shape.elements if step.inputs else 0, "a constant that decides a shape")
                self._contents[step] = reference.apply(step, [self._contents[operand] for operand in step.inputs])

    def _run_on_target(self, wanted: Sequence[Value], evaluate: Evaluate) -> None:
        """Computes `wanted` on the target. What is already known goes in as a parameter, so is not computed again."""
        self._fold([step for step in self._steps(wanted) if not step.inputs and self._inputs_of(step)])
        wanted = [x for x in dict.fromkeys(wanted) if x not in self._contents]
        copies: dict[Value, Value] = {}
        arguments: dict[Value, Array] = {}
        for value in in_order(wanted, stop=self._contents.__contains__):
            if value not in self._contents:
                copies[value] = with_inputs(value, (copies[operand] for operand in value.inputs))
            elif self._inputs_of(value):
                copies[value] = parameter(f"known_{len(arguments)}", value.shape.standard())
                arguments[copies[value]] = self._contents[value]
            else:
                copies[value] = literal(self._contents[value], value.type)
        module = Module(tuple(arguments), tuple(copies[x] for x in wanted))
        results = evaluate(module, dict(zip(module.named_parameters, arguments.values(), strict=True)))
        self._contents.update(zip(wanted, results, strict=True))
