"""The CPU. A run is one native call on each thread; between runs the threads sleep."""

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from nibble_runtime import buffers, processor
from nibble_runtime.devices.device import Profile, median_seconds
from nibble_runtime.devices.host_library import Library, load_library
from nibble_runtime.element_type import Array
from nibble_runtime.errors import Error
from nibble_runtime.executable import Buffer, Executable, Space

STEP = np.dtype({"names": ["kernel", "buffers", "tasks"], "formats": ["u8"] * 3, "itemsize": 192})
"""One launch, as `nibble_run` in every library reads it. The rest of it is counters, which start at zero."""

_YIELD = ctypes.CDLL(None).sched_yield
_Scheduler = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


@cache
def _helpers(process: int, count: int) -> ThreadPoolExecutor:
    """The thread pool of a process. It is keyed by process, as a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(count, thread_name_prefix="nibble")


class Host:
    def __init__(self, executable: Executable) -> None:
        if missing := sorted(set(executable.features) - processor.features()):
            raise Error(f"this program is for cpu:{executable.chip}, and this processor lacks {', '.join(missing)}")
        self.executable = executable
        self.free_arenas: list[Array] = []
        kernels = [launch.kernel for launch in executable.launches]
        self.libraries = [load_library(kernel.code) for kernel in kernels]
        self.scheduler = _Scheduler(self.libraries[0].address("nibble_run") if kernels else 0)
        self.steps = np.zeros(len(kernels), STEP)
        self.steps["kernel"] = [x.address(kernel.symbol) for x, kernel in zip(self.libraries, kernels, strict=True)]
        self.steps["tasks"] = [kernel.grid for kernel in kernels]
        tables = [
            [*map(self._locate, x.arguments), *((0, n % (1 << 64)) for n in x.kernel.sizes)]
            for x in executable.launches
        ]
        self.steps["buffers"] = np.cumsum([0, *(8 * len(table) for table in tables)])[:-1]
        places = [place for table in tables for place in table]
        self.bases, self.offsets = np.array(places, np.uint64).reshape(-1, 2).T

    def _locate(self, buffer: Buffer) -> tuple[int, int]:
        """Locates a buffer as a position among a run's base addresses (0, arena, inputs, outputs), and an offset."""
        match buffer.space:
            case Space.CONSTANT:
                return 0, self.executable.constants[buffer.place].ctypes.data
            case Space.ARENA:
                return 1, buffer.place
            case Space.INPUT:
                return 2 + buffer.place, 0
            case Space.OUTPUT:
                return 2 + len(self.executable.inputs) + buffer.place, 0

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        try:
            arena = self.free_arenas.pop()
        except IndexError:
            arena = buffers.allocate(self.executable.arena)
        self._launch(self.steps, [arena, *inputs, *outputs])
        self.free_arenas.append(arena)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array], iterations: int) -> Profile:
        arrays = [buffers.allocate(self.executable.arena), *inputs, *outputs]
        parts = [self.steps, *(self.steps[i : i + 1] for i in range(len(self.steps)))]
        total, *launches = (median_seconds(partial(self._launch, steps, arrays), iterations) for steps in parts)
        return Profile(total, tuple(launches))

    def _launch(self, template: Array, arrays: Sequence[Array]) -> None:
        if not len(template):
            return
        addresses = np.array([0, *(array.ctypes.data for array in arrays)], np.uint64)[self.bases] + self.offsets
        steps = np.zeros(len(template), STEP)
        steps[:] = template
        steps["buffers"] += addresses.ctypes.data
        scheduler = self.scheduler

        def work(kept_loaded: list[Library] = self.libraries) -> None:
            """Runs tasks. A late thread finds none, but needs `steps` and the code even after the program has died."""
            scheduler(steps.ctypes.data, steps.ctypes.data + steps.nbytes, _YIELD)

        threads = processor.thread_count()
        for _ in range(min(threads, int(steps["tasks"].max())) - 1):
            _helpers(os.getpid(), threads - 1).submit(work)
        work()
