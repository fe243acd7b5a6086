"""How a constant is rearranged, at compile time, to suit the kernel that reads it."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from nibble.graph import Array
from nibble.graph.index import Index, Point, ravel
from nibble.plan.interleaving import Interleaving


@dataclass(frozen=True)
class Packing:
    """Axis `i` is padded with zeros and cut into tiles of `tiles[i]`.

    That makes axis `2 * i`, which counts tiles, and axis `2 * i + 1`, within a tile. These are stored in `order`.
    """

    tiles: tuple[int, ...]
    order: tuple[int, ...]
    interleaving: Interleaving = field(default=Interleaving.NONE, metadata={"optional": True})
    """How the bits of each 16 bytes are moved after that."""

    def __str__(self) -> str:
        bits = "" if self.interleaving is Interleaving.NONE else f", interleaved as {self.interleaving}"
        return f"tiles {list(self.tiles)} in the order {list(self.order)}{bits}"

    @staticmethod
    def in_panels(rank: int, axis: int, width: int) -> "Packing":
        """A panel holds `width` neighbours along `axis` side by side, for every index on the other axes."""
        tiles = tuple(width if other == axis else 1 for other in range(rank))
        return Packing(tiles, (2 * axis, *(i for i in range(2 * rank) if i // 2 != axis), 2 * axis + 1))

    @staticmethod
    def innermost(rank: int, axis: int) -> "Packing":
        return Packing((1,) * rank, tuple(sorted(range(2 * rank), key=lambda i: i // 2 == axis)))

    def _split(self, lens: tuple[int, ...]) -> list[int]:
        return [part for n, tile in zip(lens, self.tiles, strict=True) for part in (-(-n // tile), tile)]

    def elements(self, lens: tuple[int, ...]) -> int:
        return prod(self._split(lens))

    def offset(self, point: Point, lens: tuple[int, ...]) -> Index:
        parts = [part for index, tile in zip(point, self.tiles, strict=True) for part in (index // tile, index % tile)]
        split = self._split(lens)
        return ravel([parts[axis] for axis in self.order], [split[axis] for axis in self.order])

    def apply(self, array: Array) -> Array:
        padding = [(0, -n % tile) for n, tile in zip(array.shape, self.tiles, strict=True)]
        bits = array.view(f"u{array.itemsize}")
        padded = np.pad(bits, padding) if any(after for _, after in padding) else bits
        return self.interleaving.apply(padded.reshape(self._split(array.shape)).transpose(self.order))
