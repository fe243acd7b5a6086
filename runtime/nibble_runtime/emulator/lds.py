"""The LDS of a batch of workgroups, with a check for races between waves.

Each byte has a tag that says who wrote it since the last barrier. A read must find bytes that are settled or
its own wave's. The reverse race, a write after another wave's read, is found by looking at the tags of the
bytes that were read once more, at the barrier.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nibble_runtime.emulator.access import Array, MemoryAccess, gather, scatter

_UNWRITTEN, _SETTLED, _SEVERAL_WAVES, _FIRST_WAVE = range(4)
_IN_FLIGHT = 0x80  # Added to a wave's tag while its direct-to-LDS load has not been waited for.
_REMEMBERED_READS = 1024  # Bounds the memory of a long loop without barriers.


@dataclass(frozen=True)
class LdsWrite:
    """A write that its wave has not yet waited for."""

    access: MemoryAccess
    direct: bool  # From global memory: not even its own wave may read it yet.


@dataclass(frozen=True)
class _Read:
    access: MemoryAccess
    span: range
    pc: int
    earlier_writes: int


class Lds:
    name = "lds"

    def __init__(self, groups: int, waves_per_group: int, wave_size: int, size: int) -> None:
        self.pc = 0  # Of the instruction in progress.
        self._size = size
        self._data = np.zeros(groups * size, np.uint8)
        self._tags = np.zeros(groups * size, np.uint8)
        group, wave = np.divmod(np.arange(groups * waves_per_group), waves_per_group)
        self._thread_base = np.repeat(group * size, wave_size)
        self._thread_tag = np.repeat(wave + _FIRST_WAVE, wave_size).astype(np.uint8)
        self._reads: deque[_Read] = deque(maxlen=_REMEMBERED_READS)
        self._written: list[range] = []

    def read(self, access: MemoryAccess) -> Array:
        span = self._span(access, "reads")
        offsets = self._offsets(access)
        tags = gather(self._tags, offsets, access.size)
        if (tags != _SETTLED).any():
            access.refuse(tags == _UNWRITTEN, "reads", " of LDS that were never written")
            access.refuse(tags >= _IN_FLIGHT, "reads", " of LDS before the s_waitcnt for the load that fills them")
            if not access.atomic:
                access.refuse(self._foreign(access, tags), "reads", _race("wrote"))
        if not access.atomic:
            self._reads.append(_Read(access, span, self.pc, len(self._written)))
        return gather(self._data, offsets, access.size)

    def write(self, access: MemoryAccess, data: Array, direct: bool = False) -> None:
        """Writes bytes and checks for races. Waves may write the same value to one byte: replicated layouts do."""
        self._written.append(self._span(access, "writes"))
        offsets = self._offsets(access)
        shared = self._foreign(access, gather(self._tags, offsets, access.size))
        if shared.any() and not access.atomic:
            access.refuse(shared & (gather(self._data, offsets, access.size) != data), "writes", _race("wrote"))
        scatter(self._data, offsets, data)
        self._tag(access, _IN_FLIGHT * direct)
        tags = gather(self._tags, offsets, access.size)
        shared |= self._foreign(access, tags)  # By the waves that take this step together.
        if shared.any():
            access.refuse(shared & (gather(self._data, offsets, access.size) != data), "writes", _race("writes"))
            lanes, byte = np.nonzero(shared)
            self._tags[offsets[lanes] + byte] = _SEVERAL_WAVES + _IN_FLIGHT * direct

    def complete(self, write: LdsWrite) -> None:
        if write.direct:
            self._tag(write.access, 0)

    def barrier(self, unfinished: Iterable[LdsWrite]) -> None:
        """Settles every write, except those that their waves have not waited for."""
        self.check_reads()
        if self._written:
            np.minimum(self._tags, _SETTLED, out=self._tags)
        self._written.clear()
        for write in unfinished:
            self._tag(write.access, _IN_FLIGHT * write.direct)
            self._written.append(range(0))

    def check_reads(self) -> None:
        """Refuses any read since the last barrier whose bytes another wave went on to write."""
        for read in self._reads:
            later = self._written[read.earlier_writes :]
            if any(span.start < read.span.stop and read.span.start < span.stop for span in later):
                tags = gather(self._tags, self._offsets(read.access), read.access.size)
                read.access.refuse(self._foreign(read.access, tags), "reads", _race("then overwrites"), read.pc)
        self._reads.clear()

    def _span(self, access: MemoryAccess, verb: str) -> range:
        span = range(int(access.addresses.min()), int(access.addresses.max()) + access.size)
        if span.stop > self._size:
            outside = access.addresses + access.size > self._size
            access.refuse(outside, verb, f", out of bounds of its {self._size} bytes of LDS")
        return span

    def _offsets(self, access: MemoryAccess) -> Array:
        return self._thread_base[access.threads] + access.addresses

    def _own_tags(self, access: MemoryAccess) -> Array:
        return np.repeat(self._thread_tag[access.threads], access.size).reshape(-1, access.size)

    def _tag(self, access: MemoryAccess, flag: int) -> None:
        scatter(self._tags, self._offsets(access), self._own_tags(access) + np.uint8(flag))

    def _foreign(self, access: MemoryAccess, tags: Array) -> Array:
        touched = tags > _SETTLED
        return touched & (tags & (_IN_FLIGHT - 1) != self._own_tags(access)) if touched.any() else touched


def _race(verb: str) -> str:
    return f" of LDS that another wave {verb}, with no barrier between: a race"
