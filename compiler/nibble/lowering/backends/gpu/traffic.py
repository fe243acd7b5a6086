"""Estimates the time of a kernel that is bound by memory or by plain arithmetic, from what one of its waves does."""

from dataclasses import dataclass

import numpy as np

from nibble.graph import Array
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.footprints import Footprint
from nibble.targets import Gpu

LATENCY = 600
"""The cycles after which a load from global memory answers."""

LINE = 128
"""The bytes that L1 serves in a cycle, if they lie in one line."""

BURST = 64
"""The least that memory moves at once without loss, in bytes."""

DISPATCH = 40
"""The cycles between two workgroups that start on one compute unit."""

_ADDRESSING = 3
"""The instructions of one load or store, with its address."""


@dataclass
class WaveWork:
    """What one wave does from its start to its end."""

    instructions: float = 30
    lines: float = 0
    """The cycles for which it occupies L1 and shared memory."""
    fetched: float = 0
    """The bytes that it moves to or from L2."""
    waiting: float = 0
    """The cycles for which it waits for answers."""
    registers: float = 24

    def access(self, footprint: Footprint, offsets: Array, times: float = 1) -> int:
        """Adds a batch of loads or stores at `offsets`, which has a row for each thread. Counts a thread's elements."""
        offsets = offsets.reshape(len(offsets), -1)
        own, addresses = offsets[len(offsets) // 2], offsets * footprint.size
        elements, accesses = _distinct(own), _distinct(own // footprint.vector)
        lines = max(_distinct(addresses[:, 0] // LINE), len(offsets) * elements * footprint.size / accesses / LINE)
        self.instructions += times * accesses * _ADDRESSING
        self.lines += times * accesses * lines
        if footprint.span > 16 * 1024:  # A smaller buffer stays in L1.
            self.fetched += times * _distinct(addresses // BURST) * BURST
        return elements

    def cycles(self, target: Gpu, workgroups: int, block: int) -> float:
        """Estimates the kernel's time. Its limits overlap, though never wholly."""
        simd, waves = target.simd, ceil_div(block, target.wave)
        resident = simd.count * min(simd.waves, int(simd.registers // self.registers)) // waves
        if not resident:
            return np.inf
        turns = ceil_div(workgroups, target.compute_units)
        issue = self.instructions * target.wave / simd.lanes
        unit_bandwidth = target.bandwidth / target.clock / target.compute_units
        limits = (
            turns * max(waves * issue / simd.count, DISPATCH),
            turns * waves * self.lines,
            max(workgroups / target.compute_units, turns / 3) * waves * self.fetched / unit_bandwidth,
            ceil_div(turns, resident) * (self.waiting + 2 * issue),
        )
        return max(limits) + sum(limits) / 3


def _distinct(numbers: Array) -> int:
    return len(set(numbers.ravel().tolist()))


def powers_of_two(most: int) -> list[int]:
    return [1 << bit for bit in range(max(most, 1).bit_length())]
