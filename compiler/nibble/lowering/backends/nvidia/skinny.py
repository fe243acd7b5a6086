"""The schedule `nvidia.skinny`: a few rows times 4-bit weights, where reading the weights is all the cost.

The weights go from global memory straight to registers, are widened there, and become the left operand of `mma.sync`.
A lane loads 16 bytes, which is one block with one scale. The warps of a workgroup split K, and add up at the end.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice, product
from math import prod
from typing import NamedTuple

from nibble.graph import ElementType, Value
from nibble.graph.index import Index, unravel
from nibble.graph.ops import MX_BLOCK
from nibble.lowering.backends.gpu.frame import require_workgroup
from nibble.lowering.backends.gpu.multipliers import require_accumulators
from nibble.lowering.backends.gpu.tilings import k_major_packings
from nibble.lowering.backends.nvidia import instructions, nibbles
from nibble.lowering.backends.nvidia.frame import NvidiaFrame
from nibble.lowering.backends.nvidia.nibbles import BOTH_HALVES
from nibble.lowering.emit import numerics
from nibble.lowering.emit.frame import lane, window
from nibble.lowering.emit.ssa import Val, constant, maximum
from nibble.lowering.integers import ceil_div, round_up
from nibble.lowering.schedules.checks import require_fields, require_loads
from nibble.lowering.schedules.matmul import ContractionProblem, Matmul, Tiling
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble.plan.interleaving import BLOCK_BYTES
from nibble.plan.packing import Packing
from nibble.targets import Gpu
from nibble_dialects.kernel import forms
from nibble_dialects.kernel.forms import Load, Tile

WARP_DEPTH = 128
"""The k that a warp covers in a step: a block of 32 for each lane of a quad."""

_COLUMNS, _WARPS = (64, 48, 32, 16), (16, 12, 8, 4)

PREFETCH_BYTES = 128

EXPONENT_GAP = 126
"""The difference between bf16's exponent bias and E2M1's."""
LARGEST_EXPONENT = 254


@dataclass
class Skinny(Schedule):
    target: Gpu

    name = "nvidia.skinny"
    form = forms.Contraction
    overlaps_previous_kernel = True

    def candidates(self, problem: ContractionProblem) -> list[Tiling]:
        if not (matmul := nibbles.matmul_of(problem)):
            return []
        shared = nibbles.packings_for(matmul)
        if not shared and (matmul.b.zero_point or matmul.operand is not ElementType.BF16):
            return []
        if matmul.m > self.target.skinny_rows:
            return []

        def tiling(tile: Tile) -> Tiling:
            packings = shared or k_major_packings(matmul) | _in_warp_steps(matmul, tile)
            loads = Load.IN_PLACE, Load.INTERLEAVED if shared else Load.IN_PLACE
            return Tiling(self.name, self._cycles(matmul, tile), matmul, tile, loads, packings)

        m = min(round_up(matmul.m, 8), 32)
        tiles = [Tile(m, n, warps * WARP_DEPTH, m, n) for n, warps in product(_COLUMNS, _WARPS)]
        return sorted(map(tiling, tiles), key=lambda x: x.cycles)

    def _cycles(self, matmul: Matmul, tile: Tile) -> float:
        """Estimates the time. A step widens and multiplies, and waits for its loads for longer if the warps are few."""
        rounds, steps = ceil_div(matmul.tile_count(tile), self.target.compute_units), ceil_div(matmul.k, tile.k)
        step = tile.k * tile.n * (0.028 + tile.m * 0.0012) + tile.k * tile.m / 24 + 300
        return rounds * (steps * step + 800) + 2000

    def verify(self, form: forms.Contraction, functions: Functions) -> None:
        require_loads({"a": form.a}, (Load.IN_PLACE,))
        require_fields(form, stages=1, paired=False, splits=1)
        tile, types = form.tile, " by ".join(functions(x.element).element for x in (form.a, form.b))
        if form.b.load is Load.INTERLEAVED:
            nibbles.verify_interleaved(form, functions)
        else:
            require_loads({"b": form.b}, (Load.IN_PLACE,), scaled=True)
            require(types == "bf16 by i8", "bf16 by i8, which holds two fp4 numbers", types)
            require(form.k % 2 == 0, "an even k", form.k)
        is_whole = tile.m % 8 == tile.n % 16 == tile.k % WARP_DEPTH == 0
        require(is_whole, f"a tile of multiples of 8 by 16 by {WARP_DEPTH}", f"{tile.m} by {tile.n} by {tile.k}")
        require((tile.part_m, tile.part_n) == (tile.m, tile.n), "one part", f"parts of {tile.part_m} by {tile.part_n}")
        require_accumulators(tile.m * tile.n // self.target.wave)
        require_workgroup(self.target, tile.k // WARP_DEPTH * self.target.wave, _shared_bytes(tile))

    def write(self, frame: NvidiaFrame, form: forms.Contraction, functions: Inliners) -> None:
        loops = InterleavedLoops if form.b.load is Load.INTERLEAVED else PlainLoops
        loops(frame, form, functions).write()


def _in_warp_steps(matmul: Matmul, tile: Tile) -> dict[Value, Packing]:
    """Packs weights and scales in the order in which a workgroup's warps read them, so that it reads one stream."""
    _, n, k = matmul.b.symbolic_point
    packings = {}
    for x, point in matmul.b.sources:
        per_element = 2 if x.type is ElementType.FP4X2 else MX_BLOCK
        sides = {n: tile.n, k // per_element: WARP_DEPTH // per_element}
        if x in matmul.constants and all(side.terms and side in point for side in sides):
            last = [point.index(side) for side in sides]
            axes = [axis for axis in range(x.rank) if axis not in last] + last
            order = (*(2 * axis for axis in axes), *(2 * axis + 1 for axis in axes))
            packings[x] = Packing(tuple(sides.get(index, 1) for index in point), order)
    return packings


def _pitch(tile: Tile) -> int:
    """Pads a row of partial sums, so that the lanes of a warp write to different banks."""
    return tile.n + 4


def _shared_bytes(tile: Tile) -> int:
    return 4 * (tile.k // WARP_DEPTH) * tile.m * _pitch(tile)


class MxBlock(NamedTuple):
    words: Val
    exponent: Val


def widen(word: Val, factors: list[Val]) -> list[Val]:
    """Widens eight fp4 numbers, times 2^-126 and `factors`, to four words of bf16: 0 and 4, 1 and 5, and so on.

    One multiplication puts a nibble at bits 15 and 9 of its half. Of these, the sign and bits 8 to 6 are kept.
    """
    words = []
    for source, shift in product((word, word >> 8), (0, 4)):
        doubled = (source & (0xF << shift) * BOTH_HALVES) * ((1 << 12 | 1 << 6) >> shift)
        words.append(reduce(Val.__mul__, factors, (doubled & 0x81C0 * BOTH_HALVES).bitcast("bf16")).bitcast("i32")[0])
    return words


class SkinnyLoops(ABC):
    """Writes the loop over K and the sum over the warps. A subclass widens the weights, as their bits are laid out."""

    def __init__(self, frame: NvidiaFrame, form: forms.Contraction, functions: Inliners) -> None:
        self.frame, self.form, self.functions, tile = frame, form, functions, form.tile
        self.warps, self.blocks = tile.k // WARP_DEPTH, ceil_div(form.k, MX_BLOCK)
        self.element = functions(form.a.element).element
        counts = form.batch, ceil_div(form.n, tile.n), ceil_div(form.m, tile.m)
        frame.ration_registers(workgroups=1)
        workgroup, self.thread = frame.start(prod(counts), self.warps * frame.target.wave)
        self.batch, column, row = unravel(workgroup, counts)
        self.m, self.n = row * tile.m, column * tile.n
        self.warp, self.group, self.quad = unravel(self.thread, (self.warps, 8, 4))

    @abstractmethod
    def _prefetch(self) -> None:
        """Asks for this warp's first step."""

    @abstractmethod
    def _step(self, step: Index, sums: list[Val]) -> list[Val]:
        """Adds the products of this lane's block of each column."""

    def _block(self, step: Index) -> Index:
        return (step * self.warps + self.warp) * 4 + self.quad

    def _columns(self) -> list[Index]:
        return [(self.n + self.group + first).clamp(0, self.form.n - 1) for first in range(0, self.form.tile.n, 8)]

    def _rows(self, step: Index, pairs: Sequence[tuple[int, int]]) -> list[list[Val]]:
        """Loads this lane's 32 elements of each of its rows, as words. Of each 8 elements, these `pairs` make four."""
        form, rows = self.form, []
        for first in range(0, form.tile.m, 8):
            m, words = (self.m + self.group + first).clamp(0, form.m - 1), []
            for k in (self._block(step) * MX_BLOCK + start for start in range(0, MX_BLOCK, 8)):
                eight = self.functions(form.a.element)(self.batch, m, window(k, 8, form.k))
                eight = self.frame.unless_past(k + lane(8), form.k, eight, 0).splat(8)
                words += [eight.shuffle(pair).bitcast("i32")[0] for pair in pairs]
            rows.append(words)
        return rows

    def _multiply(self, rows: list[list[Val]], columns: list[list[Val]], carried: list[Val]) -> list[Val]:
        before, sums = iter(carried), []
        for (upper, lower), words in product(zip(columns[::2], columns[1::2], strict=True), rows):
            totals = list(islice(before, 4))
            for i in range(0, len(words), 2):
                left = upper[i], lower[i], upper[i + 1], lower[i + 1]
                totals = instructions.mma(self.element, left, words[i : i + 2], totals)
            sums += totals
        return sums

    def write(self) -> None:
        frame, tile = self.frame, self.form.tile
        self._prefetch()
        with frame.after_previous_kernel():
            zeros = [constant(0, "f32")] * (tile.m * tile.n // frame.target.wave)
            self._store(frame.fold(ceil_div(self.form.k, tile.k), zeros, self._step))

    def _store(self, sums: list[Val]) -> None:
        frame, form, tile = self.frame, self.form, self.form.tile
        memory, pitch = frame.shared(_shared_bytes(tile)), _pitch(tile)

        def place(warp: Index | int, m: Index, n: Index) -> Index:
            return ((m + warp * tile.m) * pitch + n) * 4 + lane(4)

        places = product(range(0, tile.n, 16), range(0, tile.m, 8), (0, 8), (0, 1))
        for (column, row, lower, odd), total in zip(places, sums, strict=True):
            m, n = self.quad * 2 + row + odd, self.group + column + lower
            frame.store(total.bitcast("i8"), memory, place(self.warp, m, n))
        frame.barrier()
        for step in frame.loop(ceil_div(tile.m * tile.n, frame.launch.block)):
            item = step * frame.launch.block + self.thread
            m, n = item // tile.n, item % tile.n
            for _ in frame.when_below((m, tile.m), (self.m + m, form.m), (self.n + n, form.n)):
                parts = [frame.load(memory, place(warp, m, n)).bitcast("f32")[0] for warp in range(self.warps)]
                self.functions(form.body).store(self.batch, self.m + m, self.n + n, reduce(Val.__add__, parts))


class InterleavedLoops(SkinnyLoops):
    """The loops for constant weights, in the packing that `nvidia.widening` reads too."""

    def _prefetch(self, step: Index = Index()) -> None:  # noqa: B008 - An index never changes.
        """A line holds one block of 8 columns."""
        frame, form, block = self.frame, self.form, self._block(step)
        for name, size in (form.b.element, BLOCK_BYTES), (form.b.scales[0], 1):
            for first in range(0, form.tile.n, 64) if (data := self.functions(name)).only_loads else ():
                column = self.group * 8 + first
                for _ in frame.when_below((column, form.tile.n), (self.n + column, form.n), (block, self.blocks)):
                    buffer, offset = data.source(self.batch, self.n + column, block * size)
                    instructions.prefetch(instructions.global_pointer(buffer, frame.emit(offset)))

    def _step(self, step: Index, sums: list[Val]) -> list[Val]:
        """Past the end of K, a lane takes the last block again, and its factors are zeros."""
        form, block, columns = self.form, self._block(step).clamp(0, self.blocks - 1), []
        self._prefetch(step + 1)
        rows = self._rows(step, [(0, 1), (2, 3), (4, 5), (6, 7)])
        interleaving = nibbles.interleaving_for(self.element, bool(form.b.zero_points))
        for n in self._columns():
            words = self.functions(form.b.element)(self.batch, n, block * BLOCK_BYTES + lane(BLOCK_BYTES)).bitcast(
                "i32"
            )
            factors = nibbles.load_factors(form, self.functions, self.batch, n, block)
            factors = self.frame.unless_past(self._block(step), self.blocks, factors, 0)
            widened = [nibbles.widen(words[i], factors, self.element, interleaving) for i in range(4)]
            columns.append([pairs[i] for i in range(4) for pairs in widened])
        return self._multiply(rows, columns, sums)


class PlainLoops(SkinnyLoops):
    """The loops for bf16 times MXFP4 weights whose bytes are as the model has them."""

    def _prefetch(self) -> None:
        """Where the weights are packed, a step is one run of bytes."""
        frame, form, start = self.frame, self.form, self.warp * WARP_DEPTH
        for name, per_byte in (form.b.element, 2), (form.b.scales[0], MX_BLOCK):
            data, size = self.functions(name), WARP_DEPTH // per_byte
            for first in range(0, form.tile.n * size, frame.target.wave * PREFETCH_BYTES) if data.only_loads else ():
                byte = (self.group * 4 + self.quad) * PREFETCH_BYTES + first
                n, k = self.n + byte // size, start // per_byte + byte % size
                for _ in frame.when_below((byte, form.tile.n * size), (n, form.n), (k, form.k // per_byte)):
                    buffer, offset = data.source(self.batch, n, k)
                    instructions.prefetch(instructions.global_pointer(buffer, frame.emit(offset)))

    def _load(self, step: Index, n: Index) -> MxBlock:
        """Loads this lane's block of one column."""
        frame, form, block = self.frame, self.form, self._block(step)
        size, pairs = MX_BLOCK // 2, form.k // 2
        codes = self.functions(form.b.element)(self.batch, n, window(block * size, size, pairs))
        words = frame.unless_past(block * size + lane(size), pairs, codes, 0).splat(size).bitcast("i32")
        exponent = self.functions(form.b.scales[0])(self.batch, n, block.clamp(0, self.blocks - 1))
        return MxBlock(words, exponent)

    def _widened(self, block: MxBlock, has_room: bool) -> list[Val]:
        """Widens a block. A scale that has room for the gap takes it in, which saves one multiplication of two."""
        words = [block.words[i] for i in range(4)]
        if has_room:
            factors = [((block.exponent.cast("i32") + EXPONENT_GAP) * (BOTH_HALVES << 7)).bitcast("bf16")]
        else:
            words = instructions.pinned(words)  # Or LLVM hoists what both branches share, and registers spill.
            scale = numerics.widen(block.exponent, "f8E8M0FNU", self.frame.target).bitcast("i32") >> 16
            factors = [constant(2.0**EXPONENT_GAP, "bf16"), scale.cast("i16").bitcast("bf16")]
        return [pair for word in words for pair in widen(word, factors)]

    def _step(self, step: Index, sums: list[Val]) -> list[Val]:
        rows = self._rows(step, [(0, 4), (1, 5), (2, 6), (3, 7)])
        blocks = [self._load(step, n) for n in self._columns()]

        def multiply(has_room: bool) -> list[Val]:
            return self._multiply(rows, [self._widened(block, has_room) for block in blocks], sums)

        largest = reduce(maximum, (block.exponent.cast("i32") for block in blocks))
        return self.frame.choose(instructions.in_every_lane(largest <= LARGEST_EXPONENT - EXPONENT_GAP), sums, multiply)
