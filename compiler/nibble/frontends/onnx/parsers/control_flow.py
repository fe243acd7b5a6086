"""If, Loop and Scan."""

from nibble.builders import control_flow
from nibble.builders.arguments import Ints, as_tensor, require
from nibble.builders.basic import move_axis, pick
from nibble.builders.control_flow import stack_steps
from nibble.frontends.onnx.parser import Graph, Node, parses
from nibble.frontends.onnx.types import Item
from nibble.graph import Value, ops
from nibble_runtime.sizes import is_fixed


@parses("If")
def branch(condition: Value, *, node: Node, then_branch: Graph, else_branch: Graph) -> list[Item]:
    return list(control_flow.branch(condition, then_branch, else_branch, node.folder))


@parses("Loop")
def loop(
    trip_count: Value | None = None, condition: Value | None = None, *carried: Item, node: Node, body: Graph
) -> list[Item]:
    count = control_flow.trip_count_of(trip_count, node.folder) if trip_count else None
    limits, scans = (node.options.max_loop_iterations, node.options.limit_max_iterations), node.outputs[len(carried) :]
    return control_flow.Loop(count, condition, body, any(scans), node.folder, node.budget, *limits).build(carried)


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
    steps, limit = sequences[0].lens[0], node.options.limit_max_iterations
    require(not is_fixed(steps) or steps <= limit, f"{steps} iterations are past the limit of {limit}")
    results = control_flow.scan(body, initial, sequences, node.folder, node.budget)
    state, outputs = results[: len(initial)], results[len(initial) :]
    layouts = _layouts("scan_output", len(outputs), scan_output_axes, scan_output_directions)
    return state + [move_axis(_flipped(x, back), 0, axis) for x, (axis, back) in zip(outputs, layouts, strict=True)]


@parses("Scan")
def batched_scan(
    sequence_lens: Ints = (), *inputs: Value, node: Node, body: Graph, num_scan_inputs: int, directions: Ints = ()
) -> list[Value]:
    """Scan at opset 8, where every tensor has a leading batch axis. A shorter sequence's outputs are zero-padded."""
    carried = len(inputs) - num_scan_inputs
    batch, longest = inputs[-1].lens[:2]
    samples: list[list[Item]] = []
    for i in node.budget.steps(batch):
        length = sequence_lens[i] if sequence_lens else longest
        sample = [pick(x, 0, i) for x in inputs]
        sample[carried:] = [x.slice(0, 0, length) for x in sample[carried:]]
        results = scan(*sample, node=node, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        samples.append(results[:carried] + [as_tensor(x).pad_end(0, longest - length) for x in results[carried:]])
    return stack_steps(samples)


def _layouts(name: str, count: int, axes: Ints, directions: Ints) -> list[tuple[int, int]]:
    axes, directions = axes or (0,) * count, directions or (0,) * count
    require(len(axes) == len(directions) == count, f"{name}_axes and {name}_directions must have {count} entries")
    require(set(directions) <= {0, 1}, f"{name}_directions must be 0 or 1, not {list(directions)}")
    return list(zip(axes, directions, strict=True))


def _flipped(x: Value, backwards: int) -> Value:
    return ops.Reverse((0,))(x) if backwards else x
