"""The attention form on a GPU: flash attention, which never stores the scores.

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
from nibble.lowering.backends.gpu import matrix
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.matrix_unit import Cores
from nibble.lowering.backends.gpu.plan import STAGES
from nibble.lowering.backends.gpu.staging import CHUNK_BYTES, CHUNKS, DoubleBuffer, OperandSource, StagedTile
from nibble.lowering.emit import numerics
from nibble.lowering.emit.frame import lane, lanes_of, window
from nibble.lowering.emit.inlining import apply, maximum
from nibble.lowering.emit.ssa import Val, concatenate, constant, intrinsic, select
from nibble.lowering.integers import ceil_div
from nibble.lowering.kernel import forms
from nibble.lowering.kernel.arithmetic import element_name
from nibble.lowering.tiled.loops import Functions
from nibble_runtime.errors import Error

Queries = list[tuple[StagedTile, int, list[Val]]]


@dataclass
class Query:
    """What a lane knows of one query so far. `total` covers the lane's own keys only."""

    largest: Val
    total: Val
    outputs: list[Val]


class GpuAttention:
    def __init__(self, frame: GpuFrame, form: forms.Attention, functions: Functions) -> None:
        self.frame, self.form, self.functions, tile = frame, form, functions, form.tile
        self.element, target = functions(form.q.element).element, frame.target
        types = {element_name(type): type for type in target.attention_types}
        if self.element not in types or not (instruction := target.matrix_instruction(types[self.element])):
            raise Error(f"{target} has no attention kernel for {self.element}")
        is_whole = tile.m % tile.part_m == tile.part_m % 16 == tile.n % 32 == 0 and tile.n >= form.width
        if not is_whole or tile.k * instruction.operand.size != CHUNKS * CHUNK_BYTES:
            raise Error(
                "a tile must hold 128 bytes of keys, parts of 16 queries or more, and a head in multiples of 32"
            )

        # f16 weights are scaled by 2^15, which the total cancels. That keeps the small ones clear of the subnormals,
        # which are coarse, and which gfx90a's MFMA flushes.
        self.boost = 15 if self.element == "f16" else 0
        blocks = ceil_div(form.queries, tile.m)
        workgroup, thread = frame.start(form.batch * blocks, tile.m // tile.part_m * target.wave)
        workgroup = frame.grouped_by_die(workgroup)  # The blocks of a head share its keys.
        self.batch, self.cores = workgroup // blocks, Cores(frame, instruction, thread % target.wave)
        first = workgroup % blocks * tile.m + thread // target.wave * tile.part_m + self.cores.row
        self.rows = [first + i for i in range(0, tile.part_m, self.cores.size)]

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
        """For each step along a head: the keys' tile, the step in it, and that part of each of this lane's queries."""
        form, cores, steps = self.form, self.cores, []
        for (slab, tile), step in product(enumerate(self.keys), range(cores.steps)):
            chunk = cores.chunk_of(cores.group, step)
            if (start := (chunk + slab * CHUNKS) * cores.chunk).low < form.depth:
                columns = window(start, cores.chunk, form.depth)
                loads = [self.functions(form.q.element)(self.batch, self._inside(row), columns) for row in self.rows]
                masked = [self.frame.unless_past(start + lane(cores.chunk), form.depth, x, 0) for x in loads]
                steps.append((tile, step, [cores.operand(x.splat(cores.chunk)) for x in masked]))
        return steps

    def _inside(self, row: Index) -> Index:
        return row.clamp(0, self.form.queries - 1)

    def _scores(self, queries: Queries, block: Index, step: int) -> list[Val]:
        """For each of this lane's queries, a chunk of neighbouring keys."""
        form, cores, runs = self.form, self.cores, []
        for key in cores.rows_for(cores.chunk_of(cores.receiver, step)):
            sums = [constant(0, "f32", cores.run)] * len(self.rows)
            for tile, along, fragments in queries:
                sums = cores.multiply(fragments, cores.read(tile, self.memory, block % STAGES, key, along), sums)
            runs.append(sums)
        first = block * form.tile.k + cores.chunk_of(cores.group, step) * cores.chunk
        score, keys = self.functions(form.score), window(first, cores.chunk, form.keys)
        pairs = zip(self.rows, zip(*runs, strict=True), strict=True)
        scores = [score(self.batch, self._inside(row), keys, concatenate(products)) for row, products in pairs]
        return [
            self.frame.unless_past(first + lane(cores.chunk), form.keys, x, -inf).splat(cores.chunk) for x in scores
        ]

    def _over_groups(self, value: Val, combine: Callable[[Val, Val], Val]) -> Val:
        for bit in range(self.cores.groups.bit_length() - 1):
            value = combine(value, self.frame.exchange(value, self.cores.spacing << bit))
        return value

    def _weights(self, query: Query, scores: list[Val]) -> list[Val]:
        """Brings `query` up to these scores. A NaN among them reaches the total, so the maximum may ignore it.

        Only a log-sum-exp needs it there, to tell a NaN from an infinite score, which also makes the total NaN.
        """

        def larger(a: Val, b: Val) -> Val:
            return maximum(a, b) if self.form.per_row else intrinsic("llvm.maxnum", a, b)

        def lanes(vectors: list[Val]) -> list[Val]:
            return [x[i] for x in vectors for i in range(self.cores.chunk)]

        largest = self._over_groups(reduce(larger, lanes(scores), query.largest), larger)
        shift = select(largest.equals(-inf), 0, largest)  # Every key so far is masked.
        decay = self.frame.exp2((query.largest - shift) * log2(e))
        exponents = [(x - shift) * log2(e) for x in scores]
        weights = [self.frame.exp2(x + self.boost if self.boost else x) for x in exponents]
        query.largest, query.total = largest, reduce(Val.__add__, lanes(weights), query.total * decay)
        query.outputs = [x * decay for x in query.outputs]
        return (
            weights if self.element == "f32" else [numerics.narrow(x, self.element, self.frame.target) for x in weights]
        )

    def _attend(self, queries: Queries, block: Index, state: list[Query]) -> None:
        cores = self.cores
        scores = zip(*(self._scores(queries, block, step) for step in range(cores.steps)), strict=True)
        weights = [list(map(cores.operand, self._weights(x, list(own)))) for x, own in zip(state, scores, strict=True)]
        chunks = range(0, self.form.tile.n // cores.chunk, cores.groups)
        columns = [row for first in chunks for row in cores.rows_for(cores.receiver + first)]
        for step, (place, column) in product(range(cores.steps), enumerate(columns)):
            values = cores.read(self.values, self.memory, block % STAGES, column, step)
            sums = cores.multiply([own[step] for own in weights], values, [query.outputs[place] for query in state])
            for query, total in zip(state, sums, strict=True):
                query.outputs[place] = total

    def write(self) -> None:
        frame, cores, blocks = self.frame, self.cores, ceil_div(self.form.keys, self.form.tile.k)
        outputs = [constant(0, "f32", cores.run)] * (self.form.tile.n // cores.size)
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

        buffer = DoubleBuffer(self.memory, [self.values, *self.keys], blocks, self._fetch)
        queries, ahead = self._queries(), buffer.start()
        frame.barrier()
        finished = unpacked(frame.fold(blocks, empty * len(self.rows) + ahead, advance))
        for row, query in zip(self.rows, finished, strict=True):
            self._store(row, query)

    def _store(self, row: Index, query: Query) -> None:
        frame, form, cores = self.frame, self.form, self.cores
        total = self._over_groups(query.total, Val.__add__)
        reciprocal, runs = 1 / total, cores.chunk // cores.run
        outputs = matrix.pinned(cores.instruction.family, query.outputs)
        for _ in frame.when_below((row, form.queries)):
            for number, first in enumerate(range(0, len(outputs), runs)):
                result = concatenate(outputs[first : first + runs]) * reciprocal
                for columns in frame.vectors(cores.group + number * cores.groups, cores.chunk, form.width):
                    lanes = lanes_of(columns)
                    self.functions(form.body).store(
                        self.batch, row, columns, result.shuffle(range(lanes)) if lanes > 1 else result[0]
                    )
        for name in form.per_row:
            for _ in frame.when_below((row, form.queries), (cores.group, 1)):
                finite = apply("math.log", total * 2.0**-self.boost) + query.largest
                lse = select(abs(query.largest).equals(inf), query.largest, finite)
                self.functions(name).store(self.batch, row, lse)
