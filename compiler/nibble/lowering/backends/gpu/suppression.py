"""The schedule `gpu.suppression`: a workgroup selects with a bitonic network, and each thread tests one box."""

from collections.abc import Iterator, Sequence

from nibble.graph.index import Index
from nibble.lowering.backends.gpu.bitonic import Sorter
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.teams import ThreadTeam
from nibble.lowering.emit.entries import Source
from nibble.lowering.emit.frame import Frame
from nibble.lowering.emit.ssa import Val
from nibble.lowering.schedules.suppression import MOST_CANDIDATES, SuppressionSchedule, Team
from nibble_dialects.kernel import forms


class GpuSuppression(SuppressionSchedule):
    name = "gpu.suppression"

    def team(self, frame: Frame, form: forms.Suppression, words: Sequence[str], arrays: Sequence[str]) -> Team:
        assert isinstance(frame, GpuFrame)
        return _Workgroup(frame, form, words, arrays)


class _Workgroup(Team):
    threads = MOST_CANDIDATES
    lanes = 1

    def __init__(self, frame: GpuFrame, form: forms.Suppression, words: Sequence[str], arrays: Sequence[str]) -> None:
        self.frame, self.chunk, self.team = frame, form.chunk, ThreadTeam(frame, form.groups, self.threads, alone=True)
        self.sorter = Sorter(self.team, 4, words, [(form.chunk, element) for element in arrays])
        self.thread, self.slots, self.arrays = self.team.thread, self.sorter.slots, self.sorter.arrays

    def groups(self) -> Iterator[Index]:
        yield self.team.item

    def select(self, source: Source, length: int) -> Val:
        return self.sorter.select(source, Index(), Index.of(length), self.chunk)

    def barrier(self) -> None:
        self.frame.barrier()
