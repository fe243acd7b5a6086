"""The back end for NVIDIA's Hopper."""

from nibble.lowering.backends.gpu.attention import FlashAttention
from nibble.lowering.backends.gpu.threads import GpuMapping
from nibble.lowering.backends.nvidia.frame import NvidiaFrame
from nibble.lowering.backends.nvidia.matrix_unit import MmaUnit
from nibble.lowering.backends.nvidia.pipelined import Pipelined
from nibble.lowering.backends.nvidia.skinny import Skinny
from nibble.lowering.backends.nvidia.staged import NvidiaStaged
from nibble.lowering.schedules.map import MapSchedule
from nibble.lowering.schedules.row import RowSchedule
from nibble.lowering.schedules.schedule import Backend
from nibble.lowering.schedules.serial import SerialSchedule
from nibble.targets import Gpu


def nvidia_backend(target: Gpu) -> Backend:
    mapping = GpuMapping(target)
    schedules = [
        MapSchedule(mapping),
        RowSchedule(mapping),
        SerialSchedule(mapping),
        Skinny(target),
        Pipelined(target),
        NvidiaStaged(target),
        FlashAttention(target, MmaUnit),
    ]
    return Backend(NvidiaFrame, schedules)
