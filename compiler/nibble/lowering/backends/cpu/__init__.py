"""The CPU's back end."""

from nibble.lowering.backends.cpu.fp4 import Fp4Weights
from nibble.lowering.backends.cpu.frame import CpuFrame
from nibble.lowering.backends.cpu.panels import Panels
from nibble.lowering.backends.cpu.threads import CpuMapping
from nibble.lowering.schedules.map import MapSchedule
from nibble.lowering.schedules.row import RowSchedule
from nibble.lowering.schedules.schedule import Backend
from nibble.lowering.schedules.serial import SerialSchedule
from nibble.targets import Cpu


def cpu_backend(target: Cpu) -> Backend:
    mapping = CpuMapping(target)
    schedules = [
        MapSchedule(mapping),
        RowSchedule(mapping),
        SerialSchedule(mapping),
        *([Fp4Weights(target)] if target.shuffles_bytes else []),
        Panels(target),
    ]
    return Backend(CpuFrame, schedules)
