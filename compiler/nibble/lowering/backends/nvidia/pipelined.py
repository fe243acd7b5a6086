"""The schedule `nvidia.pipelined`: a persistent, warp-specialised product of operands that are only copied.

A workgroup stays on its SM and takes tile after tile. Its first warpgroup copies, and each of the others multiplies 64
rows. They meet in a ring of stages, each with a barrier that says it is full and one that says it is free; so the
copies for the next tile go on while this one is stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from mlir import ir

from nibble.graph import Value, ops
from nibble.graph.access import doubtful_lens, operand_points, reads
from nibble.graph.index import Index, Point, numeric_factor, unravel
from nibble.lowering.backends.gpu.staging import CHUNK_BYTES, ROW_BYTES
from nibble.lowering.backends.gpu.tilings import family_of, k_major_packings, unscaled_matmul
from nibble.lowering.backends.gpu.workgroup import instruction_for, require_runs
from nibble.lowering.backends.nvidia import instructions
from nibble.lowering.backends.nvidia.copies import AsyncCopy, ChunkCopy, Extents, TmaCopy, loaded_tensor, tma_tensor
from nibble.lowering.backends.nvidia.frame import NvidiaFrame
from nibble.lowering.backends.nvidia.instructions import MOST_WGMMA_COLUMNS, WARPGROUP, WGMMA_ROWS
from nibble.lowering.emit.frame import lanes_of
from nibble.lowering.emit.ssa import Val, bits_of, constant, element_name, from_lanes, select
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.checks import require_fields, require_loads
from nibble.lowering.schedules.matmul import ContractionProblem, Factor, Matmul, Packings, Tiling, stored_offset
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble.targets import Gpu
from nibble.targets.description import Family
from nibble_dialects.kernel import forms
from nibble_dialects.kernel.forms import Load, Tile
from nibble_runtime.errors import Error
from nibble_runtime.sizes import minimum

BAND = 16
MOST_STAGES = 8
BARRIER_BYTES = 8
REGISTERS = 504
"""The registers of one thread from each of three warpgroups together, when they fill an SM."""

_SHAPES = [(128, 256), (192, 128), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32)]
_L2_BYTES_A_CYCLE = 48
_TILE_OVERHEAD_CYCLES = 1500


@dataclass
class Pipelined(Schedule):
    target: Gpu

    name = "nvidia.pipelined"
    form = forms.Contraction
    overlaps_previous_kernel = True

    def candidates(self, problem: ContractionProblem) -> list[Tiling]:
        matmul = unscaled_matmul(self.target, problem)
        if family_of(self.target, matmul) is not Family.WGMMA:
            return []
        packings = k_major_packings(matmul)
        a, b = (_load_for(matmul, factor, packings) for factor in (matmul.a, matmul.b))
        if not a or not b:
            return []
        k, b_along_k = ROW_BYTES // matmul.operand.size, b is Load.CP_ASYNC or matmul.b.runs_along_k(packings)

        def tiling(tile: Tile) -> Tiling:
            stages = ring_stages(self.target, tile, matmul.tile_count(tile), ceil_div(matmul.k, k))
            return Tiling(self.name, self._cycles(matmul, tile), matmul, tile, (a, b), packings, stages)

        tiles = [Tile(m, n, k, WGMMA_ROWS, n) for m, n in _SHAPES if b_along_k or n % k == 0]
        return sorted(map(tiling, tiles), key=lambda x: x.cycles)

    def _cycles(self, matmul: Matmul, tile: Tile) -> float:
        """Estimates the time. A step takes as long as the tensor cores or the copies from L2, whichever is slower."""
        rounds = ceil_div(matmul.tile_count(tile), self.target.compute_units)
        step = max(tile.m * tile.n / 32, (tile.m + tile.n) * ROW_BYTES / _L2_BYTES_A_CYCLE)
        return rounds * (ceil_div(matmul.k, tile.k) * step + _TILE_OVERHEAD_CYCLES + tile.m * tile.n / 8)

    def verify(self, form: forms.Contraction, functions: Functions) -> None:
        require_loads({"a": form.a, "b": form.b}, (Load.TMA, Load.CP_ASYNC))
        require_fields(form, paired=False)
        tile, instruction = form.tile, instruction_for(self.target, form, functions)
        require(instruction.family is Family.WGMMA, "operands that wgmma takes", element_name(instruction.operand))
        depth = ROW_BYTES // instruction.operand.size
        require(tile.k == depth, f"tile.k = {depth}, which makes {ROW_BYTES} bytes", tile.k)
        is_whole = (tile.part_m, tile.part_n) == (WGMMA_ROWS, tile.n)
        require(is_whole, f"parts of {WGMMA_ROWS} by tile.n", f"{tile.part_m} by {tile.part_n}")
        fits = tile.n % 32 == 0 and max(tile.m, tile.n) <= MOST_WGMMA_COLUMNS and tile.m * tile.n <= 128 * 256
        require(fits, "a tile within 128 by 256 or 256 by 128, with n a multiple of 32", f"{tile.m} by {tile.n}")
        most = _fitting_stages(self.target, tile)
        require(2 <= form.stages <= most, f"2 to {most} stages", form.stages)
        _verify_copy("a", form.a, functions, (form.batch, form.m, form.k), tile.m)
        _verify_copy("b", form.b, functions, (form.batch, form.n, form.k), tile.n)

    def write(self, frame: NvidiaFrame, form: forms.Contraction, functions: Inliners) -> None:
        RingLoops(frame, form, functions).write()


def _load_for(matmul: Matmul, factor: Factor, packings: Packings) -> Load | None:
    """Chooses how the factor reaches shared memory without passing through registers, if it can."""
    batch, row, k = factor.symbolic_point
    *path, (source, point) = reads(factor.data, factor.point(batch, row, k))
    moves_only = all(isinstance(x.op, ops.View) or _pads_with_zeros(x) for x, _ in path)
    if not (moves_only and isinstance(source.op, ops.Parameter) and factor.data.type is matmul.operand):
        return None
    position, size = stored_offset(source, point, packings), matmul.operand.size
    tensor = None if any(_reaches_padding(*read) for read in path) else tma_tensor(position, row, k, size)
    if tensor and (tensor.along_k or size == 2):  # `wgmma` transposes only 16-bit types.
        return Load.TMA
    chunk, depth = CHUNK_BYTES // size, matmul.extents[3]
    within = Index.below("within", chunk)
    chunks = Index.below("chunk", depth // chunk) * chunk + within
    start = position.substitute(dict.fromkeys(k.variables, chunks)) - within
    in_chunks = depth % chunk == start.divisor % chunk == 0 and not start.variables & within.variables
    return Load.CP_ASYNC if in_chunks else None


def _pads_with_zeros(value: Value) -> bool:
    return isinstance(value.op, ops.Pad) and not value.op.value and not doubtful_lens(value.inputs[0])


def _reaches_padding(value: Value, point: Point) -> bool:
    if not isinstance(value.op, ops.Pad):
        return False
    [(_, clamped)] = operand_points(value, point)
    return any(index - before != inside for index, before, inside in zip(point, value.op.pads, clamped, strict=False))


def _verify_copy(name: str, operand: forms.Operand, functions: Functions, extents: Extents, rows: int) -> None:
    function = functions(operand.element)
    size = bits_of(function.element) // 8
    if operand.load is Load.CP_ASYNC:
        require_runs(name, operand, functions)
        require(extents[2] * size % CHUNK_BYTES == 0, f"k to be whole chunks of {CHUNK_BYTES} bytes", extents[2])
        return
    tensor = loaded_tensor(function, extents)
    if not tensor or not isinstance(function.loaded_buffer, ir.BlockArgument):
        raise Error(f"needs {name} to be an argument with strides of whole 16 bytes for TMA, not @{operand.element}")
    require(operand.along_k == tensor.along_k, f"{name}.along_k to say how it lies", str(operand.along_k).lower())
    if not tensor.along_k:
        require(size == 2, f"{name} to have 16 bits if it runs across k", function.element)
        require(rows % 64 == 0, f"tiles of a multiple of 64 rows for {name}, which runs across k", rows)


def _resident(tile: Tile) -> int:
    """Counts the workgroups on an SM. Of two small ones, one multiplies while the other stores or starts up."""
    return 2 if tile.m * tile.n <= 128 * 64 else 1


def _grid(target: Gpu, tile: Tile, tiles: int) -> int:
    return minimum(tiles, _resident(tile) * target.compute_units)


def _fitting_stages(target: Gpu, tile: Tile) -> int:
    room = target.shared_memory // _resident(tile) - 1024
    return min(room // ((tile.m + tile.n) * ROW_BYTES), MOST_STAGES)


def ring_stages(target: Gpu, tile: Tile, tiles: int, steps: int) -> int:
    """Chooses as many stages as fit, but no more than a workgroup has steps in all of its tiles."""
    return min(_fitting_stages(target, tile), max(ceil_div(tiles, _grid(target, tile, tiles)) * steps, 2))


class RingLoops:
    """Writes the producer's loop and the consumers'."""

    def __init__(self, frame: NvidiaFrame, form: forms.Contraction, functions: Inliners) -> None:
        self.frame, self.form, self.body, tile = frame, form, functions(form.body), form.tile
        self.element = functions(form.a.element).element
        self.consumers, self.steps, self.stages = tile.m // WGMMA_ROWS, ceil_div(form.k, tile.k), form.stages
        band = numeric_factor(rows := ceil_div(form.m, tile.m), BAND)
        self.counts = form.batch, rows // band, ceil_div(form.n, tile.n), band

        grid = _grid(frame.target, tile, prod(self.counts))
        frame.ration_registers(_resident(tile))
        self.workgroup, self.thread = frame.start(grid, (1 + self.consumers) * WARPGROUP)
        self.stride = _resident(tile) * frame.target.compute_units  # With a smaller grid there is one round.
        self.rounds = ceil_div(prod(self.counts), self.stride)

        def copy(operand: forms.Operand, extent: int, rows: int) -> AsyncCopy:
            kind = TmaCopy if operand.load is Load.TMA else ChunkCopy
            return kind(frame, functions(operand.element), (form.batch, extent, form.k), rows)

        self.a, self.b = copy(form.a, form.m, tile.m), copy(form.b, form.n, tile.n)
        self.by_tma = [x for x in (self.a, self.b) if isinstance(x, TmaCopy)]
        self.by_chunks = len(self.by_tma) < 2
        self.stage_bytes = self.a.size + self.b.size
        self.memory = instructions.shared_address(frame.shared(self.stages * (self.stage_bytes + 2 * BARRIER_BYTES)))

    def _tiles(self, count: Index) -> tuple[Val, Val]:
        """Gives the addresses of A's and B's tiles for the step that is `count` steps from the kernel's start."""
        a = self.memory + self.frame.emit(count % self.stages * self.stage_bytes)
        return a, a + self.a.size

    def _full(self, count: Index) -> Val:
        return self.memory + self.frame.emit(count % self.stages * 2 * BARRIER_BYTES + self.stages * self.stage_bytes)

    def _free(self, count: Index) -> Val:
        return self._full(count) + BARRIER_BYTES

    def _work(self) -> Iterator[tuple[Index, Index, Index, Index]]:
        """Loops over this workgroup's tiles: yields the steps before one, its batch, and its first row and column."""
        frame, tile, total = self.frame, self.form.tile, prod(self.counts)
        for number in frame.loop(self.rounds):
            item = number * self.stride + self.workgroup
            for _ in frame.when_below((item, total)):
                batch, band, column, row = unravel(frame.variable(frame.emit(item), total), self.counts)
                yield number * self.steps, batch, (band * self.counts[-1] + row) * tile.m, column * tile.n

    def write(self) -> None:
        frame = self.frame
        for _ in frame.when_below((self.thread, 1)):
            for copy in () if frame.maps_by_value else self.by_tma:  # All first, as a fence waits for a prefetch.
                instructions.acquire_map(copy.map)
            for copy in self.by_tma:
                instructions.prefetch_map(copy.map)
            for stage in frame.loop(self.stages):
                instructions.initialize_barrier(self._full(stage), bool(self.by_tma) + WARPGROUP * self.by_chunks)
                instructions.initialize_barrier(self._free(stage), self.consumers * WARPGROUP // frame.target.wave)
            instructions.publish_shared()
        frame.barrier()
        group = frame.variable(instructions.uniform(frame.emit(self.thread // WARPGROUP)), 1 + self.consumers)
        with frame.after_previous_kernel():
            for is_producer in frame.either(frame.emit(group) < 1):
                self._share_registers(is_producer)
                if is_producer:
                    self._produce(self.thread % WARPGROUP)
                else:
                    self._consume(frame.variable(frame.emit(group - 1), self.consumers), self.thread % WARPGROUP)

    def _share_registers(self, is_producer: bool) -> None:
        """Moves registers from the producer to two consumers whose accumulators need them."""
        if self.form.tile.n > 128 and self.consumers == 2:
            kept = 88 if self.by_chunks else 40  # For `cp.async`, the producer computes addresses.
            instructions.set_registers(kept if is_producer else (REGISTERS - kept) // 2, increase=not is_producer)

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
        for _ in self.frame.when_below((thread, 1)) if self.by_tma else ():
            instructions.arrive_expecting(full, sum(copy.size for copy in self.by_tma))
            for copy, address, first in sides:
                if isinstance(copy, TmaCopy):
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
                """Multiplies a stage. One group of products stays in flight, so the stage before it is released."""
                count = before + step
                a, b = self._tiles(count)
                a += frame.emit(part * WGMMA_ROWS * ROW_BYTES)
                steps = list(zip(self.a.descriptors(a), self.b.descriptors(b), strict=True))
                instructions.wait(self._full(count), frame.emit(count // self.stages % 2))
                if self.by_chunks:
                    instructions.publish_shared()
                sums = instructions.wgmma(self.element, steps, (self.a.along_k, self.b.along_k), sums)
                instructions.finish_wgmma(in_flight=1)
                release(count - 1, (0 - step, 0))
                return sums

            zeros = [constant(0, "i32" if self.element == "i8" else "f32")] * (self.form.tile.n // 2)
            sums = frame.fold(self.steps, instructions.pinned(zeros), multiply)
            instructions.finish_wgmma()
            release(before + self.steps - 1)
            self._store(instructions.pinned(sums), batch, m + part * WGMMA_ROWS, n, thread)

    def _store(self, sums: list[Val], batch: Index, m: Index, n: Index, thread: Index) -> None:
        """Runs the epilogue. A warp has 16 rows; of each 8 columns, a lane has two in one row and the eighth after."""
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
