"""Tiles for Hopper's own contractions. What suits neither of them takes the staged path of every GPU."""

from nibble.graph import ElementType, Value, ops
from nibble.graph.access import reads
from nibble.graph.index import Index, offset
from nibble.lowering.backends.gpu import plan as gpu_plan
from nibble.lowering.backends.gpu.plan import ROW_BYTES
from nibble.lowering.backends.nvidia.tma import ALIGNMENT, find_box
from nibble.lowering.integers import ceil_div, round_up
from nibble.lowering.kernel.forms import Tile
from nibble.lowering.kernel.problem import Factor, Plan, Problem
from nibble.plan.packing import Packing
from nibble.targets import Gpu
from nibble.targets.description import Family

WARP_DEPTH = 128
"""In a skinny contraction, the k that a warp covers in a step: a block of 32 for each lane of a quad."""

_PIPELINED = [(128, 256), (192, 128), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32)]
_L2_BYTES_A_CYCLE = 48
_TILE_OVERHEAD_CYCLES = 1500


def plan(problem: Problem, tile: Tile) -> Plan:
    packings = gpu_plan.k_major_packings(problem)
    return Plan(tile, packings | _in_warp_steps(problem, tile) if problem.b.scale else packings, staged=(False, False))


def _in_warp_steps(problem: Problem, tile: Tile) -> dict[Value, Packing]:
    """Weights and scales are stored in the order in which a workgroup's warps read them, so it reads one stream."""
    _, n, k = problem.b.anywhere
    packings = {}
    for x, point in problem.b.sources():
        per_element = 2 if x.type is ElementType.FP4X2 else ops.MX_BLOCK
        sides = {n: tile.n, k // per_element: WARP_DEPTH // per_element}
        if x in problem.constants and all(side.terms and side in point for side in sides):
            last = [point.index(side) for side in sides]
            axes = [axis for axis in range(x.rank) if axis not in last] + last
            order = (*(2 * axis for axis in axes), *(2 * axis + 1 for axis in axes))
            packings[x] = Packing(tuple(sides.get(index, 1) for index in point), order)
    return packings


def tiles(target: Gpu, problem: Problem) -> list[Tile]:
    """The most promising first; none if the problem suits neither kernel."""
    instruction = target.matrix_instruction(problem.operand)
    if not instruction or instruction.family is not Family.WGMMA:
        return []
    if problem.b.scale:
        m = min(round_up(problem.m, 8), 32)
        shapes = sorted([(64, 16), (64, 8), (32, 16), (32, 8), (16, 8)], key=lambda shape: problem.n < 96 * shape[0])
        return [Tile(m, n, warps * WARP_DEPTH, m, n) for n, warps in shapes]
    packings = gpu_plan.k_major_packings(problem)
    directions = [_copied_along_k(factor, packings, problem) for factor in (problem.a, problem.b)]
    if None in directions:
        return []
    k = ROW_BYTES // problem.operand.size

    def cycles(tile: Tile) -> float:
        """A step takes as long as the tensor cores or the copies from L2 do, whichever is slower."""
        rounds = ceil_div(
            problem.batch * ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n), target.compute_units
        )
        step = max(tile.m * tile.n / 32, (tile.m + tile.n) * ROW_BYTES / _L2_BYTES_A_CYCLE)
        return rounds * (ceil_div(problem.k, k) * step + _TILE_OVERHEAD_CYCLES + tile.m * tile.n / 8)

    return sorted((Tile(m, n, k, 64, n) for m, n in _PIPELINED if directions[1] or n % k == 0), key=cycles)


def _copied_along_k(factor: Factor, packings: dict[Value, Packing], problem: Problem) -> bool | None:
    """Which way the factor is copied to shared memory without passing through registers; None if it cannot be."""
    batch, row, k = factor.anywhere
    path = [value for value, _ in reads(factor.data, factor.point(batch, row, k))]
    moves_only = all(isinstance(x.op, ops.View) or (isinstance(x.op, ops.Pad) and not x.op.value) for x in path[:-1])
    if not (moves_only and isinstance(path[-1].op, ops.Parameter) and factor.data.type is problem.operand):
        return None
    [(x, point)], size = factor.sources(), problem.operand.size
    position = packings[x].offset(point, x.lens) if x in packings else offset(point, x.shape.strides)
    padded = any(isinstance(value.op, ops.Pad) for value in path)
    if not padded and (box := find_box(position, row, k, size)) and (box.along_k or size == 2):
        return box.along_k
    chunk = ALIGNMENT // size
    within = Index.below("within", chunk)
    chunks = Index.below("chunk", problem.k // chunk) * chunk + within
    start = position.substitute(dict.fromkeys(k.variables, chunks)) - within
    return True if problem.k % chunk == start.divisor % chunk == 0 and not start.variables & within.variables else None
