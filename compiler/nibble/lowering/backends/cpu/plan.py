"""Tiles and packings for a contraction on the CPU."""

from math import lcm

from nibble.graph import Value, ops
from nibble.graph.index import Index
from nibble.lowering.integers import ceil_div, divisors, round_up
from nibble.lowering.kernel.forms import Tile
from nibble.lowering.kernel.problem import Plan, Problem
from nibble.lowering.kernel.thread_mapping import CACHE_LINE, contiguous_run, offsets
from nibble.plan.packing import Packing
from nibble.targets import Cpu

PANEL_BYTES = 24 * 1024
"""A panel of B, `k` by `part_n`, stays in L1."""

MOST_ROWS = 144
"""A block of A, `m` by `k`, stays in L2."""

MOST_COLUMNS = 256
FEWEST_ROWS = 32
"""Below this, a panel of B is used too few times to pay for fetching it."""

ENOUGH_TASKS = 32
"""To share evenly among the cores of most machines."""

LEAST_WORK = 1 << 19
"""Multiply-adds in a task, if there are so many: some ten microseconds."""

SHORTEST_RUN = 8
"""If fewer neighbours in k lie side by side, A is staged."""

DEEPEST_PACKED_SLAB = 8192


def tiles(target: Cpu, problem: Problem) -> list[Tile]:
    """The most promising first. A part's sums, a row of B and one element of A must all fit in the registers."""
    if problem.b.scale:
        most = min(problem.m, target.vector_registers // 8)
        return [_packed_tile(target, problem, rows) for rows in range(most, 0, -1)]
    lanes = target.vector_bytes // problem.operand.size
    shapes = [(rows, vectors) for vectors in (1, 2, 3, 4) for rows in range(1, 15)]
    fitting = [(rows, vectors) for rows, vectors in shapes if (rows + 1) * vectors < target.vector_registers]

    def cycles(shape: tuple[int, int], m: int = problem.m) -> float:
        """A core starts two multiply-adds a cycle, and each takes four or five. Between equals, fewer loads win."""
        rows, vectors = shape
        step = max(rows * vectors / 2, 4.5) + (rows + vectors) / 16
        return ceil_div(m, rows) * ceil_div(problem.n, vectors * lanes) * step

    # A part's width decides how weights are packed. It does not depend on m, so that batch sizes share one copy.
    _, width = min(fitting, key=lambda shape: cycles(shape, MOST_ROWS))
    first = min((shape for shape in fitting if shape[1] == width), key=cycles)
    ranked = sorted(fitting, key=lambda shape: (shape != first, cycles(shape)))
    parts = [(rows, vectors * lanes) for rows, vectors in ranked[:4]]
    found = [_around(problem, *part, tasks) for part in parts for tasks in (ENOUGH_TASKS, ENOUGH_TASKS // 8)]
    return list(dict.fromkeys(found))


def _around(problem: Problem, part_m: int, part_n: int, tasks: int) -> Tile:
    """The largest tile that still makes so many tasks. Narrowing one costs least, unless A is staged for each."""
    k = _slab(problem, max(PANEL_BYTES // (part_n * problem.operand.size), 64))
    line = lcm(part_n, CACHE_LINE // problem.operand.size)  # Two tasks should not store to one cache line.
    narrowest = line if _reads_a_in_place(problem, k) else round_up(MOST_COLUMNS // 2, line)
    tasks = min(tasks, problem.batch * max(problem.m, FEWEST_ROWS) * problem.n * problem.k // LEAST_WORK)
    rows, columns = ceil_div(problem.m, MOST_ROWS), ceil_div(problem.n, MOST_COLUMNS)
    columns = max(columns, min(ceil_div(tasks, problem.batch * rows), ceil_div(problem.n, narrowest)))
    rows = max(rows, min(ceil_div(tasks, problem.batch * columns), problem.m // FEWEST_ROWS))
    n = round_up(ceil_div(problem.n, columns), line if columns > 1 else part_n)
    return Tile(round_up(ceil_div(problem.m, rows), part_m), n, k, part_m, part_n)


def _packed_tile(target: Cpu, problem: Problem, part_m: int) -> Tile:
    """For weights that stay in fp4. A panel is one vector of bytes wide, and is read once, from end to end."""
    blocks = next(count for count in divisors(problem.k // ops.MX_BLOCK) if count * ops.MX_BLOCK <= DEEPEST_PACKED_SLAB)
    n = round_up(min(ceil_div(problem.n, ENOUGH_TASKS), MOST_COLUMNS), target.vector_bytes)
    return Tile(round_up(problem.m, part_m), n, blocks * ops.MX_BLOCK, part_m, target.vector_bytes)


def _slab(problem: Problem, deepest: int) -> int:
    """Equal slabs need no zeros after the last, so the operands can be read in place."""
    k = problem.k
    if k <= deepest:
        return k
    even = [depth for depth in divisors(k) if deepest // 3 < depth <= deepest]
    best = max(even, key=lambda depth: (_reads_a_in_place(problem, depth), depth % ops.MX_BLOCK == 0), default=0)
    return best or round_up(ceil_div(k, ceil_div(k, deepest)), 8)


def plan(problem: Problem, tile: Tile) -> Plan:
    """Every constant that has an axis of its own for `n` is stored in panels as wide as a part."""
    _, n, _ = problem.b.anywhere
    varying = [(x, point) for x, point in problem.b.sources() if any(n.variables & index.variables for index in point)]
    packings: dict[Value, Packing] = {
        x: Packing.in_panels(x.rank, point.index(n), tile.part_n)
        for x, point in varying
        if x in problem.constants and [index for index in point if n.variables & index.variables] == [n]
    }
    is_decoded_once = problem.m <= tile.part_m or problem.b.scale is not None
    b_is_cheap = problem.b.is_plain(problem.operand) or is_decoded_once
    b_in_place = problem.k % tile.k == 0 and b_is_cheap and all(x in packings for x, _ in varying)
    return Plan(tile, packings, staged=(not _reads_a_in_place(problem, tile.k), not b_in_place))


def _reads_a_in_place(problem: Problem, slab: int) -> bool:
    """Whether A takes just a load, with runs of neighbours in k side by side, as a row of a window has."""
    if problem.k % slab or not problem.a.is_plain(problem.operand):
        return False
    batch, row, _ = problem.a.anywhere
    start = Index.below("slab", problem.k // slab) * slab
    run = contiguous_run(lambda k: offsets(problem.a.data, problem.a.point(batch, row, start + k))[0], slab)
    return run >= min(slab, SHORTEST_RUN)
