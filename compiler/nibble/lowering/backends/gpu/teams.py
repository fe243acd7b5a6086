"""Teams of neighbouring threads, each of which works on one item: part of a wave, or a whole workgroup."""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import memref

from nibble.graph.index import Index
from nibble.lowering.backends.gpu.frame import BLOCK, MOST_THREADS, GpuFrame
from nibble.lowering.emit.ssa import Val, bits_of, constant, select
from nibble.lowering.integers import ceil_div, round_up
from nibble.lowering.schedules.schedule import require
from nibble_runtime.sizes import upper_bound


def require_team(threads: int) -> None:
    fits = threads <= MOST_THREADS and threads.bit_count() == 1
    require(fits, f"threads to be a power of two up to {MOST_THREADS}", threads)


class ThreadTeam:
    """Launches a team of `threads` for each of `items`.

    Teams within a wave share a workgroup, unless they are to be `alone`. Spare teams repeat the last item, so that
    every thread reaches every barrier.
    """

    def __init__(self, frame: GpuFrame, items: int, threads: int, alone: bool = False) -> None:
        self.frame, self.threads, self.waves = frame, threads, ceil_div(threads, frame.target.wave)
        shared = min(BLOCK, round_up(upper_bound(items) * threads, frame.target.wave))
        self.block = threads if alone or self.waves > 1 else shared
        teams = self.block // threads
        workgroup, self.in_block = frame.start(ceil_div(items, teams), self.block)
        self.thread = self.in_block % threads
        self.item = (workgroup * teams + self.in_block // threads).clamp(0, items - 1)

    def allocate(self, summed: str, arrays: Sequence[tuple[int, str]] = ()) -> list[ir.Value]:
        """Lays out shared memory: what `scan` needs for numbers of the type `summed`, and these `arrays`."""
        wanted = [*arrays, *([(self.waves, summed)] if self.waves > 1 else [])]
        sizes = [round_up(length * bits_of(element) // 8, 16) for length, element in wanted]
        memory, views = self.frame.shared(sum(sizes)) if wanted else None, []
        for number, (length, element) in enumerate(wanted):
            type = ir.Type.parse(f"memref<{length}x{element}, 3>")
            views.append(memref.view(type, memory, constant(sum(sizes[:number]), "index").ir, []))
        self._wave_totals = views[len(arrays) :]
        return views[: len(arrays)]

    def scan(self, value: Val) -> tuple[Val, Val]:
        """Gives the sum of `value` over the earlier threads of the team, and that over all."""
        frame, wave = self.frame, self.frame.target.wave
        before, total = self._scan_lanes(value, min(self.threads, wave))
        if self.waves == 1:
            return before, total
        [totals] = self._wave_totals
        for _ in frame.when_below((self.thread % wave, 1)):
            frame.store(total, totals, self.thread // wave)
        frame.barrier()
        earlier = total = value.like(-0.0)
        for number in range(self.waves):
            total += frame.load(totals, Index.of(number))
            earlier = select(frame.emit(self.thread // wave) > number, total, earlier)
        frame.barrier()
        return earlier + before, total

    def _scan_lanes(self, total: Val, lanes: int) -> tuple[Val, Val]:
        """Scans in a butterfly: at each step, the upper of two blocks of lanes adds the total of the lower."""
        before = total.like(-0.0)
        for bit in range(lanes.bit_length() - 1):
            other = self.frame.exchange(total, 1 << bit)
            before = select((self.frame.emit(self.thread) & 1 << bit).equals(0), before, other + before)
            total += other
        return before, total
