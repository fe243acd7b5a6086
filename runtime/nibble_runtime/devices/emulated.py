"""An AMD GPU, emulated."""

from collections.abc import Sequence
from math import prod
from threading import Lock
from time import perf_counter

import numpy as np

from nibble_runtime.devices.device import Profile, Usage
from nibble_runtime.element_type import Array
from nibble_runtime.emulator import Fault, Gpu
from nibble_runtime.errors import InternalError
from nibble_runtime.executable import Buffer, Executable, Launch, Space


class Emulated:
    """Every result gets a fresh allocation, and not its place in the arena, so that a stray access is a fault."""

    def __init__(self, executable: Executable) -> None:
        self.executable, self.gpu, self.lock = executable, Gpu(executable.chip), Lock()
        self.constants = [self._upload(data, "a constant") for data in executable.constants]
        kernels = {launch.kernel for launch in executable.launches}
        self.kernels = {kernel: self.gpu.load(kernel.code)[kernel.symbol] for kernel in kernels}

    def _upload(self, data: Array, name: str) -> int:
        address = self.gpu.allocate(data.size, name)
        self.gpu.write(address, data)
        return address

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._run(inputs, outputs, bank_conflicts=False)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array], iterations: int) -> Profile:
        """Runs just once, as the emulator's times are no measure of anything."""
        return self._run(inputs, outputs, bank_conflicts=True)

    def _run(self, inputs: Sequence[Array], outputs: Sequence[Array], bank_conflicts: bool) -> Profile:
        with self.lock:
            named = enumerate(zip(inputs, self.executable.inputs, strict=True))
            live = {(Space.INPUT, i): self._upload(data, f"input {tensor.name!r}") for i, (data, tensor) in named}
            try:
                done = [self._launch(launch, live, bank_conflicts) for launch in self.executable.launches]
                for place, data in enumerate(outputs):
                    if data.size:
                        data[:] = self.gpu.read(live[Space.OUTPUT, place], data.size)
            except Fault as fault:
                raise InternalError(f"emulated {self.executable.chip}: {fault}") from fault
            finally:
                for address in live.values():
                    self.gpu.free(address)
        times = tuple(seconds for seconds, _ in done)
        return Profile(sum(times), times, emulated=True, usages=tuple(usage for _, usage in done))

    def _launch(self, launch: Launch, live: dict[tuple[Space, int], int], bank_conflicts: bool) -> tuple[float, Usage]:
        def address(buffer: Buffer) -> int:
            return self.constants[buffer.place] if buffer.space is Space.CONSTANT else live[buffer.space, buffer.place]

        start, kernel = perf_counter(), launch.kernel
        for result in launch.writes:
            if (dead := live.pop((result.space, result.place), None)) is not None:
                self.gpu.free(dead)
            live[result.space, result.place] = self._allocate(result, f"the result of {kernel.symbol}")
        arguments = [*map(address, launch.arguments), *(n % (1 << 64) for n in kernel.sizes)]
        loaded, shape = self.kernels[kernel], ((kernel.grid, 1, 1), (kernel.block, 1, 1))
        counters = self.gpu.launch(loaded, *shape, arguments, kernel.shared, bank_conflicts=bank_conflicts)
        lds, scratch = loaded.descriptor.lds_bytes + kernel.shared, loaded.descriptor.scratch_bytes
        return perf_counter() - start, Usage(counters, loaded.vgprs, lds, scratch)

    def _allocate(self, result: Buffer, name: str) -> int:
        address = self.gpu.allocate(result.size, name)
        if result.space is Space.OUTPUT:
            tensor = self.executable.outputs[result.place]
            if result.size > prod(tensor.lens) * tensor.type.size:  # Its strides leave gaps, which no kernel writes.
                self.gpu.write(address, np.zeros(result.size, np.uint8))
        return address
