"""A program with its inputs, and the edits that take something out of it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from nibble.devtools.verification.inputs import complete_inputs
from nibble.devtools.verification.oracles import bind
from nibble.graph import Array, Module, Value, ops, originating, reference
from nibble.graph.module import in_order, with_inputs
from nibble.graph.value import parameter
from nibble.passes.decompose import inline_kernel
from nibble.passes.rewriting import rewrite
from nibble.programs.sources import Fixed
from nibble.text.literals import MAX_INLINE_ELEMENTS


@dataclass(frozen=True, eq=False)
class Case:
    module: Module
    given: Mapping[str, Array] | None = None
    """The inputs that are not made up. None if the failure cannot depend on them."""

    @cached_property
    def inputs(self) -> dict[str, Array]:
        return complete_inputs(Fixed(self.module), self.given or {})

    @property
    def operators(self) -> list[Value]:
        return [value for value in self.module.values if value.inputs]

    @property
    def weights(self) -> list[Value]:
        """The literals that are too large to stand in the text."""
        literals = [value for value in self.module.values if isinstance(value.op, ops.Literal)]
        return [value for value in literals if value.shape.elements > MAX_INLINE_ELEMENTS]

    def rebuilt(self, outputs: list[Value], copy: Callable[[Value, list[Value]], Value]) -> "Case":
        """Each value gives way to `copy(value, the copies of its inputs)`. Inputs that nothing reads go."""
        copies: dict[Value, Value] = {}
        for value in self.module.values:
            with originating(value.origin):
                copies[value] = copy(value, [copies[x] for x in value.inputs])
        results = tuple(dict.fromkeys(copies[value] for value in outputs))
        read = set(in_order(results))
        used = [x for x in dict.fromkeys(copies.values()) if x in read and isinstance(x.op, ops.Parameter)]
        module = Module(tuple(used), results)
        return Case(module, self.given and {x: self.given[x] for x in module.named_parameters if x in self.given})


def inlined(case: Case, kernels: Collection[Value]) -> Case:
    """The case with each of these kernels inlined."""
    return replace(case, module=rewrite(case.module, lambda x: inline_kernel(x) if x in kernels else None))


def without_outputs(case: Case, outputs: Collection[Value]) -> Case:
    return case.rebuilt([value for value in case.module.outputs if value not in outputs], with_inputs)


def without_values(case: Case, values: Collection[Value]) -> Case:
    """Removes `values`. Those still read become inputs with the same contents; what only they read, outputs."""
    module, gone = case.module, set(values)
    kept = [value for value in case.operators if value not in gone]
    outputs = [value for value in kept if value in module.outputs or gone.issuperset(module.users[value])]
    read = list(dict.fromkeys(x for value in kept for x in value.inputs if x in gone))
    names = dict(zip(read, module.unused_names("v"), strict=False))
    standing = {value: parameter(name, value.shape.standard()) for value, name in names.items()}
    cut = case.rebuilt(outputs, lambda x, inputs: standing.get(x, x) if x in gone else with_inputs(x, inputs))
    if cut.given is None:
        return cut
    contents = reference.evaluate(read, bind(module, case.inputs))
    return replace(cut, given={**cut.given, **dict(zip(names.values(), contents, strict=True))})


def can_bypass(value: Value, place: int) -> bool:
    """A conversion of the operand must not take the place of a conversion, as nothing would be gained."""
    if place >= len(value.inputs) or (operand := value.inputs[place]).lens != value.lens:
        return False
    return operand.type is value.type or not isinstance(value.op, ops.Convert)


def bypassed(case: Case, values: Collection[Value], place: int) -> Case:
    """Each of `values` gives way to its operand at `place`."""

    def copy(value: Value, inputs: list[Value]) -> Value:
        return inputs[place].convert(value.type) if value in values else with_inputs(value, inputs)

    return case.rebuilt(list(case.module.outputs), copy)


def made_up(case: Case, names: Collection[str]) -> Case:
    """The case with these inputs left to be made up, as `nibble verify` does it."""
    return replace(case, given={name: array for name, array in (case.given or {}).items() if name not in names})
