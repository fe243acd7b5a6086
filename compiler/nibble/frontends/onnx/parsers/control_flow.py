"""If, Loop and Scan. The graph has no branches, so loops unroll and a choice made by data becomes a `where`.

Where a `where` cannot stand in, because the two sides differ in shape, the condition decides the program instead.
"""

from collections.abc import Iterator, Sequence
from itertools import count

from nibble.builders.basic import full, move_axis, pick, speculating, stack, where
from nibble.frontends.onnx.parser import Graph, Ints, Node, parses, require
from nibble.frontends.onnx.types import Item, tensor
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import literal
from nibble_runtime.errors import Error

_TRUE = literal(True)


def _truth(condition: Item) -> Value:
    x = tensor(condition)
    require(x.shape.elements == 1, f"a condition must be one value, not of lengths {list(x.lens)}")
    return x.reshape(()).convert(ElementType.BOOL)


def _attempt(body: Graph, *inputs: Item) -> list[Item] | None:
    """The outputs of a subgraph that may turn out not to run, or None if it could not run on such inputs."""
    try:
        with speculating():
            return body(*inputs)
    except Error:
        return None


def _merged(condition: Value, chosen: Sequence[Item] | None, other: Sequence[Item] | None) -> list[Item] | None:
    """`chosen` where the condition holds and `other` elsewhere, or None unless they are tensors that look alike."""
    if chosen is None or other is None or len(chosen) != len(other):
        return None
    merged: list[Item] = []
    for a, b in zip(chosen, other, strict=True):
        if not (isinstance(a, Value) and isinstance(b, Value) and (a.type, a.lens) == (b.type, b.lens)):
            return None
        merged.append(a if a is b else where(condition, a, b))
    return merged


@parses("If")
def branch(condition: Value, *, node: Node, then_branch: Graph, else_branch: Graph) -> list[Item]:
    condition = _truth(condition)
    if not node.is_constant(condition) and (merged := _merged(condition, _attempt(then_branch), _attempt(else_branch))):
        return merged
    return (then_branch if node.contents(condition) else else_branch)()


@parses("Loop")
def loop(
    trip_count: int | None = None, condition: Value | None = None, *carried: Item, node: Node, body: Graph
) -> list[Item]:
    require(condition or trip_count is not None, "a loop with neither a trip count nor a condition never ends")
    state, scanned = list(carried), []
    for results in _iterate(body, trip_count, condition, state, node):
        state = results[: len(carried)]
        scanned.append(results[len(carried) :])
    if not any(node.outputs[len(carried) :]):
        return state
    if scanned:
        return [*state, *_stacked(scanned)]
    return [*state, *_no_steps(body(literal(0, ElementType.I64), _TRUE, *state)[1 + len(carried) :])]


def _iterate(
    body: Graph, trip_count: int | None, condition: Value | None, state: list[Item], node: Node
) -> Iterator[list[Item]]:
    """What each step carries on, followed by its scan outputs.

    A short loop without scan outputs runs to its trip count, and the steps after its exit change nothing.
    """
    limit, mark = node.options.limit_max_iterations, node.budget.spent
    is_short = trip_count is not None and trip_count <= node.options.max_loop_iterations
    maskable = is_short and not any(node.outputs[len(state) :])
    going = _truth(condition or _TRUE)
    for step in count() if trip_count is None else range(trip_count):
        index = literal(step, ElementType.I64)
        results = _masked_step(body, index, going, *state) if maskable and not node.is_constant(going) else None
        if results is None:
            if not node.contents(going, *(x for x in state if isinstance(x, Value))):
                return
            results = body(index, _TRUE, *state)
        require(len(results) > len(state), f"the body must return a condition and {len(state)} carried values")
        going, state = _truth(results[0]) if condition else _TRUE, results[1 : 1 + len(state)]
        certain = (trip_count or limit + 1) if going is _TRUE else step + 1
        require(certain <= limit, f"the loop runs past the limit of {limit} iterations")
        if not step:
            node.budget.check_repeats(mark, certain)
        yield results[1:]


def _masked_step(body: Graph, index: Value, going: Value, *state: Item) -> list[Item] | None:
    """The next condition and state, which stay as they are once `going` is false."""
    results = _attempt(body, index, going, *state)
    return _merged(going, [_truth(results[0]), *results[1 : 1 + len(state)]], [going, *state]) if results else None


def _stacked(steps: list[list[Item]]) -> list[Value]:
    return [stack(list(map(tensor, column))) for column in zip(*steps, strict=True)]


def _no_steps(sample: list[Item]) -> list[Value]:
    """The scan outputs of a loop that never ran, shaped after what one step would have given."""
    return [full((0, *x.lens), 0, x.type) for x in map(tensor, sample)]


@parses("Scan", since=9)
def scan(
    *inputs: Value,
    node: Node,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Item]:
    require(0 < num_scan_inputs <= len(inputs), f"num_scan_inputs is {num_scan_inputs} with {len(inputs)} inputs")
    initial, sources = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    layouts = _layouts("scan_input", len(sources), scan_input_axes, scan_input_directions)
    sequences = [_flipped(move_axis(x, axis, 0), back) for x, (axis, back) in zip(sources, layouts, strict=True)]
    state, outputs = _unroll(body, list(initial), sequences, node)
    layouts = _layouts("scan_output", len(outputs), scan_output_axes, scan_output_directions)
    return state + [move_axis(_flipped(x, back), 0, axis) for x, (axis, back) in zip(outputs, layouts, strict=True)]


@parses("Scan")
def batched_scan(
    sequence_lens: Ints = (), *inputs: Value, node: Node, body: Graph, num_scan_inputs: int, directions: Ints = ()
) -> list[Value]:
    """In opset 8 every tensor has a batch axis in front. The outputs of a shorter sequence are padded with zeros."""
    carried = len(inputs) - num_scan_inputs
    batch, longest = inputs[-1].lens[:2]
    samples: list[list[Item]] = []
    for i in node.budget.steps(batch):
        length = sequence_lens[i] if sequence_lens else longest
        sample = [pick(x, 0, i) for x in inputs]
        sample[carried:] = [x.slice(0, 0, length) for x in sample[carried:]]
        results = scan(*sample, node=node, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        samples.append(results[:carried] + [tensor(x).pad_end(0, longest - length) for x in results[carried:]])
    return _stacked(samples)


def _layouts(name: str, count: int, axes: Ints, directions: Ints) -> list[tuple[int, int]]:
    axes, directions = axes or (0,) * count, directions or (0,) * count
    require(len(axes) == len(directions) == count, f"{name}_axes and {name}_directions must have {count} entries")
    require(set(directions) <= {0, 1}, f"{name}_directions must be 0 or 1, not {list(directions)}")
    return list(zip(axes, directions, strict=True))


def _flipped(x: Value, backwards: int) -> Value:
    return ops.Reverse((0,))(x) if backwards else x


def _unroll(body: Graph, state: list[Item], sequences: list[Value], node: Node) -> tuple[list[Item], list[Value]]:
    lengths, limit = [x.lens[0] for x in sequences], node.options.limit_max_iterations
    require(len(set(lengths)) == 1, f"the scanned axes must be equally long, not {lengths}")
    require(lengths[0] <= limit, f"{lengths[0]} iterations are past the limit of {limit}")
    if not lengths[0]:
        return state, _no_steps(body(*state, *(full(x.lens[1:], 0, x.type) for x in sequences))[len(state) :])
    scanned = []
    for step in node.budget.steps(lengths[0]):
        results = body(*state, *(pick(x, 0, step) for x in sequences))
        require(len(results) >= len(state), f"the body must return {len(state)} carried values, not {len(results)}")
        scanned.append(results[len(state) :])
        state = results[: len(state)]
    return state, _stacked(scanned)
