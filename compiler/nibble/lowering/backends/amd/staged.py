"""The schedule `amd.staged`: any product, with tiles that pass through registers into two stages of LDS."""

from dataclasses import dataclass

from nibble.lowering.backends.amd.buffers import BufferedTile
from nibble.lowering.backends.amd.frame import AmdFrame
from nibble.lowering.backends.amd.tilings import (
    MFMA_FAMILIES,
    SMALL_SHAPES,
    amd_matmul,
    can_load_directly,
    double_buffered,
    multiplier_for,
    verify_contraction,
)
from nibble.lowering.backends.gpu.staging import STAGES, StagedTile
from nibble.lowering.backends.gpu.tilings import FMA_SHAPES, family_of
from nibble.lowering.backends.gpu.workgroup import Workgroup
from nibble.lowering.schedules.matmul import ContractionProblem, Tiling, require_stages
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule
from nibble.targets.description import AmdGpu, Family
from nibble_dialects.kernel import forms
from nibble_dialects.kernel.forms import Load

_MFMA_SHAPES = [(256, 256, 128, 64), (128, 128, 64, 64), (128, 64, 64, 32), *SMALL_SHAPES]
_WMMA_SHAPES = [(128, 128, 32, 64), (128, 64, 32, 32), *SMALL_SHAPES]


@dataclass
class AmdStaged(Schedule):
    target: AmdGpu

    name = "amd.staged"
    form = forms.Contraction

    def candidates(self, problem: ContractionProblem) -> list[Tiling]:
        """Leaves to `amd.direct` the tiles whose operands could both skip the registers."""
        matmul = amd_matmul(self.target, problem)
        family = family_of(self.target, matmul)
        shapes = FMA_SHAPES if family is Family.FMA else _MFMA_SHAPES if family in MFMA_FAMILIES else _WMMA_SHAPES
        tilings = double_buffered(self.name, self.target, matmul, shapes)
        return [x for x in tilings if not can_load_directly(self.target, family, x.loads)]

    def verify(self, form: forms.Contraction, functions: Functions) -> None:
        require_stages(form, STAGES)
        verify_contraction(self.target, form, functions, (Load.STAGED, Load.BUFFER))

    def write(self, frame: AmdFrame, form: forms.Contraction, functions: Inliners) -> None:
        workgroup = Workgroup(frame, form, functions, multiplier_for(self.target, form, functions), _tile_kinds)
        workgroup.store(workgroup.multiply_staged())


def _tile_kinds(operand: forms.Operand) -> tuple[type[StagedTile], type[StagedTile]]:
    return BufferedTile if operand.load is Load.BUFFER else StagedTile, StagedTile
