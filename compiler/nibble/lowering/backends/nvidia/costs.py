"""Estimates the time of a product whose operands pass through a ring. The figures are fitted to an H100."""

from nibble.lowering.backends.gpu.tilings import bytes_a_cycle
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.matmul import Matmul
from nibble.targets import Gpu
from nibble_dialects.kernel.forms import Tile

_L2_BYTES_A_CYCLE, _LONE_L2_BYTES_A_CYCLE = 48, 56
"""What an SM gets from L2 while all are busy, and in a launch of one round."""

_ATTAINED_BANDWIDTH = 0.88
_TILE_CYCLES, _PAIR_CYCLES, _CLUSTER_CYCLES = 1500, 2000, 3200
"""What a tile's start and end take, and what a cluster of two or of more adds."""

_GPC_SMS = 16
"""A cluster lies within one GPC, which has at least so many SMs; but one GPC may have only half as many."""


def ring_cycles(target: Gpu, matmul: Matmul, tile: Tile, splits: int, resident: int, work: float) -> float:
    """Takes the cycles of `work` for which a step occupies an SM, unless its copies from L2 take longer."""
    a, b = matmul.a.element_bytes, matmul.b.element_bytes
    rounds = ceil_div(matmul.tile_count(tile), _clusters(target, splits))
    rate = _L2_BYTES_A_CYCLE if rounds > 1 else _LONE_L2_BYTES_A_CYCLE
    step = max(work, (tile.m * matmul.operand.size + tile.n * b) * tile.k / rate)
    busy = rounds * ceil_div(matmul.k, tile.k * splits) * step
    memory = matmul.batch * matmul.k * (matmul.m * a + matmul.n * b) / (_ATTAINED_BANDWIDTH * bytes_a_cycle(target))
    ends = _TILE_CYCLES + tile.m * tile.n / 8
    if splits > 1:
        rounds = ceil_div(rounds, resident)
        ends += (_PAIR_CYCLES if splits == 2 else _CLUSTER_CYCLES) + tile.m * tile.n / 8
    return max(busy, memory + busy / 8) + rounds * ends


def _clusters(target: Gpu, size: int) -> int:
    """Counts the clusters that run at once, if each workgroup has an SM to itself."""
    if size <= 2:
        return target.compute_units // size
    return (target.compute_units // _GPC_SMS - 1) * (_GPC_SMS // size) + _GPC_SMS // 2 // size
