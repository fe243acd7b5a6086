"""Constant folding for the values that decide shapes, on demand and each only once."""

from collections.abc import Callable, Mapping, Sequence

from nibble.builders.limits import check_computed
from nibble.graph import Array, Module, Value, ops, reference
from nibble.graph.module import in_order, with_inputs
from nibble.graph.value import literal, parameter
from nibble_runtime.errors import Error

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
    def __init__(self, inputs: Mapping[str, Array], evaluate: Evaluate | None = None) -> None:
        self.consulted: set[str] = set()
        """The inputs whose values were needed."""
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

    def _steps(self, wanted: Sequence[Value]) -> list[Value]:
        return [step for step in in_order(wanted, stop=self._contents.__contains__) if step not in self._contents]

    def _inputs_of(self, x: Value) -> frozenset[str]:
        for value in in_order([x], stop=self._sources.__contains__):
            if value not in self._sources:
                own = [value.op.parameter] if isinstance(value.op, ops.Parameter) else []
                self._sources[value] = frozenset(own).union(*(self._sources[operand] for operand in value.inputs))
        return self._sources[x]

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
