"""Kernels for the CPU. A kernel is a function of its buffers and the number of a task."""

from collections.abc import Iterator
from functools import partial
from math import gcd

from mlir import ir
from mlir.dialects import memref

from nibble.graph.index import Index, unravel
from nibble.lowering.emit.frame import Frame, LaunchConfig, lane, lanes_of, window
from nibble.lowering.emit.inlining import Inliner
from nibble.lowering.emit.ssa import Val, bits_of, constant, multiply_add
from nibble.lowering.integers import ceil_div
from nibble.lowering.kernel import forms
from nibble.lowering.kernel.thread_mapping import CACHE_LINE, contiguous_run
from nibble.lowering.tiled.loops import Functions
from nibble.targets import Cpu
from nibble_runtime.errors import Error

TASK_ELEMENTS = 8192
"""Enough work to dwarf the cost of taking a task, and little enough to share out evenly."""

MOST_STACK = 1 << 20


class CpuFrame(Frame):
    target: Cpu

    def __init__(self, target: Cpu, task: Val) -> None:
        super().__init__(target)
        self._task = task

    def task(self, count: int) -> Index:
        self.launch = LaunchConfig(count)
        return self.variable(self._task, count)

    def items(self, extent: int, cost: int) -> Iterator[Index]:
        tasks = ceil_div(extent, max(TASK_ELEMENTS // cost, 1))
        task, each = self.task(tasks), ceil_div(extent, tasks)
        for step in self.loop(each):
            for _ in self.when_below((task * each + step, extent)):
                yield self.variable(self.emit(task * each + step), extent)

    def combine_across(self, value: Val, threads: int, combine: object) -> Val:
        raise Error(f"on the CPU a row has one thread, not {threads}")

    def prefetch(self, buffer: ir.Value, offset: Index) -> None:
        """Into L2, so that it does not push out what is being worked on."""
        memref.prefetch(buffer, [self.emit(offset).ir], False, 2, True)

    def scratch(self, elements: int, element: str) -> ir.Value:
        if elements * bits_of(element) // 8 > MOST_STACK:
            raise Error(f"a tile of {elements} {element} is past the limit of {MOST_STACK} bytes")
        return memref.alloca(ir.Type.parse(f"memref<{elements}x{element}>"), [], [], alignment=CACHE_LINE)


class CpuContraction:
    """A task computes one tile. For each slab of K, a panel of B meets every strip of A, a part at a time.

    A part's sums stay in registers for the whole slab, and in a buffer on the stack between slabs.
    """

    def __init__(self, frame: CpuFrame, form: forms.Contraction, functions: Functions) -> None:
        self.frame, self.form, self.tile = frame, form, form.tile
        self.a, self.b, self.body = functions(form.a.element), functions(form.b.element), functions(form.body)
        self.element = self.a.element
        self.lanes = frame.target.vector_bytes * 8 // bits_of(self.element)
        tile = form.tile
        if tile.m % tile.part_m or tile.n % tile.part_n or tile.part_n % self.lanes:
            raise Error(f"a tile must be made of whole parts, and a part of whole vectors of {self.lanes}")
        rows, columns = ceil_div(form.m, tile.m), ceil_div(form.n, tile.n)
        task = frame.task(form.batch * rows * columns)
        if form.m < form.n:  # Tasks that follow each other share their piece of the larger operand.
            self.batch, column, row = unravel(task, (form.batch, columns, rows))
        else:
            self.batch, row, column = unravel(task, (form.batch, rows, columns))
        self.m, self.n = row * tile.m, column * tile.n
        self.sums = frame.scratch(tile.m * tile.n, self.element)
        self.a_block = frame.scratch(tile.m * tile.k, self.element) if form.a.staged else None
        self.b_panel = frame.scratch(tile.k * tile.part_n, self.element) if form.b.staged else None

    def write(self) -> None:
        frame, form, tile = self.frame, self.form, self.tile
        slabs = ceil_div(form.k, tile.k)
        for vector in frame.loop(tile.m * tile.n // self.lanes if slabs > 1 else 0):
            frame.store(constant(0, self.element), self.sums, vector * self.lanes + lane(self.lanes))
        for slab in frame.loop(slabs):
            k = slab * tile.k
            if self.a_block:
                self._stage_a(k)
            for panel in frame.loop(tile.n // tile.part_n):
                for _ in frame.when_below((self.n + panel * tile.part_n, form.n)):
                    if self.b_panel:
                        self._stage_b(k, panel * tile.part_n)
                    for strip in frame.loop(tile.m // tile.part_m):
                        for _ in frame.when_below((self.m + strip * tile.part_m, form.m)):
                            self._multiply(slab, strip * tile.part_m, panel * tile.part_n, resume=slabs > 1)
        self._store()

    def _read(self, operand: Inliner, row: Index, k: Index) -> Val:
        """Past the end of K an operand is zero."""
        lanes, depth = lanes_of(k), self.form.k
        inside = window(k - lane(lanes), lanes, depth) if k.high >= depth else k
        return self.frame.unless_past(k, depth, operand(self.batch, row, inside), 0)

    def _stage_a(self, k: Index) -> None:
        frame, tile = self.frame, self.tile
        for row in frame.loop(tile.m):
            for vector in frame.loop(ceil_div(tile.k, self.lanes)):
                for step in frame.vectors(vector, self.lanes, tile.k):
                    value = self._read(self.a, (self.m + row).clamp(0, self.form.m - 1), k + step)
                    frame.store(value, self.a_block, row * tile.k + step)

    def _stage_b(self, k: Index, column: Index) -> None:
        frame, tile, lanes = self.frame, self.tile, self.lanes
        together = gcd(tile.k, 2)  # Two fp4 numbers share a byte and a scale.
        for count in frame.loop(tile.k // together):
            for step in (count * together + i for i in range(together)):
                for start in range(0, tile.part_n, lanes):
                    value = self._read(self.b, window(self.n + column + start, lanes, self.form.n), k + step)
                    frame.store(value, self.b_panel, step * tile.part_n + start + lane(lanes))

    def _a(self, slab: Index, row: Index, step: Index) -> Val:
        if self.a_block:
            return self.frame.load(self.a_block, row * self.tile.k + step)
        return self.a(self.batch, (self.m + row).clamp(0, self.form.m - 1), slab * self.tile.k + step)

    def _b(self, slab: Index, panel: Index, column: Index, step: Index) -> Val:
        if self.b_panel:
            return self.frame.load(self.b_panel, step * self.tile.part_n + column)
        return self.b(self.batch, self.n + panel + column, slab * self.tile.k + step)  # Its panels are padded.

    def _run(self, slab: Index) -> int:
        """How many steps in k go by before A's address must be worked out anew."""
        if self.a_block:
            return self.tile.k
        row = Index.below("row", self.form.m)
        return contiguous_run(lambda k: self.a.source(self.batch, row, slab * self.tile.k + k)[1], self.tile.k)

    def _multiply(self, slab: Index, row: Index, column: Index, resume: bool) -> None:
        frame, tile, lanes = self.frame, self.tile, self.lanes
        columns = [lane(lanes) + start for start in range(0, tile.part_n, lanes)]
        places = [(row + i) * tile.n + column + j for i in range(tile.part_m) for j in columns]
        run = self._run(slab)
        unroll = next(count for count in (4, 3, 2, 1) if run % count == 0)

        def steps(start: Index, count: Index, sums: list[Val]) -> list[Val]:
            first = start * run + count * unroll
            self._prefetch(slab, row, column, first, unroll)
            for step in (first + i for i in range(unroll)):
                vectors, totals, sums = [self._b(slab, column, j, step) for j in columns], iter(sums), []
                for i in range(tile.part_m):
                    scalar = self._a(slab, row + i, step).splat(lanes)
                    sums += [multiply_add(scalar, vector, next(totals)) for vector in vectors]
            return sums

        initial = [frame.load(self.sums, place) if resume else constant(0, self.element, lanes) for place in places]
        totals = frame.fold(tile.k // run, initial, lambda i, sums: frame.fold(run // unroll, sums, partial(steps, i)))
        for place, total in zip(places, totals, strict=True):
            frame.store(total, self.sums, place)

    def _prefetch(self, slab: Index, row: Index, column: Index, step: Index, steps: int) -> None:
        """While a panel meets the strips of A, each strip fetches its share of the panel that comes next."""
        form, tile = self.form, self.tile
        strips, panels, slabs = tile.m // tile.part_m, tile.n // tile.part_n, form.k // tile.k
        if self.b_panel or strips == 1:
            return
        following = slab * panels + column // tile.part_n + 1
        n = self.n + following // (slabs * panels) * tile.n + following % panels * tile.part_n
        inside = (n // tile.part_n).clamp(0, (form.n - 1) // tile.part_n) * tile.part_n
        buffer, panel = self.b.source(self.batch, inside, following // panels % slabs * tile.k)
        share = ceil_div(tile.part_n, strips)  # Elements for each step.
        start = panel + (row // tile.part_m * tile.k + step) * share
        for ahead in range(0, steps * share, CACHE_LINE * 8 // bits_of(self.element)):
            self.frame.prefetch(buffer, start + ahead)

    def _store(self) -> None:
        frame, form, tile = self.frame, self.form, self.tile
        lanes = gcd(tile.n, 2 * self.lanes)
        for row in frame.loop(tile.m):
            for _ in frame.when_below((self.m + row, form.m)):
                for vector in frame.loop(tile.n // lanes):
                    for n in frame.vectors(self.n // lanes + vector, lanes, form.n):
                        total = frame.load(self.sums, row * tile.n + vector * lanes + lane(lanes_of(n)))
                        self.body.store(self.batch, self.m + row, n, total)
