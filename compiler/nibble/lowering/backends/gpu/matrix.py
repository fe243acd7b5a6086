"""Matrix instructions that take their operands from registers: where each lane's elements lie, and how to issue one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir.dialects import amdgpu, llvm

from nibble.graph.index import Index
from nibble.lowering.emit.ssa import Val, constant, from_lanes, multiply_add
from nibble.targets.description import Family

VECTOR_REGISTERS = 256
"""Of a lane. On CDNA it has as many again that only sums can use."""


@dataclass(frozen=True)
class Fragment:
    """A lane's share of an operand for one step along K, as bytes, with its scale if it has one."""

    data: Val
    scale: Val | None
    element: str | None = None
    """Its own type, as A and B may be different 8-bit floats, or fp8 and fp4."""
    byte: int = 0
    """Which byte of `scale` is meant."""


@dataclass(frozen=True)
class Layout:
    """A wave multiplies `m` rows of A by `n` rows of B, `step` chunks of 16 bytes deep. All else is by lane.

    The matrix cores give a lane several rows of one column. So B goes in as their left operand, and a lane gets
    several columns of one row instead, which it can store together.
    """

    m: int
    n: int
    step: int
    a_row: Index
    b_row: Index
    chunks: Sequence[Index]
    columns: Sequence[Index]
    """Where each run of the lane's results starts, in row `a_row`."""
    run: int


def layout(family: Family, lane: Index, wave: int) -> Layout:
    row, group = lane % 16, lane // 16
    match family:
        case Family.MFMA | Family.SCALED_MFMA:
            return Layout(16, 16, 4, row, row, [group], [group * 4], run=4)
        case Family.WMMA_RDNA3:
            # The half-waves take turns at the results, so B's rows are dealt out to give each runs of four.
            dealt = row // 8 * 8 + row % 2 * 4 + row % 8 // 2
            return Layout(16, 16, 2, row, dealt, [Index.of(0), Index.of(1)], [group * 4, group * 4 + 8], run=4)
        case Family.WMMA_RDNA4:
            return Layout(16, 16, 2, row, row, [group], [group * 8], run=8)
    return Layout(wave // 8, 8, 1, lane // 8, lane % 8, [Index()], [lane % 8], run=1)


def _pieces(fragment: Fragment, element: str, size: int) -> list[Val]:
    """A fragment may feed several instructions. A and B are cut alike, so the same elements still meet."""
    data = fragment.data.bitcast(fragment.element or element)
    return [data.shuffle(range(i, i + size)) if size > 1 else data[i] for i in range(0, data.lanes or 1, size)]


def _fma(element: str, depth: int, a: Fragment, b: Fragment, sums: Val) -> Val:
    total = sums[0]
    for x, y in zip(_pieces(a, element, 1), _pieces(b, element, 1), strict=True):
        total = multiply_add(x, y, total)
    return from_lanes([total])


def _mfma(element: str, depth: int, a: Fragment, b: Fragment, sums: Val) -> Val:
    for x, y in zip(_pieces(a, element, depth // 4), _pieces(b, element, depth // 4), strict=True):
        sums = Val(amdgpu.mfma(16, 16, depth, y.ir, x.ir, sums.ir))
    return sums


def _scaled_mfma(element: str, depth: int, a: Fragment, b: Fragment, sums: Val) -> Val:
    """Lane group `g` supplies the scale of block `g`. To LLVM, two scales of zero ask for the unscaled instruction."""
    formats = ({"i8": "f4E2M1FN"}.get(name := fragment.element or element, name) for fragment in (a, b))
    x, y = (fragment.data.bitcast(name).ir for fragment, name in zip((a, b), formats, strict=True))
    scales = (constant(0, "i32") if fragment.scale is None else fragment.scale for fragment in (a, b))
    scale_x, scale_y = (scale.bitcast("f8E8M0FNU").ir for scale in scales)
    return Val(amdgpu.scaled_mfma(16, 16, depth, y, x, sums.ir, scale_y, scale_x, b.byte, a.byte))


def _wmma(lanes: int, element: str, depth: int, a: Fragment, b: Fragment, sums: Val) -> Val:
    for x, y in zip(_pieces(a, element, lanes), _pieces(b, element, lanes), strict=True):
        sums = Val(amdgpu.wmma(16, 16, depth, y.ir, x.ir, sums.ir))
    return sums


def fill_the_registers(sums: list[Val]) -> bool:
    return sum(total.lanes or 1 for total in sums) >= VECTOR_REGISTERS


def pinned(family: Family, sums: list[Val]) -> list[Val]:
    """`sums`, in registers at this very point; in the accumulator registers if they would fill the others.

    AMD's matrix instructions read every lane, yet LLVM would sink some into the branch that stores their result,
    where lanes are switched off. No op forbids that, nor asks for a kind of register, but empty assembly does both.
    """
    if family in (Family.FMA, Family.WGMMA):
        return sums
    constraints = "=a,0" if fill_the_registers(sums) else "=v,0"
    return [Val(llvm.inline_asm(x.ir.type, [x.ir], "", constraints, has_side_effects=True)) for x in sums]


ISSUE: dict[Family, Callable[[str, int, Fragment, Fragment, Val], Val]] = {
    Family.FMA: _fma,
    Family.MFMA: _mfma,
    Family.SCALED_MFMA: _scaled_mfma,
    Family.WMMA_RDNA3: lambda *arguments: _wmma(16, *arguments),
    Family.WMMA_RDNA4: lambda *arguments: _wmma(8, *arguments),
}
