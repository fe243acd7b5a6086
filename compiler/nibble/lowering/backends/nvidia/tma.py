"""Decides whether TMA can fetch an operand, and describes it for a tensor map."""

from dataclasses import dataclass

from nibble.graph.index import Index, variables
from nibble.lowering.emit.scalar_function import ScalarFunction
from nibble.lowering.emit.ssa import bits_of

MOST_AXES = 5
ALIGNMENT = 16


@dataclass(frozen=True)
class TmaTensor:
    """The operand as a strided tensor, innermost axis first: k and the rows in either order, then the batch's."""

    along_k: bool
    start: int
    """The offset of the first element, in elements as the strides are."""
    strides: tuple[int, ...]
    batch: tuple[Index, ...]
    """The coordinates on the batch's axes."""


def tma_tensor(offset: Index, row: Index, k: Index, element_bytes: int) -> TmaTensor | None:
    """Recovers the tensor from the `offset` of its element at the variables `row` and `k`, if TMA can walk it."""
    inner, outer = offset.partition(lambda atom, _: bool(Index.of(atom).variables & (row + k).variables))
    coefficients = {Index.of(atom): stride for atom, stride in inner.terms}
    along_k = coefficients.get(k) == 1
    first, second = (k, row) if along_k else (row, k)
    unit = ALIGNMENT // element_bytes
    matrix = coefficients.pop(first, 0), coefficients.pop(second, 0 if second.terms else unit)
    strides = (*matrix, *(stride for _, stride in outer.terms))
    aligned = all(stride > 0 and stride % unit == 0 for stride in strides[1:]) and outer.constant % unit == 0
    if coefficients or strides[0] != 1 or not aligned or len(strides) > MOST_AXES:
        return None
    return TmaTensor(along_k, outer.constant, strides, tuple(Index.of(atom) for atom, _ in outer.terms))


def loaded_tensor(function: ScalarFunction, extents: tuple[int, int, int]) -> TmaTensor | None:
    """Recovers the tensor that a scalar function loads from. Its batch is that of `variables("p", extents)`."""
    if not function.only_loads or function.is_conditional:
        return None
    _, row, k = point = variables("p", extents)
    return tma_tensor(function.offset(*point), row, k, bits_of(function.element) // 8)
