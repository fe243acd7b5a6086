"""The conditions on a plan's symbols that a run must check: requirements, assumptions, and the machine's limits."""

from collections.abc import Iterator, Sequence, Set

from nibble.graph import Module, Value, ops
from nibble.graph.shape import MAX_ELEMENTS
from nibble.plan.launches import GraphLaunch
from nibble.targets import Machine
from nibble_runtime.control import Check
from nibble_runtime.errors import Error
from nibble_runtime.sizes import Length, is_fixed, proved, symbols_in


def _at_node(value: Value, message: str) -> str:
    return f'node "{value.origin}": {message}' if value.origin else message


def assumptions_of(module: Module) -> list[Check]:
    """What the module's shape rules assume. A pass may drop an operator, so those of the first graph count too."""
    assumed = module.assumptions.items()
    return [Check(x.slack, _at_node(value, f"{value.op.name} needs {x}")) for x, value in assumed]


class PendingChecks:
    """The checks of a fused module that are not yet placed. Of those on the same condition, the first is kept."""

    def __init__(self, fused: Module, launches: Sequence[GraphLaunch], assumed: Sequence[Check], target: Machine):
        required = [Check(x.op.slack, _at_node(x, x.op.message)) for x in fused.values if isinstance(x.op, ops.Require)]
        relied_on = [check for launch in launches for check in assumptions_of(launch.module)]
        self._checks: dict[Length, Check] = {}
        for check in (*required, *assumed, *relied_on, *_limits(launches, target)):
            if check.slack not in self._checks and not proved(check.slack >= 0):
                self._checks[check.slack] = check

    def take(self, known: Set[str] | None) -> list[Check]:
        """Removes and gives the checks that need only the `known` symbols, or with None, all."""
        ready = [n for n in self._checks if known is None or all(x.name in known for x in symbols_in(n))]
        return list(map(self._checks.pop, ready))


def _limits(launches: Sequence[GraphLaunch], target: Machine) -> Iterator[Check]:
    """Refuses tensors past the index type. It counts elements, so one of f32 may reach 8 GiB on a GPU."""
    most = (1 << target.index_bits - 1) - 1
    seen: set[Length] = set()
    for launch in launches:
        stored = [(value, value.shape.span) for value in (*launch.inputs, *launch.results)]
        inner = [(x, x.shape.elements) for x in launch.module.values if not is_fixed(*x.lens)]
        for value, elements in (*stored, *inner):
            if elements in seen:
                continue
            seen.add(elements)
            stated = f"{_description(value, launch.results[0])} has {elements} elements; on {target} the limit is"
            if not is_fixed(elements):
                yield Check(min(most, MAX_ELEMENTS) - elements, f"{stated} {min(most, MAX_ELEMENTS)}", is_limit=True)
            elif elements > most:
                raise Error(f"{stated} {most}")


def _description(value: Value, user: Value) -> str:
    if isinstance(value.op, ops.Parameter):
        return f"input {value.op.parameter!r}"
    origin, role = value.origin or user.origin, "a constant" if isinstance(value.op, ops.Literal) else "the result"
    return f"{role} of node {origin!r}" if origin else f"{role} of shape {value.shape}"
