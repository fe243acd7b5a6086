"""An executable, loaded on the device that it is for."""

from collections.abc import Mapping, Sequence

import numpy as np

from nibble_runtime import buffers
from nibble_runtime.arguments import check_arguments, check_names
from nibble_runtime.devices import load
from nibble_runtime.devices.device import Profile
from nibble_runtime.devices.gpu import GpuDevice
from nibble_runtime.dlpack import GpuArray, address_of
from nibble_runtime.element_type import Array
from nibble_runtime.errors import Error
from nibble_runtime.executable import Executable, Tensor
from nibble_runtime.shapes import InputShapes, SizedTensors
from nibble_runtime.sizes import Values


class Session:
    """An executable on its device. Several threads may run it at once."""

    def __init__(self, executable: Executable, device: int | None = None) -> None:
        """Loads the executable. `device` is the number of the GPU to use."""
        self.executable = executable
        self.device = load(executable, device)
        self._inputs, self._outputs = InputShapes(executable.inputs), SizedTensors(executable.outputs)

    def run(self, inputs: Mapping[str, object]) -> list[Array]:
        """Runs the executable, and returns its outputs, each in memory of its own."""
        outputs, values = self.device.run(*self._data(inputs))
        return list(map(buffers.view, outputs, self._outputs.at(values)))

    def run_async(self, inputs: Mapping[str, object], stream: int) -> list[GpuArray]:
        """Enqueues a run on DLPack tensors that are on the GPU. Nothing is copied.

        Nothing is waited for either, unless a length or a condition depends on data.
        """
        if not isinstance(self.device, GpuDevice):
            raise Error(f"this program for {self.executable.target} does not run on a GPU here; give it host arrays")
        gpu = self.device.driver.gpu
        check_names(self.executable.inputs, inputs)
        values, tensors = self._sized(inputs)
        addresses = [address_of(inputs[x.name], x, gpu.platform, stream, gpu.number) for x in tensors]
        return self.device.run_in_place(addresses, stream, values)

    def profile(self, inputs: Mapping[str, object], iterations: int) -> Profile:
        return self.device.profile(*self._data(inputs), iterations)

    def _sized(self, inputs: Mapping[str, object]) -> tuple[Values, Sequence[Tensor]]:
        """The values that the inputs' shapes give the symbols, and the inputs at those values."""
        tensors = self.executable.inputs
        if self._inputs.are_fixed:
            return {}, tensors
        check_names(tensors, inputs)
        return self._inputs.solve([tuple(np.shape(inputs[x.name])) for x in tensors])  # type: ignore[call-overload]

    def _data(self, inputs: Mapping[str, object]) -> tuple[list[Array], Values]:
        values, tensors = self._sized(inputs)
        return list(map(buffers.laid_out, check_arguments(tensors, inputs), tensors)), values
