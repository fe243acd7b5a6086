"""A product as a target multiplies it: its two sides, their element type and its sizes."""

from dataclasses import dataclass
from math import prod

from nibble.graph import ElementType, Value, mx, ops
from nibble.graph.access import beneath_views, reads, under_views
from nibble.graph.index import Index, Point, unravel, variables
from nibble.graph.mx import data_and_scale
from nibble.lowering.kernel.forms import Tile
from nibble.passes.widen_weights import MOST_SKINNY_ROWS
from nibble.plan.packing import Packing
from nibble.targets import Cpu, Gpu, Machine

MOST_SKINNY_CPU_ROWS = 8


@dataclass(frozen=True)
class Factor:
    """One side of a product as `[batch..., rows, k]`, with a scale for each element if the kernel applies it itself."""

    data: Value
    scale: Value | None = None
    type: ElementType | None = None
    """The 8-bit float in which the hardware takes this side, whatever the other's type."""

    @property
    def extents(self) -> tuple[int, int, int]:
        *batch, rows, depth = self.data.lens
        return prod(batch), rows, depth

    @property
    def anywhere(self) -> Point:
        """Variables for the batch, the row and k."""
        return variables("p", self.extents)

    def is_plain(self, type: ElementType) -> bool:
        """Whether an element is just loaded, and already of `type`."""
        return isinstance(beneath_views(self.data).op, ops.Parameter) and self.data.type is type

    def point(self, batch: Index, row: Index, k: Index) -> Point:
        return *unravel(batch, self.data.lens[:-2]), row, k

    def sources(self) -> list[tuple[Value, Point]]:
        """The arguments that are read for the element `anywhere`, the largest first."""
        values = filter(None, (self.data, self.scale))
        found = [
            read
            for x in values
            for read in reads(x, self.point(*self.anywhere))
            if isinstance(read[0].op, ops.Parameter)
        ]
        return sorted(found, key=lambda read: -read[0].shape.span)


def _is_fp8(value: Value) -> bool:
    return value.type.is_float and value.type.size == 1


def fits_bf16(value: Value) -> bool:
    """Whether bf16 holds every element exactly, as it does fp8, and fp8 times a power of two."""
    match beneath_views(value):
        case Value(ops.DequantizeLinear(), [x, scale]):
            return scale.type is ElementType.E8M0 and x.type.is_float and x.type.size == 1
    return _is_fp8(value)


def _keeps_weights_packed(a: Value, target: Machine) -> bool:
    """Whether `a` has so few rows that the target has a kernel which widens MXFP4 weights as it multiplies them."""
    rows, depth = a.lens[-2:]
    if isinstance(target, Cpu):
        is_exact = a.type in (ElementType.F32, ElementType.BF16)
        return target.shuffles_bytes and is_exact and rows <= MOST_SKINNY_CPU_ROWS and depth % ops.MX_BLOCK == 0
    return target.has_tma and a.type is ElementType.BF16 and rows <= MOST_SKINNY_ROWS and depth % 2 == 0


def _is_widened(value: Value) -> bool:
    """From a narrower float to f32, only so that the sum is stored in f32."""
    match beneath_views(value):
        case Value(ops.Convert(ElementType.F32), [x]):
            return x.type.is_float and x.type.size < 4
    return False


def factors(product: Value, target: Machine) -> tuple[Factor, Factor, ElementType]:
    """The two sides, and the type in which this target multiplies them."""
    a, b, *scales = (x.swapped if place % 2 else x for place, x in enumerate(product.inputs))
    if isinstance(target, Gpu) and _is_widened(a) and _is_widened(b) and not scales:
        a, b = (under_views(x, lambda widened: widened.inputs[0]) for x in (a, b))
    if target.multiplies_mx and mx.suits_scaled_instruction(product):
        a, b = (x.pad_end(-1, x.lens[-1] % 2) for x in (a, b))
        first, second = (Factor(x, s, None if mx.is_fp4(x) else x.type) for x, s in zip((a, b), scales, strict=True))
        return first, second, ElementType.FP4X2
    weights = data_and_scale(b) if _keeps_weights_packed(a, target) and not scales else None
    if weights and mx.is_fp4(weights[0]) and mx.is_block_scale(weights[1], -1):
        return Factor(a), Factor(*weights), a.type.accumulator if isinstance(target, Cpu) else a.type
    if scales:
        exact = [scale if scale.type is ElementType.E8M0 else scale.convert(ElementType.F32) for scale in scales]
        a, b = ops.DequantizeLinear()(a, exact[0]), ops.DequantizeLinear()(b, exact[1])
    if isinstance(target, Gpu) and all(_is_fp8(x) and target.matrix_instruction(x.type) for x in (a, b)):
        return Factor(a, type=a.type), Factor(b, type=b.type), a.type
    operand = ElementType.BF16 if fits_bf16(a) and fits_bf16(b) else a.type
    native = isinstance(target, Gpu) and target.matrix_instruction(operand) and a.type is b.type
    return Factor(a), Factor(b), operand if native else product.type.accumulator


@dataclass(frozen=True)
class Problem:
    a: Factor
    b: Factor
    operand: ElementType
    constants: frozenset[Value]
    """The arguments that may be packed."""

    @property
    def batch(self) -> int:
        return self.a.extents[0]

    @property
    def m(self) -> int:
        return self.a.extents[1]

    @property
    def n(self) -> int:
        return self.b.extents[1]

    @property
    def k(self) -> int:
        """In elements of `operand`, so in a scaled product a pair of numbers counts once."""
        return self.a.extents[2] // (2 if self.operand is ElementType.FP4X2 else 1)


@dataclass(frozen=True)
class Plan:
    """What follows from a problem once its tile is chosen."""

    tile: Tile
    packings: dict[Value, Packing]
    staged: tuple[bool, bool] = (True, True)
