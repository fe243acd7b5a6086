"""The schedule `map`: each work item computes one vector of neighbouring elements."""

from dataclasses import dataclass

from nibble.graph import ElementType
from nibble.lowering.emit.frame import Frame
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.schedule import Candidate, Functions, Inliners, Schedule, require
from nibble.lowering.schedules.threads import MOST_LANES, ThreadMapping
from nibble_dialects.kernel import forms


@dataclass(frozen=True)
class MapProblem:
    """The problem of a map form."""

    outer: int
    inner: int
    type: ElementType
    stores_mxfp4: bool


@dataclass(frozen=True)
class MapCandidate(Candidate):
    lanes: int


@dataclass
class MapSchedule(Schedule):
    mapping: ThreadMapping

    name = "map"
    form = forms.Map

    def candidates(self, problem: MapProblem) -> list[MapCandidate]:
        lanes = self.mapping.mx_lanes if problem.stores_mxfp4 else self.mapping.lanes(problem.inner, problem.type)
        return [MapCandidate(self.name, self.mapping.cycles(problem.outer * ceil_div(problem.inner, lanes), 1), lanes)]

    def verify(self, form: forms.Map, functions: Functions) -> None:
        require(form.lanes <= MOST_LANES, f"at most {MOST_LANES} lanes", form.lanes)

    def write(self, frame: Frame, form: forms.Map, functions: Inliners) -> None:
        vectors = ceil_div(form.inner, form.lanes)
        for item in frame.items(form.outer * vectors, form.lanes):
            for inner in frame.vectors(item % vectors, form.lanes, form.inner):
                functions(form.body).store(item // vectors, inner)
