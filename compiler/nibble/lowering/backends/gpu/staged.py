"""The contraction form on a GPU.

Tiles pass through registers into a `DoubleBuffer`. Those that can skip the registers take the loop in `amd_pipeline`.
"""

from collections.abc import Callable
from functools import partial
from math import prod

from nibble.graph import ElementType
from nibble.graph.index import Index, unravel
from nibble.graph.ops import MX_BLOCK
from nibble.lowering.backends.amd.buffers import BufferedTile
from nibble.lowering.backends.amd.direct import DirectScales, DirectTile
from nibble.lowering.backends.amd.pipeline import Pipeline
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.multipliers import WARPGROUP, FromRegisters, Part, Wgmma
from nibble.lowering.backends.gpu.plan import ROW_BYTES, STAGES, direct_stages, is_direct, pairs_columns
from nibble.lowering.backends.gpu.staging import CHUNK_BYTES, DoubleBuffer, OperandSource, StagedTile
from nibble.lowering.emit.frame import lanes_of
from nibble.lowering.emit.ssa import Val
from nibble.lowering.integers import ceil_div
from nibble.lowering.kernel import forms
from nibble.lowering.kernel.arithmetic import element_name
from nibble.lowering.tiled.loops import Functions
from nibble.targets import Gpu
from nibble.targets.description import AmdGpu, Family, MatrixInstruction
from nibble_runtime.errors import Error

BAND = 8
"""Workgroups that run together cover this many rows of tiles, so that they share both operands in L2."""


def _instruction(target: Gpu, element: str, scaled: bool) -> MatrixInstruction:
    for instruction in target.matrix_instructions:
        takes_scales = instruction.operand is ElementType.FP4X2
        if scaled == takes_scales and (scaled or element_name(instruction.operand) == element):
            return instruction
    for operand in (ElementType.F32, ElementType.F64, ElementType.I32, ElementType.I64):
        if element_name(operand) == element and not scaled:
            return MatrixInstruction(Family.FMA, operand, 1)
    raise Error(f"{target} cannot multiply {'scaled fp4' if scaled else element}")


class GpuContraction:
    def __init__(self, frame: GpuFrame, form: forms.Contraction, functions: Functions) -> None:
        self.frame, self.form, self.functions, tile = frame, form, functions, form.tile
        instruction = _instruction(frame.target, functions(form.a.element).element, bool(form.a.scales))
        if tile.k * instruction.operand.size != ROW_BYTES or tile.m % tile.part_m or tile.n % tile.part_n:
            raise Error(f"a tile must be {ROW_BYTES} bytes deep and made of whole parts")
        multiplier, team = (
            (Wgmma, WARPGROUP) if instruction.family is Family.WGMMA else (FromRegisters, frame.target.wave)
        )

        rows, columns = ceil_div(form.m, tile.m), ceil_div(form.n, tile.n)
        band = BAND if rows % BAND == 0 else 1
        counts, parts = (form.batch, rows // band, columns, band), (tile.m // tile.part_m, tile.n // tile.part_n)
        workgroup, self.thread = frame.start(prod(counts), prod(parts) * team)
        self.batch, bands, column, row = unravel(frame.grouped_by_die(workgroup), counts)
        self.m, self.n = (bands * band + row) * tile.m, column * tile.n

        self.steps = ceil_div(form.k, tile.k)
        self.is_direct = is_direct(frame.target, instruction.family, (form.a.staged, form.b.staged))
        slabs = [2 if x.scales and functions(x.element).element != "i8" else 1 for x in (form.a, form.b)]
        rows_in_stage = slabs[0] * tile.m + slabs[1] * tile.n
        self.stages = direct_stages(frame.target, rows_in_stage, self.steps) if self.is_direct else STAGES

        self.tiles: list[StagedTile] = []
        part_row, part_column = unravel(self.thread // team, parts)
        paired = pairs_columns(instruction.family, tile) and (form.b.along_k or not form.b.staged)
        a = Part(*self._stage(form.a, self.m, form.m, tile.m, slabs[0], False), part_row * tile.part_m)
        b = Part(*self._stage(form.b, self.n, form.n, tile.n, slabs[1], paired), part_column * tile.part_n)
        self.memory = frame.shared(self.tiles[-1].end)
        self.multiplier = multiplier(frame, self.memory, instruction, tile, a, b, self.thread % team)

    def _stage(
        self, operand: forms.Operand, first: Index, extent: int, rows: int, slabs: int, paired: bool
    ) -> tuple[StagedTile, StagedTile | None]:
        """Finds room for `rows` rows of the operand, and of its scales."""
        is_buffered = isinstance(self.frame.target, AmdGpu) and not operand.staged

        def add(
            kind: Callable[..., StagedTile], function: forms.ScalarFunction, depth: int, chunk_bytes: int, slabs: int
        ) -> StagedTile:
            along_k = operand.along_k or is_buffered
            source = OperandSource(self.functions(function), self.batch, first, extent, depth, along_k, paired)
            start = self.tiles[-1].end if self.tiles else 0
            self.tiles.append(kind(self.frame, source, rows, chunk_bytes, start, self.thread, slabs, self.stages))
            return self.tiles[-1]

        kinds: tuple[Callable[..., StagedTile], ...] = BufferedTile if is_buffered else StagedTile, StagedTile
        if self.is_direct:
            kinds = partial(DirectTile, scaled=bool(operand.scales)), DirectScales
        data = add(kinds[0], operand.element, slabs * self.form.k, CHUNK_BYTES, slabs)
        blocks = ceil_div(2 * self.form.k, MX_BLOCK)
        return data, add(kinds[1], operand.scales[0], blocks, 1, 1) if operand.scales else None

    def write(self) -> None:
        if direct := [tile for tile in self.tiles if isinstance(tile, DirectTile)]:
            assert isinstance(self.multiplier, FromRegisters)
            self._store(Pipeline(self.multiplier, direct, self.stages, self.steps).run())
        else:
            self._store(self._multiply_staged())

    def _multiply_staged(self) -> list[Val]:
        def fetch(step: Index) -> list[Val]:
            return [value for tile in self.tiles for value in tile.fetch(step)]

        def advance(step: Index, carried: list[Val]) -> list[Val]:
            sums = multiplier.multiply(step % STAGES, carried[: len(zeros)])
            fetched = buffer.advance(step, carried[len(zeros) :])
            multiplier.synchronize()
            return sums + fetched

        multiplier, buffer = self.multiplier, DoubleBuffer(self.memory, self.tiles, self.steps, fetch)
        ahead, zeros = buffer.start(), multiplier.zeros()
        multiplier.synchronize()
        return self.frame.rolled(self.steps, zeros + ahead, advance)[: len(zeros)]

    def _store(self, sums: list[Val]) -> None:
        frame, form = self.frame, self.form
        for row, column, run in self.multiplier.results(sums):
            lanes = run.lanes or 1
            for _ in frame.when_below((self.m + row, form.m)):
                for n in frame.vectors((self.n + column) // lanes, lanes, form.n):
                    total = run.shuffle(range(lanes_of(n))) if lanes_of(n) > 1 else run[0]
                    self.functions(form.body).store(self.batch, self.m + row, n, total)
