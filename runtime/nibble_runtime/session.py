"""An executable, loaded on the device that it is for."""

from collections.abc import Mapping

from nibble_runtime import buffers
from nibble_runtime.arguments import check_arguments, check_names
from nibble_runtime.devices import load
from nibble_runtime.devices.device import Profile
from nibble_runtime.devices.gpu import GpuDevice
from nibble_runtime.dlpack import GpuArray, address_of
from nibble_runtime.element_type import Array
from nibble_runtime.errors import Error
from nibble_runtime.executable import Executable


class Session:
    """An executable on its device. Several threads may run it at once."""

    def __init__(self, executable: Executable, device: int | None = None) -> None:
        """Loads the executable. `device` is the number of the GPU to use."""
        self.executable = executable
        self.device = load(executable, device)

    def run(self, inputs: Mapping[str, object]) -> list[Array]:
        """Runs the executable, and returns its outputs, each in memory of its own."""
        data = self._data(inputs)
        self.device.run(*data)
        return list(map(buffers.view, data[1], self.executable.outputs))

    def run_async(self, inputs: Mapping[str, object], stream: int) -> list[GpuArray]:
        """Enqueues a run on DLPack tensors that are on the GPU. Nothing is copied, and nothing is waited for."""
        if not isinstance(self.device, GpuDevice):
            raise Error(f"this program for {self.executable.target} does not run on a GPU here; give it host arrays")
        tensors, gpu = self.executable.inputs, self.device.driver.gpu
        check_names(tensors, inputs)
        addresses = [address_of(inputs[x.name], x, gpu.platform, stream, gpu.number) for x in tensors]
        return self.device.run_in_place(addresses, stream)

    def profile(self, inputs: Mapping[str, object], iterations: int) -> Profile:
        return self.device.profile(*self._data(inputs), iterations)

    def _data(self, inputs: Mapping[str, object]) -> tuple[list[Array], list[Array]]:
        tensors = self.executable.inputs
        given = list(map(buffers.laid_out, check_arguments(tensors, inputs), tensors))
        return given, [buffers.allocate(buffers.size_of(tensor)) for tensor in self.executable.outputs]
