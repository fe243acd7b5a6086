"""The schedule `serial`: one work item takes all the steps of one sequence, in order."""

from dataclasses import dataclass

from nibble.lowering.emit.frame import Frame
from nibble.lowering.schedules.schedule import Candidate, Functions, Inliners, Schedule
from nibble.lowering.schedules.threads import ThreadMapping
from nibble_dialects.kernel import forms


@dataclass(frozen=True)
class SerialProblem:
    """The problem of a serial form."""

    items: int
    steps: int


@dataclass
class SerialSchedule(Schedule):
    mapping: ThreadMapping

    name = "serial"
    form = forms.Serial

    def candidates(self, problem: SerialProblem) -> list[Candidate]:
        return [Candidate(self.name, self.mapping.cycles(problem.items, problem.steps))]

    def verify(self, form: forms.Serial, functions: Functions) -> None:
        """Accepts every form, as it chooses nothing."""

    def write(self, frame: Frame, form: forms.Serial, functions: Inliners) -> None:
        for item in frame.items(form.items, sum(phase.steps for phase in form.phases)):
            for phase in form.phases:
                for step in frame.loop(phase.steps):
                    functions(phase.body).store(item, step)
