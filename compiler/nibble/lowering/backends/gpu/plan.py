"""Tiles and packings for a contraction on a GPU."""

from collections.abc import Iterator

from nibble.graph import ElementType, Value
from nibble.lowering.backends.amd import plan as amd_plan
from nibble.lowering.integers import ceil_div
from nibble.lowering.kernel.forms import Tile
from nibble.lowering.kernel.problem import Factor, Plan, Problem
from nibble.plan.packing import Packing
from nibble.targets import Gpu
from nibble.targets.description import AmdGpu, Family

ROW_BYTES = 128
"""The bytes of K in one row of a tile: a cache line, and the width of the swizzle."""

STAGES = 2

# (m, n, part_m, part_n), the largest first.
_SMALL = [(64, 64, 32, 32), (32, 64, 16, 32), (32, 32, 16, 16), (16, 64, 16, 32), (16, 32, 16, 16)]
_MFMA = [(256, 256, 128, 64), (128, 128, 64, 64), (128, 64, 64, 32), *_SMALL]
_WMMA = [(128, 128, 32, 64), (128, 64, 32, 32), *_SMALL]
_DIRECT = [(256, 256, 128, 128), (128, 256, 64, 128), (128, 128, 64, 64), (128, 64, 64, 32), *_SMALL]
_SHAPES = {
    Family.WGMMA: [(128, 256, 64, 256), (128, 128, 64, 128), (64, 128, 64, 128), (64, 64, 64, 64), (64, 32, 64, 32)],
    Family.FMA: [(64, 64, 32, 32), (32, 32, 16, 16), (16, 32, 8, 32)],
    Family.MFMA: _MFMA,
    Family.SCALED_MFMA: _MFMA,
    Family.WMMA_RDNA3: _WMMA,
    Family.WMMA_RDNA4: _WMMA,
}

_L2_BYTES_A_CYCLE = 32
_WORKGROUP_CYCLES = 500


def pairs_columns(family: Family, tile: Tile) -> bool:
    """Whether two instructions can share 32 columns, one the even and one the odd, so that a lane has 8 in a run."""
    return family in (Family.MFMA, Family.SCALED_MFMA) and tile.part_n % 32 == 0


def is_direct(target: Gpu, family: Family, staged: tuple[bool, bool]) -> bool:
    """Whether both tiles go from global memory straight into shared memory."""
    return isinstance(target, AmdGpu) and target.loads_to_shared and family is not Family.FMA and not any(staged)


def direct_stages(target: Gpu, rows: int, steps: int) -> int:
    """Four stages of `rows` rows if there are steps for them and a second workgroup still fits; otherwise two."""
    return 4 if steps > STAGES and 2 * 4 * rows * ROW_BYTES < target.shared_memory else STAGES


def tiles(target: Gpu, problem: Problem) -> list[Tile]:
    """The most promising first."""
    family = _family(target, problem)

    def offered(shapes: list[tuple[int, int, int, int]], direct: bool) -> Iterator[Tile]:
        for m, n, part_m, part_n in shapes:
            tile = Tile(m, n, ROW_BYTES // problem.operand.size, part_m, part_n)
            staged = plan(target, problem, tile).staged
            if is_direct(target, family, staged) == direct and _fits(target, problem, tile, staged):
                yield tile

    candidates = [*offered(_DIRECT, direct=True), *offered(_SHAPES[family], direct=False)]
    if isinstance(target, AmdGpu):
        return sorted(candidates, key=lambda tile: _cycles(target, problem, tile))

    def suits(tile: Tile) -> bool:
        """Whether it is little wasted, and gives most compute units a workgroup."""
        is_busy = 4 * _workgroups(problem, tile) >= 3 * target.compute_units
        return tile.m < 2 * problem.m and tile.n < 2 * problem.n and is_busy

    best = next(filter(suits, candidates), candidates[-1])
    return sorted(candidates, key=lambda tile: tile is not best)


def _family(target: Gpu, problem: Problem) -> Family:
    instruction = target.matrix_instruction(problem.operand)
    return instruction.family if instruction else Family.FMA


def _workgroups(problem: Problem, tile: Tile) -> int:
    return problem.batch * ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n)


def _stage_bytes(problem: Problem, tile: Tile) -> int:
    """Beside fp4, fp8 takes twice the room. Scales take a sixteenth more."""

    def row_bytes(factor: Factor) -> int:
        return ROW_BYTES * (2 if factor.type else 1) + ROW_BYTES // 16 if factor.scale else ROW_BYTES

    return tile.m * row_bytes(problem.a) + tile.n * row_bytes(problem.b)


def _fits(target: Gpu, problem: Problem, tile: Tile, staged: tuple[bool, bool]) -> bool:
    """AMD's largest tiles leave few registers: none to compute an operand in, nor for MFMA's wide fragments of fp8."""
    shapes, sides = _SHAPES[_family(target, problem)], list(zip((problem.a, problem.b), staged, strict=True))
    if shapes in (_MFMA, _WMMA) and (tile.m, tile.n) == shapes[0][:2]:
        is_computed = any(is_staged and not side.is_plain(problem.operand) for side, is_staged in sides)
        if is_computed or (shapes is _MFMA and any(side.type for side, _ in sides)):
            return False
    return STAGES * _stage_bytes(problem, tile) <= target.shared_memory


def _cycles(target: AmdGpu, problem: Problem, tile: Tile) -> float:
    """A step takes as long as the multiplying or the loads from L2 do, whichever is slower."""
    instruction = target.matrix_instruction(problem.operand)
    products = tile.m * tile.n * tile.k * (2 if problem.operand is ElementType.FP4X2 else 1)
    rate = 16 * 16 * instruction.k / instruction.cycles if instruction else target.simd.lanes
    simds = min(tile.m * tile.n // (tile.part_m * tile.part_n), target.simd.count)
    step = max(products / rate / simds, _stage_bytes(problem, tile) / _L2_BYTES_A_CYCLE)
    rounds = ceil_div(_workgroups(problem, tile), target.compute_units)
    return rounds * (ceil_div(problem.k, tile.k) * step + _WORKGROUP_CYCLES)


def plan(target: Gpu, problem: Problem, tile: Tile) -> Plan:
    packings = k_major_packings(problem)
    if not isinstance(target, AmdGpu):
        return Plan(tile, packings)
    packings |= amd_plan.preshuffled(problem, ROW_BYTES, pairs_columns(_family(target, problem), tile))
    a, b = (not amd_plan.lies_in_runs(problem, factor, packings) for factor in (problem.a, problem.b))
    return Plan(tile, packings, staged=(a, b))


def k_major_packings(problem: Problem) -> dict[Value, Packing]:
    """Every constant that has just one axis for k is stored with that axis innermost."""
    packings = {}
    for factor in (problem.a, problem.b):
        _, _, k = factor.anywhere
        for x, point in factor.sources():
            axes = [axis for axis, index in enumerate(point) if k.variables & index.variables]
            if x in problem.constants and len(axes) == 1 and x.shape.strides[axes[0]] != 1:
                packings[x] = Packing.innermost(x.rank, axes[0])
    return packings
