"""The schedule `gpu.attention`: flash attention, which never stores the scores.

A wave keeps its queries in registers and meets the keys a block at a time, with a running maximum and sum for each
query. The rows of K are read in an order such that a lane's scores are neighbours, as many as make 16 bytes of weights.
They are then, as they stand, the lane's fragment for the product with V.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from math import e, inf, log2

from nibble.graph.index import Index
from nibble.lowering.backends.gpu import staging
from nibble.lowering.backends.gpu.frame import GpuFrame, require_workgroup
from nibble.lowering.backends.gpu.multipliers import MatrixUnit, require_accumulators
from nibble.lowering.backends.gpu.staging import CHUNK_BYTES, CHUNKS, ROW_BYTES, STAGES, OperandSource, StagedTile
from nibble.lowering.emit import numerics
from nibble.lowering.emit.frame import lane, lanes_of, window
from nibble.lowering.emit.inlining import apply, maximum
from nibble.lowering.emit.ssa import Val, bits_of, concatenate, constant, element_name, intrinsic, select
from nibble.lowering.integers import ceil_div, round_up
from nibble.lowering.schedules.attention import AttentionProblem, AttentionTiling
from nibble.lowering.schedules.checks import require_loads
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble.targets import Gpu
from nibble.targets.description import MatrixInstruction
from nibble_dialects.kernel import forms
from nibble_dialects.kernel.forms import Load, Tile
from nibble_runtime.sizes import hint

WAVES = 4

MatrixUnits = Callable[[GpuFrame, MatrixInstruction, Index], MatrixUnit]
Queries = list[tuple[StagedTile, int, list[Val]]]


@dataclass
class Query:
    """What a lane knows of one query so far. `total` covers the lane's own keys only."""

    largest: Val
    total: Val
    outputs: list[Val]


@dataclass
class FlashAttention(Schedule):
    target: Gpu
    unit: MatrixUnits

    name = "gpu.attention"
    form = forms.Attention

    def candidates(self, problem: AttentionProblem) -> list[AttentionTiling]:
        """Gives a wave 32 queries if its registers have room and every compute unit has work, and otherwise 16."""
        target, type = self.target, problem.v.data.type
        if type not in target.attention_types or not (instruction := target.matrix_instruction(type)):
            return []
        (batch, queries, depth), (_, width, keys) = (map(hint, x.extents) for x in (problem.q, problem.v))
        is_large = width <= 64 and batch * ceil_div(queries, WAVES * 32) >= 2 * target.compute_units
        rows, columns = 32 if is_large else 16, round_up(width, 32)
        tile = Tile(WAVES * rows, columns, ROW_BYTES // type.size, rows, columns)
        instructions = rows * round_up(keys, tile.k) * (depth + columns) / (16 * 16 * instruction.k)
        cycles = ceil_div(batch * ceil_div(queries, tile.m), target.compute_units) * instructions * instruction.cycles
        return [AttentionTiling(self.name, cycles, tile, (Load.IN_PLACE, Load.STAGED, Load.STAGED))]

    def verify(self, form: forms.Attention, functions: Functions) -> None:
        require_loads({"q": form.q}, (Load.IN_PLACE,))
        require_loads({"k": form.k, "v": form.v}, (Load.STAGED,))
        tile, wave, element = form.tile, self.target.wave, functions(form.q.element).element
        types = _instructions(self.target)
        require(element in types, f"operands of {' or '.join(types)} on {self.target}", element)
        keys = 8 * ROW_BYTES // bits_of(element)
        require(tile.k == keys, f"tile.k = {keys}, which makes {ROW_BYTES} bytes", tile.k)
        require(tile.part_m % 16 == 0, "tile.part_m to be a multiple of 16", tile.part_m)
        covers_values = tile.n % 32 == 0 and tile.n >= form.width
        require(covers_values, f"tile.n to be a multiple of 32, and {form.width} or more", tile.n)
        require(tile.part_n == tile.n, f"tile.part_n = {tile.n}", tile.part_n)
        require_accumulators(tile.part_m * tile.n // wave)
        threads = tile.m // tile.part_m * wave
        require_workgroup(self.target, threads, STAGES * (tile.n + round_up(form.depth, keys)) * ROW_BYTES)
        staging.require_whole_rows(threads, tile.n, keys)

    def write(self, frame: GpuFrame, form: forms.Attention, functions: Inliners) -> None:
        AttentionLoops(frame, form, functions, self.unit).write()


def _instructions(target: Gpu) -> dict[str, MatrixInstruction]:
    return {element_name(x.operand): x for x in target.matrix_instructions if x.operand in target.attention_types}


class AttentionLoops:
    def __init__(self, frame: GpuFrame, form: forms.Attention, functions: Inliners, unit: MatrixUnits) -> None:
        self.frame, self.form, self.functions, tile = frame, form, functions, form.tile
        self.element, target = functions(form.q.element).element, frame.target

        # f16 weights are scaled by 2^15, which the total cancels. That keeps the small ones clear of the subnormals,
        # which are coarse, and which gfx90a's MFMA flushes.
        self.boost = 15 if self.element == "f16" else 0
        blocks = ceil_div(form.queries, tile.m)
        workgroup, thread = frame.start(form.batch * blocks, tile.m // tile.part_m * target.wave)
        workgroup = frame.grouped_by_die(workgroup)  # The blocks of a head share its keys.
        self.batch = workgroup // blocks
        self.unit = unit(frame, _instructions(target)[self.element], thread % target.wave)
        first = workgroup % blocks * tile.m + thread // target.wave * tile.part_m + self.unit.row
        self.rows = [first + i for i in range(0, tile.part_m, self.unit.size)]

        keys = OperandSource(functions(form.k.element), self.batch, Index(), form.keys, form.depth, form.k.along_k)
        values = OperandSource(functions(form.v.element), self.batch, Index(), form.width, form.keys, form.v.along_k)
        self.values = StagedTile(frame, values, tile.n, CHUNK_BYTES, 0, thread)
        self.keys: list[StagedTile] = []  # One for each 128 bytes of a key.
        for _ in range(0, form.depth, tile.k):
            self.keys.append(StagedTile(frame, keys, tile.k, CHUNK_BYTES, [self.values, *self.keys][-1].end, thread))
        self.memory = frame.shared(self.keys[-1].end)

    def _fetch(self, block: Index) -> list[Val]:
        moved = [replace(tile, source=replace(tile.source, first=block * tile.rows)) for tile in self.keys]
        return [*self.values.fetch(block), *(x for slab, tile in enumerate(moved) for x in tile.fetch(Index.of(slab)))]

    def _queries(self) -> Queries:
        """Loads the queries. Each step along a head has the keys' tile, the step in it, and this lane's fragments."""
        form, unit, steps = self.form, self.unit, []
        for (slab, tile), step in product(enumerate(self.keys), range(unit.steps)):
            chunk = unit.chunk_of(unit.group, step)
            if (start := (chunk + slab * CHUNKS) * unit.chunk).low < form.depth:
                columns = window(start, unit.chunk, form.depth)
                loads = [self.functions(form.q.element)(self.batch, self._inside(row), columns) for row in self.rows]
                masked = [self.frame.unless_past(start + lane(unit.chunk), form.depth, x, 0) for x in loads]
                steps.append((tile, step, [unit.operand(x.splat(unit.chunk)) for x in masked]))
        return steps

    def _inside(self, row: Index) -> Index:
        return row.clamp(0, self.form.queries - 1)

    def _scores(self, queries: Queries, block: Index, step: int) -> list[Val]:
        """Computes, for each of this lane's queries, the scores of a chunk of neighbouring keys."""
        form, unit, runs = self.form, self.unit, []
        for key in unit.rows_for(unit.chunk_of(unit.receiver, step)):
            sums = [constant(0, "f32", unit.run)] * len(self.rows)
            for tile, along, fragments in queries:
                sums = unit.multiply(fragments, unit.read(tile, self.memory, block % STAGES, key, along), sums)
            runs.append(sums)
        first = block * form.tile.k + unit.chunk_of(unit.group, step) * unit.chunk
        score, keys = self.functions(form.score), window(first, unit.chunk, form.keys)
        pairs = zip(self.rows, zip(*runs, strict=True), strict=True)
        scores = [score(self.batch, self._inside(row), keys, concatenate(products)) for row, products in pairs]
        return [self.frame.unless_past(first + lane(unit.chunk), form.keys, x, -inf).splat(unit.chunk) for x in scores]

    def _over_groups(self, value: Val, combine: Callable[[Val, Val], Val]) -> Val:
        return self.frame.combine_across(value, self.unit.groups, combine, self.unit.spacing)

    def _weights(self, query: Query, scores: list[Val]) -> list[Val]:
        """Brings `query` up to these scores. A NaN among them reaches the total, so the maximum may ignore it.

        Only a log-sum-exp needs it there, to tell a NaN from an infinite score, which also makes the total NaN.
        """

        def larger(a: Val, b: Val) -> Val:
            return maximum(a, b) if self.form.per_row else intrinsic("llvm.maxnum", a, b)

        def lanes(vectors: list[Val]) -> list[Val]:
            return [x[i] for x in vectors for i in range(self.unit.chunk)]

        largest = self._over_groups(reduce(larger, lanes(scores), query.largest), larger)
        shift = select(largest.equals(-inf), 0, largest)  # Every key so far is masked.
        decay = self.frame.exp2((query.largest - shift) * log2(e))
        exponents = [(x - shift) * log2(e) for x in scores]
        weights = [self.frame.exp2(x + self.boost if self.boost else x) for x in exponents]
        query.largest, query.total = largest, reduce(Val.__add__, lanes(weights), query.total * decay)
        query.outputs = [x * decay for x in query.outputs]
        return [x if self.element == "f32" else numerics.narrow(x, self.element, self.frame.target) for x in weights]

    def _attend(self, queries: Queries, block: Index, state: list[Query]) -> None:
        unit = self.unit
        scores = zip(*(self._scores(queries, block, step) for step in range(unit.steps)), strict=True)
        weights = [list(map(unit.operand, self._weights(x, list(own)))) for x, own in zip(state, scores, strict=True)]
        chunks = range(0, self.form.tile.n // unit.chunk, unit.groups)
        columns = [row for first in chunks for row in unit.rows_for(unit.receiver + first)]
        for step, (place, column) in product(range(unit.steps), enumerate(columns)):
            values = unit.read(self.values, self.memory, block % STAGES, column, step)
            sums = unit.multiply([own[step] for own in weights], values, [query.outputs[place] for query in state])
            for query, total in zip(state, sums, strict=True):
                query.outputs[place] = total

    def write(self) -> None:
        frame, unit, blocks = self.frame, self.unit, ceil_div(self.form.keys, self.form.tile.k)
        outputs = [constant(0, "f32", unit.run)] * (self.form.tile.n // unit.size)
        empty = [constant(-inf, "f32"), constant(0, "f32"), *outputs]

        def unpacked(carried: list[Val]) -> list[Query]:
            own = [carried[i * len(empty) :][: len(empty)] for i in range(len(self.rows))]
            return [Query(largest, total, rest) for largest, total, *rest in own]

        def advance(block: Index, carried: list[Val]) -> list[Val]:
            state = unpacked(carried)
            self._attend(queries, block, state)
            if fetched := buffer.advance(block, carried[len(self.rows) * len(empty) :]):
                frame.barrier()
            return [x for query in state for x in (query.largest, query.total, *query.outputs)] + fetched

        buffer = staging.DoubleBuffer(self.memory, [self.values, *self.keys], blocks, self._fetch)
        queries, ahead = self._queries(), buffer.start()
        frame.barrier()
        finished = unpacked(frame.fold(blocks, empty * len(self.rows) + ahead, advance))
        for row, query in zip(self.rows, finished, strict=True):
            self._store(row, query)

    def _store(self, row: Index, query: Query) -> None:
        frame, form, unit = self.frame, self.form, self.unit
        total = self._over_groups(query.total, Val.__add__)
        reciprocal, runs = 1 / total, unit.chunk // unit.run
        outputs = unit.pinned(query.outputs)
        for _ in frame.when_below((row, form.queries)):
            for number, first in enumerate(range(0, len(outputs), runs)):
                result = concatenate(outputs[first : first + runs]) * reciprocal
                for columns in frame.vectors(unit.group + number * unit.groups, unit.chunk, form.width):
                    self.functions(form.body).store(self.batch, row, columns, result.first(lanes_of(columns)))
        for name in form.per_row:
            for _ in frame.when_below((row, form.queries), (unit.group, 1)):
                finite = apply("math.log", total * 2.0**-self.boost) + query.largest
                lse = select(abs(query.largest).equals(inf), query.largest, finite)
                self.functions(name).store(self.batch, row, lse)
