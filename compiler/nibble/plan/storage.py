"""The memory behind a function's argument or result: a transpose, slice and broadcast of one dense block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from nibble.graph import Value, ops
from nibble.graph.ops.views import inverse
from nibble_runtime.sizes import minimum, proved, substituted, symbols_in


@dataclass(frozen=True)
class Storage:
    lens: tuple[int, ...]
    """The tensor's lengths."""
    block: tuple[int, ...]
    """The block's length along each axis: more where the strides leave gaps, and 1 where they broadcast."""
    order: tuple[int, ...]
    """The axes, outermost first."""

    @staticmethod
    def of(lens: Sequence[int], strides: Sequence[int]) -> Storage | None:
        """The storage that has these strides. None if they overlap or interleave."""
        axes = range(len(lens))
        if 0 in lens:
            return Storage(tuple(lens), tuple(lens), tuple(axes))
        steps = {axis: strides[axis] for axis in axes if lens[axis] != 1 and strides[axis]}
        if steps and 1 not in steps.values():
            # What is left of an innermost axis that was sliced down to one element.
            if 1 not in lens:
                return None
            steps[max(axis for axis in axes if lens[axis] == 1)] = 1
        large = {symbol.name: 1 << 16 for symbol in symbols_in(tuple(strides))}  # Any order that can hold then does.
        stored = sorted(steps, key=lambda axis: substituted(steps[axis], large), reverse=True)
        held = [length if stride else 1 for length, stride in zip(lens, strides, strict=True)]
        block = list(held)
        for outer, inner in pairwise(stored):
            block[inner], rest = divmod(steps[outer], steps[inner])
            if rest or not proved(block[inner] >= held[inner]):
                return None
        # The other axes take no room, so they may as well keep their places.
        remaining = iter(stored)
        return Storage(tuple(lens), tuple(block), tuple(next(remaining) if axis in steps else axis for axis in axes))

    @property
    def is_dense(self) -> bool:
        return self.block == self.lens

    def load(self, memory: Value) -> Value:
        """The tensor, from all the block's elements in the order of their addresses."""
        block = memory.reshape(self.block[axis] for axis in self.order).transpose(inverse(self.order))
        for axis, length in enumerate(self.lens):
            block = block.slice(axis, 0, minimum(length, block.lens[axis]))
        return block.broadcast_to(self.lens)


def held(x: Value, strides: tuple[int, ...]) -> Value:
    """The part of `x` that lies in memory that has these strides: on an axis of stride 0, only the first element."""
    for axis, stride in enumerate(strides):
        x = x if stride else x.slice(axis, 0, minimum(x.lens[axis], 1))
    return x


def stored(x: Value, strides: tuple[int, ...]) -> Value:
    return ops.Restride(strides)(held(x, strides))
