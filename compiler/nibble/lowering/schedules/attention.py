"""The problem of the attention form, and what its schedules share on every target."""

from dataclasses import dataclass, replace

from nibble.lowering.schedules.matmul import Factor
from nibble.lowering.schedules.schedule import Candidate
from nibble_dialects.kernel.forms import Load, Tile


@dataclass(frozen=True)
class AttentionProblem:
    """The problem of an attention form. The rows of `v` run along the keys."""

    q: Factor
    k: Factor
    v: Factor


@dataclass(frozen=True)
class AttentionTiling(Candidate):
    tile: Tile
    loads: tuple[Load, Load, Load]

    @property
    def choice(self) -> object:
        return replace(self, cycles=0)
