"""The contraction form on Hopper, for operands that are only copied.

A workgroup stays on its SM and takes tile after tile. Its first warpgroup copies, and each of the others multiplies 64
rows. They meet in a ring of stages, each with a barrier that says it is full and one that says it is free; so the
copies for the next tile go on while this one is stored.
"""

from collections.abc import Iterator
from math import gcd, prod

from nibble.graph.index import Index, unravel
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.plan import ROW_BYTES
from nibble.lowering.backends.nvidia import instructions
from nibble.lowering.backends.nvidia.copies import BoxCopy, ChunkCopy, copy_for
from nibble.lowering.backends.nvidia.instructions import WARPGROUP
from nibble.lowering.emit.frame import lanes_of
from nibble.lowering.emit.ssa import Val, bits_of, constant, from_lanes, select
from nibble.lowering.integers import ceil_div
from nibble.lowering.kernel import forms
from nibble.lowering.tiled.loops import Functions
from nibble_runtime.errors import Error

PART_M = 64
BAND = 16
MOST_STAGES = 8
BARRIER_BYTES = 8
REGISTERS = 504
"""For one thread of each of three warpgroups together, when they fill an SM."""


class PipelinedContraction:
    def __init__(self, frame: GpuFrame, form: forms.Contraction, functions: Functions) -> None:
        self.frame, self.form, self.body, tile = frame, form, functions(form.body), form.tile
        self.element = functions(form.a.element).element
        is_whole = tile.m % PART_M == tile.n % 32 == 0 and (tile.part_m, tile.part_n) == (PART_M, tile.n)
        if (
            not is_whole
            or tile.n > 256
            or tile.m * tile.n > 128 * 256
            or tile.k * bits_of(self.element) != 8 * ROW_BYTES
        ):
            raise Error(f"a tile must be {ROW_BYTES} bytes deep, in parts of {PART_M} by n, a multiple of 32 up to 256")
        self.consumers, self.steps = tile.m // PART_M, ceil_div(form.k, tile.k)
        rows = ceil_div(form.m, tile.m)
        self.counts = form.batch, rows // gcd(rows, BAND), ceil_div(form.n, tile.n), gcd(rows, BAND)

        # Two small workgroups share an SM, so that one multiplies while the other stores, or starts the next kernel.
        together = 2 if tile.m * tile.n <= 128 * 64 else 1
        grid = min(prod(self.counts), together * frame.target.compute_units)
        self.workgroup, self.thread = frame.start(grid, (1 + self.consumers) * WARPGROUP, together)
        self.rounds = ceil_div(prod(self.counts), grid)

        self.a = copy_for(frame, functions(form.a.element), (form.batch, form.m, form.k), tile.m)
        self.b = copy_for(frame, functions(form.b.element), (form.batch, form.n, form.k), tile.n)
        self.boxes = [copy for copy in (self.a, self.b) if isinstance(copy, BoxCopy)]
        self.by_chunks = len(self.boxes) < 2
        self.stage_bytes = self.a.size + self.b.size
        room = frame.target.shared_memory // together - 1024
        self.stages = min(room // self.stage_bytes, MOST_STAGES, max(self.rounds * self.steps, 2))
        self.memory = instructions.shared_address(frame.shared(self.stages * (self.stage_bytes + 2 * BARRIER_BYTES)))

    def _tiles(self, count: Index) -> tuple[Val, Val]:
        """The addresses of A's and B's tiles for the step that is `count` steps from the kernel's start."""
        a = self.memory + self.frame.emit(count % self.stages * self.stage_bytes)
        return a, a + self.a.size

    def _full(self, count: Index) -> Val:
        return self.memory + self.frame.emit(count % self.stages * 2 * BARRIER_BYTES + self.stages * self.stage_bytes)

    def _free(self, count: Index) -> Val:
        return self._full(count) + BARRIER_BYTES

    def _work(self) -> Iterator[tuple[Index, Index, Index, Index]]:
        """For each of this workgroup's tiles: the steps before it, its batch, and its first row and column."""
        frame, tile, total = self.frame, self.form.tile, prod(self.counts)
        for number in frame.loop(self.rounds):
            item = number * frame.launch.grid + self.workgroup
            for _ in frame.when_below((item, total)):
                batch, band, column, row = unravel(frame.variable(frame.emit(item), total), self.counts)
                yield number * self.steps, batch, (band * self.counts[-1] + row) * tile.m, column * tile.n

    def write(self) -> None:
        frame = self.frame
        for _ in frame.when_below((self.thread, 1)):
            for copy in () if frame.maps_by_value else self.boxes:  # All first, as a fence waits for a prefetch.
                instructions.acquire_map(copy.map)
            for copy in self.boxes:
                instructions.prefetch_map(copy.map)
            for stage in frame.loop(self.stages):
                instructions.initialize_barrier(self._full(stage), bool(self.boxes) + WARPGROUP * self.by_chunks)
                instructions.initialize_barrier(self._free(stage), self.consumers * WARPGROUP // frame.target.wave)
            instructions.publish_shared()
        frame.barrier()
        group = frame.variable(instructions.uniform(frame.emit(self.thread // WARPGROUP)), 1 + self.consumers)
        spared = None if self.form.tile.n <= 128 or self.consumers != 2 else 88 if self.by_chunks else 40
        with frame.after_previous_kernel():
            for is_producer in frame.either(frame.emit(group) < 1):
                if spared:
                    count = spared if is_producer else (REGISTERS - spared) // 2
                    instructions.set_registers(count, increase=not is_producer)
                if is_producer:
                    self._produce(self.thread % WARPGROUP)
                else:
                    self._consume(frame.variable(frame.emit(group - 1), self.consumers), self.thread % WARPGROUP)

    def _produce(self, thread: Index) -> None:
        frame = self.frame
        for _ in frame.when_below((thread, WARPGROUP if self.by_chunks else 1)):
            for before, batch, m, n in self._work():
                for step in frame.loop(self.steps):
                    count, k = before + step, step * self.form.tile.k
                    instructions.wait(self._free(count), frame.emit((count // self.stages + 1) % 2))
                    self._fill(count, batch, (m, n), k, thread)

    def _fill(self, count: Index, batch: Index, firsts: tuple[Index, Index], k: Index, thread: Index) -> None:
        full, sides = self._full(count), list(zip((self.a, self.b), self._tiles(count), firsts, strict=True))
        for _ in self.frame.when_below((thread, 1)) if self.boxes else ():
            instructions.arrive_expecting(full, sum(copy.size for copy in self.boxes))
            for copy, address, first in sides:
                if isinstance(copy, BoxCopy):
                    copy.start(address, batch, first, k, full)
        for copy, address, first in sides:
            if isinstance(copy, ChunkCopy):
                copy.start(address, batch, first, k, thread)
        if self.by_chunks:
            instructions.arrive_after_copies(full)

    def _consume(self, part: Index, thread: Index) -> None:
        frame = self.frame

        def release(count: Index, *conditions: tuple[Index, int]) -> None:
            for _ in frame.when_below((thread % frame.target.wave, 1), *conditions):
                instructions.arrive(self._free(count))

        for before, batch, m, n in self._work():

            def multiply(step: Index, sums: list[Val], before: Index = before) -> list[Val]:
                """One group of products stays in flight, so it is the stage before that can be released."""
                count = before + step
                a, b = self._tiles(count)
                steps = zip(
                    self.a.descriptors(a + frame.emit(part * PART_M * ROW_BYTES)), self.b.descriptors(b), strict=True
                )
                instructions.wait(self._full(count), frame.emit(count // self.stages % 2))
                if self.by_chunks:
                    instructions.publish_shared()
                sums = instructions.wgmma(self.element, list(steps), (self.a.along_k, self.b.along_k), sums)
                instructions.finish_wgmma(in_flight=1)
                release(count - 1, (0 - step, 0))
                return sums

            zeros = [constant(0, "i32" if self.element == "i8" else "f32")] * (self.form.tile.n // 2)
            sums = frame.fold(self.steps, instructions.pinned(zeros), multiply)
            instructions.finish_wgmma()
            release(before + self.steps - 1)
            self._store(instructions.pinned(sums), batch, m + part * PART_M, n, thread)

    def _store(self, sums: list[Val], batch: Index, m: Index, n: Index, thread: Index) -> None:
        """A warp has 16 rows. Of each 8 columns, a lane has two in one row and the same two in the eighth row after."""
        frame, form, quad = self.frame, self.form, thread % 4
        for first in range(0, len(sums), 16):
            for half in (0, 1):
                run = self._gather_run([sums[first + 4 * j + 2 * half :][:2] for j in range(4)], quad)
                row = m + thread // 32 * 16 + thread % 32 // 4 + 8 * half
                for _ in frame.when_below((row, form.m)):
                    for columns in frame.vectors((n + 2 * first) // 8 + quad, 8, form.n):
                        self.body.store(batch, row, columns, from_lanes(run[: lanes_of(columns)]))

    def _gather_run(self, pairs: list[list[Val]], quad: Index) -> list[Val]:
        """Transposes four pairs among four lanes. Each then has 8 neighbouring columns, which one store can take."""
        for bit in (1, 2):
            upper = self.frame.emit(quad // bit % 2).equals(1)
            for low, high in ((pairs[j], pairs[j + bit]) for j in range(4) if not j & bit):
                for i in (0, 1):
                    received = self.frame.exchange(select(upper, low[i], high[i]), bit)
                    low[i], high[i] = select(upper, received, low[i]), select(upper, high[i], received)
        return [value for pair in pairs for value in pair]
