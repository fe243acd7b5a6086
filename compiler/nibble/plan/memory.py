"""Places a plan's temporaries in one arena, where those that are never live together share bytes."""

from bisect import insort
from dataclasses import replace

from nibble.plan.ir import Plan, Temporary
from nibble_runtime.executable import ALIGNMENT


def room_for(temporary: Temporary) -> int:
    """The bytes of the arena that it takes. Even an empty one takes some, so that it has an address of its own."""
    return -(-max(temporary.size, 1) // ALIGNMENT) * ALIGNMENT


def plan_arena(plan: Plan) -> Plan:
    """Gives each temporary that has no offset the first gap that fits, past the arena that the plan already has."""
    unplaced = {x.name: x for x in plan.temporaries if x.offset is None}
    last_use = {name: step for step in plan.steps for name in step.arguments}
    base = -(-plan.arena // ALIGNMENT) * ALIGNMENT
    ranges: dict[str, tuple[int, int]] = {}
    live: list[tuple[int, int]] = []
    for step in plan.steps:
        for name in step.arguments:
            if name in unplaced and name not in ranges:
                ranges[name] = _first_gap(live, base, room_for(unplaced[name]))
                insort(live, ranges[name])
        for name in set(step.arguments):
            if name in ranges and last_use[name] is step:
                live.remove(ranges[name])
    placed = {name: replace(unplaced[name], offset=start) for name, (start, _) in ranges.items()}
    temporaries = tuple(placed.get(x.name, x) for x in plan.temporaries if x.name in last_use)
    return replace(plan, temporaries=temporaries, arena=max((end for _, end in ranges.values()), default=plan.arena))


def _first_gap(live: list[tuple[int, int]], start: int, size: int) -> tuple[int, int]:
    for begin, end in live:
        if begin - start >= size:
            break
        start = end
    return start, start + size
