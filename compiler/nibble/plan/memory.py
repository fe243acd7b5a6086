"""Places the values between launches in one arena, where those that are never live together share bytes."""

from bisect import insort
from collections.abc import Collection, Sequence

from nibble.graph import Value, ops
from nibble.targets import Machine
from nibble_runtime.errors import Error
from nibble_runtime.executable import ALIGNMENT


def size_of(value: Value) -> int:
    return value.shape.span * value.type.size


def check_sizes(calls: Sequence[Value], target: Machine) -> None:
    """A kernel counts elements, not bytes, in a signed integer; so a tensor of f32 may reach 8 GiB on a GPU."""
    most = 1 << target.index_bits - 1
    for call in calls:
        for value in (*call.inputs, call):
            if value.shape.span >= most:
                raise Error(
                    f"{_name(value, call)} has {value.shape.span} elements; on {target} the limit is {most - 1}"
                )


def _name(value: Value, user: Value) -> str:
    if isinstance(value.op, ops.Parameter):
        return f"input {value.op.parameter!r}"
    origin, role = value.origin or user.origin, "a constant" if isinstance(value.op, ops.Literal) else "the result"
    return f"{role} of node {origin!r}" if origin else f"{role} of shape {value.shape}"


def plan_arena(calls: Sequence[Value], elsewhere: Collection[Value]) -> tuple[dict[Value, int], int]:
    """The offset of each call's result that is not kept `elsewhere`, and the arena's size. The first gap that fits."""
    last_use = {operand: call for call in calls for operand in call.inputs}
    offsets: dict[Value, int] = {}
    live: list[tuple[int, int]] = []
    ranges: dict[Value, tuple[int, int]] = {}
    for call in calls:
        if call not in elsewhere:
            size, start = -(-size_of(call) // ALIGNMENT) * ALIGNMENT, 0
            for begin, end in live:
                if begin - start >= size:
                    break
                start = end
            offsets[call], ranges[call] = start, (start, start + size)
            insort(live, ranges[call])
        for operand in set(call.inputs):
            if operand in ranges and last_use[operand] is call:
                live.remove(ranges[operand])
    return offsets, max((end for _, end in ranges.values()), default=0)
