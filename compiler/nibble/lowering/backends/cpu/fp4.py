"""The CPU's product of a few rows and MXFP4 weights, whose speed is that of widening the weights.

One byte shuffle looks up a whole vector of nibbles, so two give the halves of their bf16, which is the top of their
f32. x86 shuffles only within 16 bytes, so columns come out in another order. The sums keep it until they are stored.
"""

from collections.abc import Sequence
from functools import partial

import ml_dtypes
import numpy as np
from mlir.dialects import vector

from nibble.graph.index import Index
from nibble.graph.ops import MX_BLOCK
from nibble.lowering.backends.cpu.contraction import CpuContraction, CpuFrame
from nibble.lowering.emit import numerics
from nibble.lowering.emit.frame import lane, window
from nibble.lowering.emit.ssa import Val, concatenate, constant, from_lanes, intrinsic, multiply_add
from nibble.lowering.kernel import forms
from nibble.lowering.tiled.loops import Functions
from nibble_runtime.errors import Error

_SHUFFLES = {16: "llvm.x86.ssse3.pshuf.b.128", 32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}

_AS_BF16 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(ml_dtypes.bfloat16).view(np.uint16)

_BYTES_A_BLOCK = MX_BLOCK // 2


def _look_up(table: Sequence[int], codes: Val, width: int) -> Val:
    """MLIR's shuffles take only constant lanes."""
    entries = from_lanes([constant(table[place % 16], "i8") for place in range(width)])
    return intrinsic(_SHUFFLES[width], entries, codes)


def _half(width: int, upper: int) -> list[int]:
    """The lower or the upper eight of each 16 lanes."""
    return [place for place in range(width) if place // 8 % 2 == upper]


def _columns(width: int) -> list[list[int]]:
    """Which column each lane of each vector of `_widen` holds."""
    return [_half(width, upper)[odd::2] for upper in (0, 1) for odd in (0, 1)]


def _widen(codes: Val, width: int) -> list[Val]:
    low, high = (_look_up(table.tolist(), codes, width) for table in (_AS_BF16 & 0xFF, _AS_BF16 >> 8))
    widened = []
    for upper in (0, 1):
        interleaved = [source + place for place in _half(width, upper) for source in (0, width)]
        pairs = Val(vector.shuffle(low.ir, high.ir, interleaved)).bitcast("i32")
        widened += [(pairs << 16).bitcast("f32"), (pairs & 0xFFFF0000).bitcast("f32")]
    return widened


class CpuFp4Contraction(CpuContraction):
    """A block's products are summed first, and scaled once."""

    def __init__(self, frame: CpuFrame, form: forms.Contraction, functions: Functions) -> None:
        super().__init__(frame, form, functions)
        self.scale, self.width = functions(form.b.scales[0]), frame.target.vector_bytes
        self.b_panel = None
        if not frame.target.shuffles_bytes or self.tile.part_n != self.width or self.element != "f32":
            raise Error(f"fp4 weights need x86, f32 and parts of {self.width} columns")
        if self.tile.k % MX_BLOCK or form.k % self.tile.k:
            raise Error(f"fp4 weights need equal slabs of whole blocks, not of {self.tile.k}")

    def _multiply(self, slab: Index, row: Index, column: Index, resume: bool) -> None:
        frame, tile, width = self.frame, self.tile, self.width
        n = window(self.n + column, width, self.form.n) if self.form.b.staged else self.n + column + lane(width)
        zeros = [constant(0, "f32", self.lanes)] * 4 * tile.part_m

        def pair(block: Index, count: Index, sums: list[Val]) -> list[Val]:
            byte = block * _BYTES_A_BLOCK + count
            packed = self.b(self.batch, n, slab * (tile.k // 2) + byte).splat(width)
            for half, codes in enumerate([packed & 0xF, packed >> 4]):
                weights, totals, sums = _widen(codes, width), iter(sums), []
                for i in range(tile.part_m):
                    scalar = self._a(slab, row + i, byte * 2 + half).splat(self.lanes)
                    sums += [multiply_add(scalar, vector, next(totals)) for vector in weights]
            return sums

        def add_block(block: Index, totals: list[Val]) -> list[Val]:
            sums = frame.fold(_BYTES_A_BLOCK, zeros, partial(pair, block))
            scales = self._scales(n, slab * (tile.k // MX_BLOCK) + block)
            return list(map(multiply_add, sums, scales * tile.part_m, totals))

        totals = frame.fold(tile.k // MX_BLOCK, zeros, add_block)
        in_order = np.argsort(np.concatenate(_columns(width))).tolist()
        for i in range(tile.part_m):
            place = (row + i) * tile.n + column + lane(width)
            total = concatenate(totals[4 * i : 4 * i + 4]).shuffle(in_order)
            frame.store(total + frame.load(self.sums, place) if resume else total, self.sums, place)

    def _scales(self, n: Index, block: Index) -> list[Val]:
        exponents = self.scale(self.batch, n, block).splat(self.width)
        return [numerics.widen(exponents.shuffle(x), "f8E8M0FNU", self.frame.target) for x in _columns(self.width)]
