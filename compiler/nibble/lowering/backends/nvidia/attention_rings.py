"""How `nvidia.attention` deals out its tiles, and the rings in shared memory through which their operands pass."""

from collections.abc import Callable
from dataclasses import dataclass

from mlir.dialects import arith

from nibble.graph.index import Index
from nibble.lowering.backends.gpu.staging import ROW_BYTES
from nibble.lowering.backends.nvidia import instructions
from nibble.lowering.backends.nvidia.copies import TmaCopy
from nibble.lowering.backends.nvidia.frame import NvidiaFrame
from nibble.lowering.emit import ssa
from nibble.lowering.emit.ssa import Val, binary, constant, select
from nibble.lowering.integers import ceil_div, round_up
from nibble.lowering.schedules.schedule import Inliners
from nibble.targets import Gpu
from nibble_dialects.kernel import forms
from nibble_dialects.kernel.forms import Load, Tile
from nibble_runtime.sizes import maximum, minimum

SLAB = ROW_BYTES // 2
"""The elements of k in one box of TMA."""

MOST_STAGES = 4
SECTION_HEADS = 16
"""The fewest heads whose tiles are sorted by length together. Their keys and values should fit in L2."""

_BARRIER_BYTES = 8
_RESERVED_BYTES = 1024
_MOST_STEPS = 1 << 30

TileWork = Callable[[Index, Index, Index, Index], Index]
"""Takes a tile's batch and first query, and the tiles and blocks before it in this workgroup. Gives its blocks."""


def stage_bytes(tile: Tile, depth: int, queries: Load) -> tuple[int, int]:
    """Gives the bytes of a tile's queries in shared memory, and those of a block's keys and values."""
    depth, width = round_up(depth, SLAB), round_up(tile.n, SLAB)
    return 2 * tile.m * depth if queries is Load.TMA else 0, 2 * tile.k * (depth + width)


def most_stages(target: Gpu, tile: Tile, depth: int, queries: Load) -> int:
    """Counts the blocks that fit: beside two tiles of queries, unless that leaves room for fewer than two."""
    (own, block), room = stage_bytes(tile, depth, queries), target.shared_memory - _RESERVED_BYTES
    return min(max((room - 2 * own) // block, min((room - own) // block, 2)), MOST_STAGES)


def tile_loop(frame: NvidiaFrame, form: forms.Attention, threads: int) -> tuple[Callable[[TileWork], None], Index]:
    """Starts the kernel. Gives a function that emits the loop over this workgroup's tiles, and the thread's number.

    With limits, later queries are taken to see more keys. The heads then go in sections that fill an even number of
    rounds, and the last takes those that are left over too. A section has its longest tiles first, and every other
    round is dealt backwards, which evens out the work.
    """
    units, tiles = frame.target.compute_units, ceil_div(form.queries, form.tile.m)
    is_sorted = bool(form.limits) and tiles != 1
    workgroup, thread = frame.start(minimum(form.batch * tiles, units), threads)
    rounds = 2 * ceil_div(SECTION_HEADS * tiles, 2 * units)  # Of one section.
    heads = rounds * units // tiles
    last = maximum(form.batch // heads, 1) - 1 if is_sorted else 0

    def number(length: Index | int) -> Val:
        return frame.emit(Index.of(length))

    def place(round: Index) -> tuple[Val, Val, Val]:
        """Emits whether this workgroup has a tile in the round, and that tile's batch and number."""
        if not is_sorted:
            item = round * units + workgroup
            return frame.is_below(item, form.batch * tiles), number(item // tiles), number(item % tiles)
        section = ssa.minimum(number(round // rounds), number(last))
        seat = select(number(round % 2).equals(0), number(workgroup), number(units - 1 - workgroup))
        slot, first = (number(round) - section * number(rounds)) * units + seat, section * number(heads)
        count = select(section < number(last), number(heads), number(form.batch) - first)
        rank = binary(arith.divui, slot, count)
        return rank < number(tiles), first + slot - rank * count, number(tiles - 1) - rank

    def loop(work: TileWork) -> None:
        def step(round: Index, counts: list[Val]) -> list[Val]:
            has_tile, batch, tile = place(round)

            def branch(is_taken: bool) -> list[Val]:
                if not is_taken:
                    return counts
                corner = frame.variable(batch, form.batch), frame.variable(tile, tiles) * form.tile.m
                blocks = work(*corner, *(frame.variable(x, _MOST_STEPS) for x in counts))
                return [counts[0] + 1, counts[1] + number(blocks)]

            return frame.choose(has_tile, counts, branch)

        total = last * rounds + ceil_div((form.batch - last * heads) * tiles, units)
        frame.fold(total, [constant(0, "index")] * 2, step)

    return loop, thread


@dataclass
class Ring:
    """Stages of `slabs` boxes along k. Each has a barrier that says it is full, and one that says it is free."""

    copy: TmaCopy
    slabs: int
    stages: int
    address: Val
    barriers: Val

    def _address(self, count: Index, within: Index | int) -> Val:
        return self.address + self.copy.frame.emit(count % self.stages * self.slabs * self.copy.size + within)

    def _full(self, count: Index) -> Val:
        return self.barriers + self.copy.frame.emit(count % self.stages * 2 * _BARRIER_BYTES)

    def initialize(self, readers: int) -> None:
        for stage in map(Index.of, range(self.stages)):
            instructions.initialize_barrier(self._full(stage), 1)
            instructions.initialize_barrier(self._full(stage) + _BARRIER_BYTES, readers)

    def fill(self, count: Index, batch: Index, row: Index, k: Index) -> None:
        """Starts the copy that has `count` before it, once its stage is free."""
        full = self._full(count)
        instructions.wait(full + _BARRIER_BYTES, self.copy.frame.emit((count // self.stages + 1) % 2))
        instructions.arrive_expecting(full, self.slabs * self.copy.size)
        for slab in range(self.slabs):
            self.copy.start(self._address(count, slab * self.copy.size), batch, row, k + slab * SLAB, full)

    def wait(self, count: Index) -> None:
        instructions.wait(self._full(count), self.copy.frame.emit(count // self.stages % 2))

    def descriptors(self, count: Index, within: Index | int = 0) -> list[Val]:
        """Describes each step along k of that copy, from byte `within` of each box on."""
        steps = self.copy.descriptors(self._address(count, within))
        return [step + slab * self.copy.size // 16 for slab in range(self.slabs) for step in steps]

    def release(self, count: Index) -> None:
        instructions.arrive(self._full(count) + _BARRIER_BYTES)


class Rings:
    """All the kernel's shared memory. The queries have no ring if the consumers load them."""

    def __init__(self, frame: NvidiaFrame, form: forms.Attention, functions: Inliners) -> None:
        self.frame, self.readers, tile = frame, form.tile.m // 16, form.tile
        own, block = stage_bytes(tile, form.depth, form.q.load)
        query_stages = 2 if 2 * own + form.stages * block + _RESERVED_BYTES <= frame.target.shared_memory else 1
        size = query_stages * own + form.stages * block
        memory = instructions.shared_address(frame.shared(size + _RESERVED_BYTES))
        self.all: list[Ring] = []

        def ring(operand: forms.Operand, extents: tuple[int, int], rows: int, k: int, stages: int) -> Ring:
            copy = TmaCopy(frame, functions(operand.element), (form.batch, *extents), rows)
            start = sum(x.stages * x.slabs * x.copy.size for x in self.all)
            barriers = size + sum(x.stages for x in self.all) * 2 * _BARRIER_BYTES
            self.all.append(Ring(copy, ceil_div(k, SLAB), stages, memory + start, memory + barriers))
            return self.all[-1]

        self.queries = ring(form.q, (form.queries, form.depth), tile.m, form.depth, query_stages) if own else None
        self.keys = ring(form.k, (form.keys, form.depth), tile.k, form.depth, form.stages)
        self.values = ring(form.v, (form.width, form.keys), round_up(tile.n, SLAB), tile.k, form.stages)

    def initialize(self) -> None:
        """Prepares the tensor maps and the barriers. One thread does this."""
        for ring in () if self.frame.maps_by_value else self.all:  # All first, as a fence waits for a prefetch.
            instructions.acquire_map(ring.copy.map)
        for ring in self.all:
            instructions.prefetch_map(ring.copy.map)
            ring.initialize(self.readers)
        instructions.publish_shared()
