"""The back end for AMD's CDNA and RDNA GPUs."""

from nibble.lowering.backends.amd.direct import Direct
from nibble.lowering.backends.amd.frame import AmdFrame
from nibble.lowering.backends.amd.matrix import AmdMatrixUnit
from nibble.lowering.backends.amd.staged import AmdStaged
from nibble.lowering.backends.gpu.attention import FlashAttention
from nibble.lowering.backends.gpu.threads import GpuMapping
from nibble.lowering.schedules.map import MapSchedule
from nibble.lowering.schedules.row import RowSchedule
from nibble.lowering.schedules.schedule import Backend
from nibble.lowering.schedules.serial import SerialSchedule
from nibble.targets.description import AmdGpu


def amd_backend(target: AmdGpu) -> Backend:
    mapping = GpuMapping(target)
    schedules = [
        MapSchedule(mapping),
        RowSchedule(mapping),
        SerialSchedule(mapping),
        *([Direct(target)] if target.loads_to_shared else []),
        AmdStaged(target),
        FlashAttention(target, AmdMatrixUnit),
    ]
    return Backend(AmdFrame, schedules)
