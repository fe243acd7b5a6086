"""Places a plan's temporaries in the arena and in slots, where those that are never live together share bytes."""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count

from nibble.plan.ir import Plan, Temporary
from nibble_runtime.control import Control, Loop, Swap, bodies_of, buffers_of, flattened
from nibble_runtime.executable import ALIGNMENT
from nibble_runtime.sizes import Length, hint, is_fixed

Lifetimes = dict[str, tuple[int, int]]
"""The times of each buffer's first and last use, in the order of the first."""


def room_for(temporary: Temporary) -> int:
    """The bytes of the arena that it takes. Even an empty one takes some, so that it has an address of its own."""
    return -(-max(temporary.size, 1) // ALIGNMENT) * ALIGNMENT


def needing_slots(plan: Plan) -> set[str]:
    """The temporaries that the arena cannot hold."""
    swapped = {name for action in flattened(plan.control) if isinstance(action, Swap) for name in buffers_of(action)}
    by_rows = {x.row.of for x in plan.temporaries if x.row}
    return swapped | by_rows | {x.name for x in plan.temporaries if not is_fixed(x.size)}


def plan_arena(plan: Plan) -> Plan:
    """Places each temporary that has no place yet, past the arena and the slots that the plan already has."""
    lifetimes, growing = lifetimes_of(plan), needing_slots(plan)
    unplaced = {x.name: x for x in plan.temporaries if (x.offset, x.slot, x.row) == (None, None, None)}
    base = -(-plan.arena // ALIGNMENT) * ALIGNMENT
    ranges: dict[str, tuple[int, int]] = {}
    live: list[tuple[int, int]] = []
    for name, is_born in _events(lifetimes, unplaced.keys() - growing):
        if is_born:
            ranges[name] = _first_gap(live, base, room_for(unplaced[name]))
            insort(live, ranges[name])
        else:
            live.remove(ranges[name])
    slots = _slots(lifetimes, {name: x.size for name, x in unplaced.items() if name in growing})
    placed = {name: replace(unplaced[name], offset=start) for name, (start, _) in ranges.items()}
    placed |= {name: replace(unplaced[name], slot=plan.slots + slot) for name, slot in slots.items()}
    temporaries = tuple(placed.get(x.name, x) for x in plan.temporaries if x.name in lifetimes)
    return replace(plan, temporaries=temporaries, arena=max((end for _, end in ranges.values()), default=plan.arena))


def lifetimes_of(plan: Plan) -> Lifetimes:
    """A buffer that is used both inside and outside a loop lives through all of it."""
    wholes = {x.name: x.row.of for x in plan.temporaries if x.row}
    lifetimes: Lifetimes = {}
    loops: list[tuple[int, int]] = []
    clock = count()

    def walk(control: Control[str]) -> None:
        for action in control:
            now = next(clock)
            for name in plan.steps[action].arguments if isinstance(action, int) else buffers_of(action):
                for used in (name, wholes.get(name, name)):
                    lifetimes[used] = lifetimes.get(used, (now,))[0], now
            for body in bodies_of(action):
                walk(body)
            if isinstance(action, Loop):
                loops.append((now, next(clock)))

    walk(plan.actions)
    for start, end in loops:
        for name, (first, last) in lifetimes.items():
            if (start < first < end) != (start < last < end):
                lifetimes[name] = min(first, start), max(last, end)
    return lifetimes


def _events(lifetimes: Lifetimes, names: Collection[str]) -> Iterator[tuple[str, bool]]:
    """Each of `names` as it is born, with True, and as it dies. At any one time, the births come first."""
    events: defaultdict[tuple[int, bool], list[str]] = defaultdict(list)
    for name, (first, last) in lifetimes.items():
        if name in names:
            events[first, False].append(name)
            events[last, True].append(name)
    return ((name, not is_death) for (_, is_death), listed in sorted(events.items()) for name in listed)


def _first_gap(live: list[tuple[int, int]], start: int, size: int) -> tuple[int, int]:
    for begin, end in live:
        if begin - start >= size:
            break
        start = end
    return start, start + size


def _slots(lifetimes: Lifetimes, sizes: dict[str, Length]) -> dict[str, int]:
    """Gives each buffer a free slot: one that has held the same size, or else the nearest in expected size."""
    held: list[set[Length]] = []
    expected: list[int] = []
    free: list[int] = []
    slots: dict[str, int] = {}
    for name, is_born in _events(lifetimes, sizes):
        if not is_born:
            free.append(slots[name])
            continue
        size, likely = sizes[name], hint(sizes[name])
        if not free:
            free.append(len(held))
            held.append(set())
            expected.append(0)
        slot = slots[name] = min(
            free, key=lambda n: (size not in held[n], expected[n] < likely, abs(expected[n] - likely))
        )
        free.remove(slot)
        held[slot].add(size)
        expected[slot] = max(expected[slot], likely)
    return slots
