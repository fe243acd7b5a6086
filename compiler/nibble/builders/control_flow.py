"""Branches and loops. The graph has no branches, so loops unroll and a choice made by data becomes a `where`.

Where a `where` cannot stand in, because the two sides differ in shape, the condition decides the program instead.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from nibble.builders.arguments import as_tensor, require
from nibble.builders.basic import full, speculating, stack, where
from nibble.builders.folding import Folder
from nibble.builders.limits import MAX_ITERATIONS, MAX_MASKED_ITERATIONS, Budget
from nibble.graph import ElementType, Value
from nibble.graph.value import literal
from nibble_runtime.errors import Error

Subgraph = Callable[..., Sequence[Any]]
"""A branch or a loop's body. Each call adds a copy of it to the graph. What is not a `Value` is passed on as it is."""

_TRUE = literal(True)


def _truth(condition: Any) -> Value:
    x = as_tensor(condition)
    require(x.shape.elements == 1, f"a condition must be one value, not of lengths {list(x.lens)}")
    return x.reshape(()).convert(ElementType.BOOL)


def _attempt(body: Subgraph, *inputs: Any) -> Sequence[Any] | None:
    """The outputs of a subgraph that may turn out not to run, or None if it could not run on such inputs."""
    try:
        with speculating():
            return body(*inputs)
    except Error:
        return None


def _merged(condition: Value, chosen: Sequence[Any] | None, other: Sequence[Any] | None) -> list[Any] | None:
    """`chosen` where the condition holds and `other` elsewhere, or None unless they are tensors that look alike."""
    if chosen is None or other is None or len(chosen) != len(other):
        return None
    merged: list[Any] = []
    for a, b in zip(chosen, other, strict=True):
        if not (isinstance(a, Value) and isinstance(b, Value) and (a.type, a.lens) == (b.type, b.lens)):
            return None
        merged.append(a if a is b else where(condition, a, b))
    return merged


def branch(condition: Value, then: Subgraph, otherwise: Subgraph, folder: Folder) -> Sequence[Any]:
    """The outputs of `then` if `condition` holds, and those of `otherwise` if not."""
    condition = _truth(condition)
    if not folder.is_constant(condition) and (merged := _merged(condition, _attempt(then), _attempt(otherwise))):
        return merged
    return (then if folder.contents(condition) else otherwise)()


def loop(
    trip_count: int | None,
    condition: Value | None,
    state: Sequence[Any],
    body: Subgraph,
    folder: Folder,
    budget: Budget,
    *,
    has_scan_outputs: bool,
    max_masked: int = MAX_MASKED_ITERATIONS,
    limit: int = MAX_ITERATIONS,
) -> list[Any]:
    """The last state of an unrolled loop, followed by its stacked scan outputs.

    `body` takes the step's number, the condition and the state, and returns a condition, a state and scan outputs.
    A loop of up to `max_masked` steps without scan outputs runs to its trip count: those after its exit change nothing.
    """
    require(condition or trip_count is not None, "a loop with neither a trip count nor a condition never ends")
    maskable = trip_count is not None and trip_count <= max_masked and not has_scan_outputs
    going, mark, scanned = _truth(condition or _TRUE), budget.spent, []
    for step in count() if trip_count is None else range(trip_count):
        index = literal(step, ElementType.I64)
        results = _masked_step(body, index, going, *state) if maskable and not folder.is_constant(going) else None
        if results is None:
            if not folder.contents(going, [x for x in state if isinstance(x, Value)]):
                break
            results = list(body(index, _TRUE, *state))
        require(len(results) > len(state), f"the body must return a condition and {len(state)} carried values")
        going, state = _truth(results[0]) if condition else _TRUE, results[1 : 1 + len(state)]
        certain = (trip_count or limit + 1) if going is _TRUE else step + 1
        require(certain <= limit, f"the loop runs past the limit of {limit} iterations")
        if not step:
            budget.check_repeats(mark, certain)
        scanned.append(results[1 + len(state) :])
    if not has_scan_outputs:
        return list(state)
    if scanned:
        return [*state, *stack_steps(scanned)]
    return [*state, *empty_scan_outputs(body(literal(0, ElementType.I64), _TRUE, *state)[1 + len(state) :])]


def _masked_step(body: Subgraph, index: Value, going: Value, *state: Any) -> list[Any] | None:
    """The next condition and state, which stay as they are once `going` is false."""
    results = _attempt(body, index, going, *state)
    return _merged(going, [_truth(results[0]), *results[1 : 1 + len(state)]], [going, *state]) if results else None


def stack_steps(steps: list[list[Any]]) -> list[Value]:
    return [stack(list(map(as_tensor, column))) for column in zip(*steps, strict=True)]


def empty_scan_outputs(sample: Sequence[Any]) -> list[Value]:
    """The scan outputs of a loop that never ran, shaped after what one step would have given."""
    return [full((0, *x.lens), 0, x.type) for x in map(as_tensor, sample)]
