"""Kernels compiled offline by Triton, whose register layouts are known to work on hardware."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nibble_runtime.emulator import CHIPS
from runtime.emulator.harness import run

WAVES = 4


@triton.jit
def softmax(x, y, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * COLUMNS + column
    row = tl.load(x + at, mask=column < COLUMNS, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + at, weights / tl.sum(weights, 0), mask=column < COLUMNS)


@triton.jit
def tile(pointer, row, column, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + (row + tl.arange(0, ROWS))[:, None] * stride + (column + tl.arange(0, COLUMNS))[None, :]


@triton.jit
def matmul(a, b, c, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), c.dtype.element_ty)
    for k in range(0, K, STEP):
        left, right = tl.load(tile(a, row, k, K, TILE, STEP)), tl.load(tile(b, k, column, N, STEP, TILE))
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=c.dtype.element_ty)
    tl.store(tile(c, row, column, N, TILE, TILE), total)


@triton.jit
def scaled_matmul(a, a_scales, b, b_scales, c, FORMAT: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr):
    """A, in `FORMAT`, times the transpose of B, in fp4."""
    STEP: tl.constexpr = 128
    PER_BYTE: tl.constexpr = 2 if FORMAT == "e2m1" else 1
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K // STEP):
        left = tl.load(tile(a, 0, k * (STEP // PER_BYTE), K // PER_BYTE, TILE, STEP // PER_BYTE))
        right = tl.load(tile(b, 0, k * (STEP // 2), K // 2, TILE, STEP // 2))
        left_scales = tl.load(tile(a_scales, 0, k * (STEP // 32), K // 32, TILE, STEP // 32))
        right_scales = tl.load(tile(b_scales, 0, k * (STEP // 32), K // 32, TILE, STEP // 32))
        total = tl.dot_scaled(left, left_scales, FORMAT, right.T, right_scales, "e2m1", total)
    tl.store(tile(c, 0, 0, TILE, TILE, TILE), total)


@triton.jit
def attention(q, k, v, out, TILE: tl.constexpr):
    """The accumulator of one product is the input of the next, so their layouts must agree."""
    scores = tl.dot(tl.load(tile(q, 0, 0, TILE, TILE, TILE)), tl.load(tile(k, 0, 0, TILE, TILE, TILE)).T)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    mixed = tl.dot(weights.to(tl.float16), tl.load(tile(v, 0, 0, TILE, TILE, TILE)))
    tl.store(tile(out, 0, 0, TILE, TILE, TILE), mixed / tl.sum(weights, 1)[:, None])


@triton.jit
def transposed_fp4_matmul(a, scales, b, c, TILE: tl.constexpr):
    """The bytes of B pair its elements along N, so the nibbles have to be transposed."""
    left, right = tl.load(tile(a, 0, 0, TILE, TILE, TILE)), tl.load(tile(b, 0, 0, TILE // 2, 2 * TILE, TILE // 2))
    both = tl.load(tile(scales, 0, 0, TILE // 16, TILE, TILE // 16))
    tl.store(tile(c, 0, 0, TILE, TILE, TILE), tl.dot_scaled(left, both, "e2m1", right, both, "e2m1", rhs_k_pack=False))


@dataclass(frozen=True)
class Compiled:
    chip: str
    code: bytes
    assembly: str
    lds: int

    def run(self, *arguments, grid=(1, 1, 1), **options):
        block = (WAVES * CHIPS[self.chip].family.wave_size, 1, 1)
        # Triton adds two pointers, to workspaces that these kernels do not use.
        return run(self.code, *arguments, 0, 0, chip=self.chip, grid=grid, block=block, dynamic_lds=self.lds, **options)


@cache
def compile_kernel(function, chip, pointers, shape=0, **constants):
    """`pointers` names the element type of each argument, and `shape` the M and N of the matrix instruction."""
    types = [f"*{name}" for name in pointers.split()]
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    # These promises, of alignment and of tensors under 2 GiB, bring out wide loads and buffer instructions.
    promises = {(i,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for i in range(len(types))}
    kernel = triton.compile(
        ASTSource(function, signature, constants, promises),
        target=GPUTarget("hip", chip, CHIPS[chip].family.wave_size),
        options={"num_warps": WAVES, "num_stages": 2, "matrix_instr_nonkdim": shape, "enable_fp_fusion": True},
    )
    return Compiled(chip, kernel.asm["hsaco"], kernel.asm["amdgcn"], kernel.metadata.shared)
