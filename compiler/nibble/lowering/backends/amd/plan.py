"""Which operands of a contraction an AMD GPU reads with buffer loads, and how its constants are packed for that."""

from collections.abc import Mapping

from nibble.graph import ElementType, Value, ops
from nibble.graph.access import operand_points, through_views
from nibble.graph.index import Index, Point, offset
from nibble.lowering.integers import ceil_div
from nibble.lowering.kernel.problem import Factor, Problem
from nibble.plan.packing import Packing

LARGEST_BUFFER = 1 << 31
"""In bytes. An offset of this much is then out of bounds, and adding a step to it does not wrap."""

CHUNK_BYTES = 16
PANEL_ROWS = 8
"""A wave loads 128 bytes of each of this many rows at once."""

Packings = Mapping[Value, Packing]


def preshuffled(problem: Problem, row_bytes: int, paired: bool) -> dict[Value, Packing]:
    """Constants in the order of their loads: a kilobyte for each wave, and with `paired` four scales to a word."""
    found: dict[Value, Packing] = {}
    for factor in (problem.a, problem.b):
        if plain := _constant_axes(problem, factor, factor.data):
            x, row, k = plain
            if x.lens[row] % PANEL_ROWS == x.lens[k] * x.type.size % row_bytes == 0:
                found[x] = _tiled(x.rank, {row: PANEL_ROWS, k: row_bytes // x.type.size}, outer=(row, k))
    if paired and problem.b.scale and (plain := _constant_axes(problem, problem.b, problem.b.scale)):
        x, row, block = plain
        if all(x is not source for source, _ in problem.a.sources()):  # A's rows are never paired.
            found[x] = _tiled(x.rank, {row: 2, block: 2}, outer=(block, row))
    return found


def _tiled(rank: int, tiles: dict[int, int], outer: tuple[int, int]) -> Packing:
    """A tile's elements lie together, in the order of `tiles`; the tiles follow each other in the order `outer`."""
    others = [i for i in range(2 * rank) if i // 2 not in tiles]
    order = (*others, *(2 * axis for axis in outer), *(2 * axis + 1 for axis in tiles))
    return Packing(tuple(tiles.get(axis, 1) for axis in range(rank)), order)


def _constant_axes(problem: Problem, factor: Factor, value: Value) -> tuple[Value, int, int] | None:
    """The constant that `value` is a view of, and its axes for the rows and for k, if it has just one for each."""
    _, row, k = factor.anywhere
    x, point = _loaded(value, factor.point(*factor.anywhere))
    along_k = [axis for axis, index in enumerate(point) if index.variables & k.variables]
    along_rows = [axis for axis, index in enumerate(point) if index.variables & row.variables]
    if x in problem.constants and len(along_k) == len(along_rows) == 1 and along_k != along_rows:
        return x, along_rows[0], along_k[0]
    return None


def _loaded(value: Value, point: Point, padding: bool = False) -> tuple[Value, Point]:
    """What lies beneath the operators that change no bits, and with `padding` beneath a border of zeros."""
    value, point = through_views(value, point)
    match value.op:
        case ops.UnpackFp4() | ops.BitCast():
            return _loaded(*operand_points(value, point)[0])
        case ops.Pad(ops.PadMode.constant, value=0) if padding:
            return _loaded(*operand_points(value, point)[0], padding)
    return value, point


def lies_in_runs(problem: Problem, factor: Factor, packings: Packings) -> bool:
    """Whether each 16 bytes of the operand along k, and each word of its scales, is one aligned load or all zeros."""
    type = factor.type or problem.operand
    if type is ElementType.FP4X2:
        plain = _is_run(factor, factor.data, packings, CHUNK_BYTES, repeat=2, type=type)
    else:
        plain = factor.data.type is type and _is_run(factor, factor.data, packings, CHUNK_BYTES, repeat=1, type=type)
    if not (plain and factor.scale):
        return plain
    packing = packings.get(_loaded(factor.scale, factor.point(*factor.anywhere))[0])
    if packing and max(packing.tiles) == 2:
        return _starts_words(factor)
    return _is_run(factor, factor.scale, packings, 4, ops.MX_BLOCK, ElementType.E8M0)


def _position(factor: Factor, value: Value, packings: Packings, row: Index, k: Index) -> Index | None:
    """In bytes. None unless the element is loaded as it is."""
    x, point = _loaded(value, factor.point(factor.anywhere[0], row, k), padding=not factor.scale)
    elements = packings[x].elements(x.lens) if x in packings else x.shape.span
    if not isinstance(x.op, ops.Parameter) or elements * x.type.size > LARGEST_BUFFER:
        return None
    return (packings[x].offset(point, x.lens) if x in packings else offset(point, x.shape.strides)) * x.type.size


def _is_run(factor: Factor, value: Value, packings: Packings, size: int, repeat: int, type: ElementType) -> bool:
    """For runs of `size` bytes, where each element of `type` stands for `repeat` places along k."""
    (_, row, _), depth, length = factor.anywhere, factor.extents[2], size // type.size * repeat
    if depth % length:
        return False
    within = Index.below("within", length)
    position = _position(factor, value, packings, row, Index.below("run", depth // length) * length + within)
    if position is None:
        return False
    start = position - within // repeat * type.size
    return start.divisor % size == 0 and start.variables.isdisjoint(within.variables)


def _starts_words(factor: Factor) -> bool:
    """Whether the operand's pairs of rows and of blocks are the pairs in which its scales are packed."""
    assert factor.scale
    (batch, row, _), block = factor.anywhere, Index.below("block", ceil_div(factor.extents[2], ops.MX_BLOCK))
    _, point = _loaded(factor.scale, factor.point(batch, row, block * ops.MX_BLOCK))
    starts = [index - step for step in (row, block) for index in point if index.variables & step.variables]
    return all(start.divisor % 2 == 0 and start.variables.isdisjoint((row + block).variables) for start in starts)
