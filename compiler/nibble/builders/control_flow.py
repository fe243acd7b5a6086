"""Branches and loops, as front ends have them.

A loop becomes the graph's own, unless it is short or carries sequences: then it is unrolled. A branch becomes a `where`
if both sides are cheap. Where neither will do, the condition decides the program instead.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from nibble.builders.arguments import as_tensor, require, require_equal
from nibble.builders.basic import clamp, full, pick, speculating, stack, where
from nibble.builders.folding import Folder
from nibble.builders.limits import MAX_ITERATIONS, MAX_MASKED_ITERATIONS, Budget
from nibble.builders.regions import MOST_UNROLLED, LoopBody, Trace, as_flag, branched, traced
from nibble.builders.symbolic_folding import SymbolicFolder
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import literal, scalar
from nibble_runtime.errors import Error
from nibble_runtime.sizes import (
    LONGEST,
    Length,
    NeedsValue,
    assume,
    hint,
    is_fixed,
    maximum,
    minimum,
    proved,
    upper_bound,
)

Subgraph = Callable[..., Sequence[Any]]
"""A branch or a loop's body. Each call adds a copy of it to the graph. What is not a `Value` is passed on as it is.

The keyword `folder` gives it another folder to build with.
"""

MOST_SPECULATED = 32
"""The most operators on one side of a branch that becomes a `where`."""

_body_folders: WeakKeyDictionary[Folder, Folder] = WeakKeyDictionary()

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


def _body_folder(folder: Folder) -> Folder:
    """The folder for a body that is not unrolled. Its counter and inputs are open, even if the model's are not."""
    if folder.is_symbolic:
        return folder
    if folder not in _body_folders:
        _body_folders[folder] = SymbolicFolder()
    return _body_folders[folder]


def _kept(results: list[Value], folder: Folder) -> list[Value]:
    """The results of a loop or a branch. One that defines symbols joins the guards, ahead of all that uses those."""
    if results and isinstance(op := results[0].op, ops.Region) and op.defined:
        folder.guards.append(results[0])
    return results


def branch(condition: Value, then: Subgraph, otherwise: Subgraph, folder: Folder) -> Sequence[Any]:
    """The outputs of `then` if `condition` holds, and those of `otherwise` if not."""
    condition = _truth(condition)
    if folder.is_constant(condition):
        return (then if folder.contents(condition) else otherwise)()
    [known] = folder.followed(as_flag(condition)) if folder.is_symbolic else [None]
    if known is None or not is_fixed(known):
        with suppress(Error):
            return _undecided_branch(condition, known, then, otherwise, folder)
    if known is None:
        return (then if folder.contents(condition) else otherwise)()
    is_likely = hint(known + 1) > 1  # Lengths decide, and the sides cannot be joined: a run checks that it is this one.
    assume(known >= 1 if is_likely else known <= 0)
    return (then if is_likely else otherwise)()


def _undecided_branch(
    condition: Value, known: Length | None, then: Subgraph, otherwise: Subgraph, folder: Folder
) -> Sequence[Any]:
    inner = _body_folder(folder)
    first, second = (traced(partial(side, folder=inner), (), inner) for side in (then, otherwise))
    if _is_cheap(first) and _is_cheap(second) and (merged := _merged(condition, first.outputs, second.outputs)):
        return merged
    flag = as_flag(condition) if known is None else ops.Iota(known, 1)()
    return _kept(branched(flag, first, second, folder.new_length), folder)


def _is_cheap(side: Trace) -> bool:
    """Whether computing it in vain costs less than the host's waiting would, and can do no harm."""
    own = side.own_values
    is_harmless = all(isinstance(x.op, ops.Elementwise | ops.View | ops.Literal | ops.Iota) for x in own)
    return is_harmless and not side.guards and len(own) <= MOST_SPECULATED


def trip_count_of(x: Value, folder: Folder) -> Length:
    require(x.shape.elements == 1 and x.type.is_integer, f"a trip count must be one integer, not {x.shape}")
    [known] = folder.followed(x)
    if known is None:
        return folder.measured(clamp(x.convert(ElementType.I64), 0, LONGEST))
    return minimum(maximum(known, 0), LONGEST)


@dataclass(frozen=True)
class Loop:
    """A loop as ONNX and MIGraphX have it.

    `body` takes the trip's number, a condition and the state, and returns a condition, a state and scan outputs.
    """

    trip_count: Length | None
    condition: Value | None
    body: Subgraph
    has_scan_outputs: bool
    folder: Folder
    budget: Budget
    max_masked: int = MAX_MASKED_ITERATIONS
    """An unrolled loop of up to this many trips, without scan outputs, makes all: those after its exit do nothing."""
    limit: int = MAX_ITERATIONS

    def build(self, state: Sequence[Any]) -> list[Any]:
        """The last state, followed by the stacked scan outputs."""
        count = self.trip_count
        require(self.condition or count is not None, "a loop with neither a trip count nor a condition never ends")
        if count is not None and not is_fixed(count):
            return self._rolled(state)
        if count is not None and count <= MOST_UNROLLED:
            with suppress(NeedsValue):
                return self._unrolled(state)
            return self._rolled(state)
        with suppress(Error):  # If that was the model's fault, unrolling meets it again.
            return self._rolled(state)
        return self._unrolled(state)

    def _too_long(self) -> str:
        return f"the loop runs past the limit of {self.limit} iterations"

    def _results(self, state: Sequence[Any], results: Sequence[Any]) -> tuple[Value, list[Any], list[Any]]:
        require(len(results) > len(state), f"the body must return a condition and {len(state)} carried values")
        going, scanned = _truth(results[0]) if self.condition else _TRUE, results[1 + len(state) :]
        return going, list(results[1 : 1 + len(state)]), list(scanned) if self.has_scan_outputs else []

    def _rolled(self, state: Sequence[Any]) -> list[Value]:
        folder, inner, first = self.folder, _body_folder(self.folder), _truth(self.condition or _TRUE)
        count = LONGEST if self.trip_count is None else self.trip_count
        if any(type(x) is not Value for x in state):
            raise NeedsValue("needs a fixed number of trips, as it carries more than tensors")

        def is_true(x: Value) -> bool:
            return inner.is_constant(x) and bool(inner.contents(x))

        def step(trip: Length, *carried: Value) -> list[Any]:
            index = scalar(trip, ElementType.I64)
            going, carried_on, scanned = self._results(state, self.body(index, _TRUE, *carried, folder=inner))
            return [*carried_on, *scanned, as_flag(going)]

        body = LoopBody.of(step, count, state, inner, folder.new_length)
        *outputs, flag = body.trace.outputs
        if is_true(first) and is_true(flag):
            require(not is_fixed(count) or count <= self.limit, self._too_long())
            return _kept(replace(body, trace=replace(body.trace, outputs=outputs)).loop(count, state), folder)
        count = minimum(count, self.limit + 1)
        needs_trips = self.has_scan_outputs or not proved(count <= self.limit)
        trips = folder.new_length(upper_bound(count)) if needs_trips else 0
        results = _kept(body.led_by_condition(-1).loop(count, [as_flag(first), *state], True, trips), folder)
        if not proved(trips <= self.limit):
            folder.guards.append(ops.Require(self.limit - trips, self._too_long())())
        return results[1:]

    def _unrolled(self, state: Sequence[Any]) -> list[Any]:
        folder, trip_count = self.folder, self.trip_count
        maskable = trip_count is not None and trip_count <= self.max_masked and not self.has_scan_outputs
        going, mark, scanned = _truth(self.condition or _TRUE), self.budget.spent, []
        for step in count() if trip_count is None else range(trip_count):
            index, is_masked = literal(step, ElementType.I64), maskable and not folder.is_constant(going)
            results = _masked_step(self.body, index, going, *state) if is_masked else None
            if results is None:
                if not folder.contents(going, [x for x in state if isinstance(x, Value)]):
                    break
                results = list(self.body(index, _TRUE, *state))
            going, state, row = self._results(state, results)
            certain = (trip_count or self.limit + 1) if going is _TRUE else step + 1
            require(certain <= self.limit, self._too_long())
            if not step:
                self.budget.check_repeats(mark, certain)
            scanned.append(row)
        if scanned or not self.has_scan_outputs:
            return [*state, *stack_steps(scanned)]
        return [*state, *empty_scan_outputs(self.body(literal(0, ElementType.I64), _TRUE, *state)[1 + len(state) :])]


def scan(body: Subgraph, state: Sequence[Any], sequences: Sequence[Value], folder: Folder, budget: Budget) -> list[Any]:
    """The last state and the stacked outputs. `body` takes the state and one slice of each sequence's first axis."""
    lengths = [x.lens[0] for x in sequences]
    require_equal(lengths[1:], lengths[:-1], f"the scanned axes must be equally long, not {lengths}")

    def step(trip: Length, *carried: Any, **options: Folder) -> Sequence[Any]:
        results = body(*carried, *(pick(x, 0, trip) for x in sequences), **options)
        require(len(results) >= len(state), f"the body must return {len(state)} carried values, not {len(results)}")
        return results

    if not is_fixed(trips := lengths[0]) or trips > MOST_UNROLLED:
        with suppress(Error) if is_fixed(trips) else nullcontext():
            inner = _body_folder(folder)
            traced_body = LoopBody.of(partial(step, folder=inner), trips, state, inner, folder.new_length)
            return _kept(traced_body.loop(trips, state), folder)
    if not trips:
        sample = body(*state, *(full(x.lens[1:], 0, x.type) for x in sequences))
        return [*state, *empty_scan_outputs(sample[len(state) :])]
    scanned = []
    for trip in budget.steps(trips):
        results = step(trip, *state)
        scanned.append(list(results[len(state) :]))
        state = results[: len(state)]
    return [*state, *stack_steps(scanned)]


def _masked_step(body: Subgraph, index: Value, going: Value, *state: Any) -> list[Any] | None:
    """The next condition and state, which stay as they are once `going` is false."""
    results = _attempt(body, index, going, *state)
    return _merged(going, [_truth(results[0]), *results[1 : 1 + len(state)]], [going, *state]) if results else None


def stack_steps(steps: list[list[Any]]) -> list[Value]:
    return [stack(list(map(as_tensor, column))) for column in zip(*steps, strict=True)]


def empty_scan_outputs(sample: Sequence[Any]) -> list[Value]:
    """The scan outputs of a loop that never ran, shaped after what one step would have given."""
    return [full((0, *x.lens), 0, x.type) for x in map(as_tensor, sample)]
