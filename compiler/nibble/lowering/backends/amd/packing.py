"""Which operands of a contraction an AMD GPU reads with buffer loads, and how its constants are packed for that."""

from nibble.graph import ElementType, Value, ops
from nibble.graph.access import doubtful_lens, operand_points, through_views
from nibble.graph.index import Index, Point
from nibble.lowering.backends.gpu.staging import CHUNK_BYTES, ROW_BYTES
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.matmul import Factor, Matmul, Packings, stored_offset
from nibble.plan.packing import Packing
from nibble_runtime.sizes import upper_bound

LARGEST_BUFFER = 1 << 31
"""The most bytes in a buffer. An offset of this much is then out of bounds, and adding a step to it does not wrap."""

PANEL_ROWS = 8
"""The rows of which a wave loads 128 bytes each at once."""


def preshuffled(matmul: Matmul, paired: bool) -> dict[Value, Packing]:
    """Packs constants in the order of their loads: a kilobyte for each wave, and with `paired` four scales a word."""
    found: dict[Value, Packing] = {}
    for factor in (matmul.a, matmul.b):
        if plain := _constant_axes(matmul, factor, factor.data):
            x, row, k = plain
            if x.lens[row] % PANEL_ROWS == x.lens[k] * x.type.size % ROW_BYTES == 0:
                found[x] = _tiled(x.rank, {row: PANEL_ROWS, k: ROW_BYTES // x.type.size}, outer=(row, k))
    if paired and matmul.b.scale and (plain := _constant_axes(matmul, matmul.b, matmul.b.scale)):
        x, row, block = plain
        if all(x is not source for source, _ in matmul.a.sources):  # A's rows are never paired.
            found[x] = _tiled(x.rank, {row: 2, block: 2}, outer=(block, row))
    return found


def _tiled(rank: int, tiles: dict[int, int], outer: tuple[int, int]) -> Packing:
    """Packs a tile's elements together, in the order of `tiles`; the tiles follow each other in the order `outer`."""
    others = [i for i in range(2 * rank) if i // 2 not in tiles]
    order = (*others, *(2 * axis for axis in outer), *(2 * axis + 1 for axis in tiles))
    return Packing(tuple(tiles.get(axis, 1) for axis in range(rank)), order)


def _constant_axes(matmul: Matmul, factor: Factor, value: Value) -> tuple[Value, int, int] | None:
    """Finds the constant that `value` is a view of, and its axes for the rows and for k, if it has one for each."""
    _, row, k = factor.symbolic_point
    x, point = _loaded(value, factor.point(*factor.symbolic_point))
    along_k = [axis for axis, index in enumerate(point) if index.variables & k.variables]
    along_rows = [axis for axis, index in enumerate(point) if index.variables & row.variables]
    if x in matmul.constants and len(along_k) == len(along_rows) == 1 and along_k != along_rows:
        return x, along_rows[0], along_k[0]
    return None


def _loaded(value: Value, point: Point, padding: bool = False) -> tuple[Value, Point]:
    """Finds what lies beneath the operators that change no bits, and with `padding` beneath a border of zeros."""
    value, point = through_views(value, point)
    match value.op:
        case ops.UnpackFp4() | ops.BitCast():
            return _loaded(*operand_points(value, point)[0])
        case ops.Pad(ops.PadMode.constant, value=0) if padding and not doubtful_lens(value.inputs[0]):
            return _loaded(*operand_points(value, point)[0], padding)
    return value, point


def lies_in_runs(matmul: Matmul, factor: Factor, packings: Packings) -> bool:
    """Whether each 16 bytes of the operand along k, and each word of its scales, is one aligned load or all zeros."""
    type = factor.type or matmul.operand
    if type is ElementType.FP4X2:
        plain = _is_run(factor, factor.data, packings, CHUNK_BYTES, repeat=2, type=type)
    else:
        plain = factor.data.type is type and _is_run(factor, factor.data, packings, CHUNK_BYTES, repeat=1, type=type)
    if not (plain and factor.scale):
        return plain
    packing = packings.get(_loaded(factor.scale, factor.point(*factor.symbolic_point))[0])
    if packing and max(packing.tiles) == 2:
        return _starts_words(factor)
    return _is_run(factor, factor.scale, packings, 4, ops.MX_BLOCK, ElementType.E8M0)


def _position(factor: Factor, value: Value, packings: Packings, row: Index, k: Index) -> Index | None:
    """Computes an element's offset in bytes; None unless the element is loaded as it is."""
    x, point = _loaded(value, factor.point(factor.symbolic_point[0], row, k), padding=not factor.scale)
    elements = packings[x].elements(x.lens) if x in packings else x.shape.span
    if not isinstance(x.op, ops.Parameter) or upper_bound(elements) * x.type.size > LARGEST_BUFFER:
        return None
    return stored_offset(x, point, packings) * x.type.size


def _is_run(factor: Factor, value: Value, packings: Packings, size: int, repeat: int, type: ElementType) -> bool:
    """Whether `value` lies in aligned runs of `size` bytes, where an element stands for `repeat` positions along k."""
    (_, row, _), depth, length = factor.symbolic_point, factor.extents[2], size // type.size * repeat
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
    (batch, row, _), block = factor.symbolic_point, Index.below("block", ceil_div(factor.extents[2], ops.MX_BLOCK))
    _, point = _loaded(factor.scale, factor.point(batch, row, block * ops.MX_BLOCK))
    starts = [index - step for step in (row, block) for index in point if index.variables & step.variables]
    return all(start.divisor % 2 == 0 and start.variables.isdisjoint((row + block).variables) for start in starts)
