"""The back ends, which hold all the lowering that depends on the kind of machine."""

from functools import cache

from nibble.lowering.backends.amd import amd_backend
from nibble.lowering.backends.cpu import cpu_backend
from nibble.lowering.backends.nvidia import nvidia_backend
from nibble.lowering.schedules.schedule import Backend
from nibble.targets import Cpu, Gpu, Machine
from nibble.targets.chips import CPUS, GPUS
from nibble.targets.description import AmdGpu


@cache
def backend_for(target: Machine) -> Backend:
    if isinstance(target, Cpu):
        return cpu_backend(target)
    assert isinstance(target, Gpu)
    return amd_backend(target) if isinstance(target, AmdGpu) else nvidia_backend(target)


def schedule_forms() -> dict[str, type]:
    """Maps the name of every schedule, of any target, to its form."""
    return {x.name: x.form for target in (*CPUS, *GPUS) for x in backend_for(target).schedules}
