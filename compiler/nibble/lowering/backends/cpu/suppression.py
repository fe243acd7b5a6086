"""The schedule `cpu.suppression`: a task selects with a heap, and tests a vector of boxes at a time."""

from collections.abc import Iterator, Sequence

from nibble.graph.index import Index
from nibble.lowering.backends.cpu.frame import CpuFrame
from nibble.lowering.emit.entries import ScratchSlots, Source
from nibble.lowering.emit.frame import Frame
from nibble.lowering.emit.ssa import Val
from nibble.lowering.schedules.heap import Heap
from nibble.lowering.schedules.suppression import SuppressionSchedule, Team
from nibble_dialects.kernel import forms


class CpuSuppression(SuppressionSchedule):
    name = "cpu.suppression"

    def team(self, frame: Frame, form: forms.Suppression, words: Sequence[str], arrays: Sequence[str]) -> Team:
        assert isinstance(frame, CpuFrame)
        return _Task(frame, form, words, arrays)


class _Task(Team):
    thread = Index()
    threads = 1

    def __init__(self, frame: CpuFrame, form: forms.Suppression, words: Sequence[str], arrays: Sequence[str]) -> None:
        self.frame, self.form, self.lanes = frame, form, frame.target.vector_bytes // 4
        self.slots = ScratchSlots([frame.scratch(form.chunk, word) for word in words])
        self.arrays = [frame.scratch(form.chunk + self.lanes, element) for element in arrays]

    def groups(self) -> Iterator[Index]:
        return self.frame.items(self.form.groups, self.form.length + self.form.chunk)

    def select(self, source: Source, length: int) -> Val:
        return Heap(self.frame, self.slots, self.form.chunk).select(source, Index(), Index.of(length), self.lanes)

    def barrier(self) -> None:
        """Does nothing, as a task is one thread."""
