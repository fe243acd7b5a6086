"""What a kernel takes of its chip, by its launch and by the metadata in its assembly."""

import re

from nibble.compilation.inspection.findings import Inspection
from nibble.plan import roofline
from nibble.targets import Cpu, Gpu, Machine
from nibble.targets.chips import KIB
from nibble.targets.description import AmdGpu


def resources(found: Inspection, target: Machine) -> dict[str, str]:
    """The kernel's resources, by their labels."""
    if isinstance(target, Cpu):
        return _host(found, target)
    assert isinstance(target, Gpu)
    launch = {"workgroups": f"{found.grid:,}", "threads in each": str(found.block)}
    if isinstance(target, AmdGpu):
        return launch | _amd(found, target)
    return launch | {"shared memory": _share(found.shared, target), "registers": "chosen by CUDA's driver"}


def _host(found: Inspection, target: Cpu) -> dict[str, str]:
    buffers = re.findall(r"memref\.alloca\(\).* memref<(\d+)x[a-z]+(\d+)>", found.stages["tiled"])
    stack = sum(int(length) * int(bits) // 8 for length, bits in buffers)
    return {
        "tasks": f"{found.grid:,}",
        "vectors": f"{8 * target.vector_bytes} bits",
        "stack buffers": f"{stack / KIB:.3g} KiB",
    }


def _amd(found: Inspection, target: AmdGpu) -> dict[str, str]:
    counts = {key: int(n) for key, n in re.findall(r"^[ -]+\.(\w+): +(\d+)$", found.stages["asm"], re.MULTILINE)}
    registers, lds = counts["vgpr_count"], counts["group_segment_fixed_size"] + found.shared
    accumulators = f", with {count} AGPRs" if (count := counts.get("agpr_count")) else ""
    return {
        "vector registers": f"{registers}{accumulators}",
        "scalar registers": str(counts["sgpr_count"]),
        "LDS": _share(lds, target),
        "scratch": f"{counts['private_segment_fixed_size']:,} B a lane",
        "waves a SIMD": f"{roofline.waves_that_fit(target, found.block, registers, lds):g} of {target.simd.waves}",
    }


def _share(size: int, target: Gpu) -> str:
    return f"{size / KIB:.3g} of {target.shared_memory // KIB} KiB"
