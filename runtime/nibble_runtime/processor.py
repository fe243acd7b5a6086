"""The host processor's features and number of cores."""

import os
import platform
from functools import cache
from pathlib import Path

from nibble_runtime.errors import Error


@cache
def features() -> frozenset[str]:
    """The machine's name, such as `x86_64`, and the processor's flags as Linux spells them."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    flags = next((line.partition(":")[2] for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset([platform.machine(), *flags.split()])


def thread_count() -> int:
    """The cores that this process may use, capped by `NIBBLE_THREADS`."""
    cores = len(os.sched_getaffinity(0))
    cap = os.environ.get("NIBBLE_THREADS", "").strip() or str(cores)
    if not cap.isdecimal() or int(cap) < 1:
        raise Error(f"NIBBLE_THREADS must be a positive whole number, not {cap!r}")
    return min(cores, int(cap))
