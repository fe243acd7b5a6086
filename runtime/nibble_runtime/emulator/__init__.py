"""An emulator of AMD GPUs that runs linked code objects and is stricter than the hardware."""

from nibble_runtime.emulator.chips import CHIPS
from nibble_runtime.emulator.code_object import LoadedKernel
from nibble_runtime.emulator.counters import Counters
from nibble_runtime.emulator.faults import Fault
from nibble_runtime.emulator.gpu import Gpu

__all__ = ["CHIPS", "Counters", "Fault", "Gpu", "Kernel", "LoadedKernel"]

Kernel = LoadedKernel
"""Another name for `LoadedKernel`, which programs may use."""
