"""Whether an operand's tile is a box that Hopper's copy engine can fetch, and if so how to describe it."""

from dataclasses import dataclass

from nibble.graph.index import Index

MOST_AXES = 5
ALIGNMENT = 16


@dataclass(frozen=True)
class Box:
    """The operand as a strided tensor, innermost axis first: k and the rows in either order, then the batch's."""

    along_k: bool
    start: int
    """In elements, as the strides are."""
    strides: tuple[int, ...]
    batch: tuple[Index, ...]
    """The coordinates on the batch's axes."""


def find_box(offset: Index, row: Index, k: Index, element_bytes: int) -> Box | None:
    """From the `offset` of the element at the variables `row` and `k`."""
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
    return Box(along_k, outer.constant, strides, tuple(Index.of(atom) for atom, _ in outer.terms))
