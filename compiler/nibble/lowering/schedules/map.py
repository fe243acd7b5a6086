"""The schedule `map`: each work item computes one vector of neighbouring elements."""

from dataclasses import dataclass

from nibble.graph import ElementType
from nibble.lowering.emit.frame import Frame
from nibble.lowering.integers import ceil_div
from nibble.lowering.schedules.footprints import Footprint
from nibble.lowering.schedules.schedule import Candidate, Functions, Inliners, Schedule, require
from nibble.lowering.schedules.threads import MOST_LANES, ThreadMapping
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import hint


@dataclass(frozen=True)
class MapProblem:
    """The problem of a map form."""

    outer: int
    inner: int
    type: ElementType
    stores_mxfp4: bool
    period: int
    """The length of an axis in `outer` along which a large argument is contiguous, though not along `inner`; or 1."""
    loads: tuple[Footprint, ...]
    store: Footprint
    """These count `outer` with the period's axis last."""
    is_heavy: bool = False
    """Whether an element takes so many loads that it should have a thread of its own, while there are idle ones."""


@dataclass(frozen=True)
class MapCandidate(Candidate):
    lanes: int
    stack: int = 1
    period: int = 1
    width: int = 1


@dataclass
class MapSchedule(Schedule):
    mapping: ThreadMapping

    name = "map"
    form = forms.Map
    is_fallback = True

    def candidates(self, problem: MapProblem) -> list[MapCandidate]:
        lanes = self.mapping.mx_lanes if problem.stores_mxfp4 else self.mapping.lanes(problem.inner, problem.type)
        if problem.is_heavy and not problem.stores_mxfp4:
            lanes = 1 if hint(problem.outer * problem.inner) <= self.mapping.resident_threads else lanes
        return [MapCandidate(self.name, self.mapping.cycles(problem.outer * ceil_div(problem.inner, lanes), 1), lanes)]

    def verify(self, form: forms.Map, functions: Functions) -> None:
        require(form.lanes <= MOST_LANES, f"at most {MOST_LANES} lanes", form.lanes)

    def write(self, frame: Frame, form: forms.Map, functions: Inliners) -> None:
        vectors = ceil_div(form.inner, form.lanes)
        for item in frame.items(form.outer * vectors, form.lanes):
            for inner in frame.vectors(item % vectors, form.lanes, form.inner):
                functions(form.body).store(item // vectors, inner)
