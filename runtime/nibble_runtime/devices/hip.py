"""AMD's HIP runtime, of ROCm 6 or later."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache

from nibble_runtime.devices import hip_library
from nibble_runtime.devices.device import InstalledGpu
from nibble_runtime.devices.gpu import KernelArgument, Work
from nibble_runtime.devices.streams import StreamDriver, argument_pointers
from nibble_runtime.errors import Error, InternalError
from nibble_runtime.executable import Kernel, Platform

_P = c_void_p
SIGNATURES: dict[str, tuple[type, ...]] = {
    "Init": (c_uint,),
    "GetDeviceCount": (_P,),
    "GetDevicePropertiesR0600": (_P, c_int),
    "GetDevice": (_P,),
    "SetDevice": (c_int,),
    "ThreadExchangeStreamCaptureMode": (_P,),
    "Malloc": (_P, c_size_t),
    "Free": (_P,),
    "MemcpyHtoDAsync": (_P, _P, c_size_t, _P),
    "MemcpyDtoHAsync": (_P, _P, c_size_t, _P),
    "MemcpyDtoDAsync": (_P, _P, c_size_t, _P),
    "ModuleLoadData": (_P, _P),
    "ModuleUnload": (_P,),
    "ModuleGetFunction": (_P, _P, _P),
    "ModuleLaunchKernel": (_P, *[c_uint] * 7, _P, _P, _P),
    "StreamCreateWithFlags": (_P, c_uint),
    "StreamDestroy": (_P,),
    "StreamSynchronize": (_P,),
    "StreamWaitEvent": (_P, _P, c_uint),
    "StreamIsCapturing": (_P, _P),
    "StreamBeginCapture": (_P, c_int),
    "StreamEndCapture": (_P, _P),
    "GraphDestroy": (_P,),
    "GraphInstantiateWithFlags": (_P, _P, c_uint64),
    "GraphExecDestroy": (_P,),
    "GraphLaunch": (_P, _P),
    "EventCreateWithFlags": (_P, c_uint),
    "EventDestroy": (_P,),
    "EventRecord": (_P, _P),
    "EventSynchronize": (_P,),
    "EventElapsedTime": (_P, _P, _P),
}
"""The arguments of every call that returns a status, by its name without `hip`."""

PROPERTIES_BYTES, INTEGRATED_OFFSET, CHIP_NAME_OFFSET = 1472, 396, 1160
"""The size of `hipDeviceProp_tR0600`, and where its `integrated` and `gcnArchName` are."""

NO_GPU = {"hipErrorNoDevice": 100, "hipErrorInvalidDevice": 101}
MACHINE_FAULTS = NO_GPU | {
    "hipErrorOutOfMemory": 2,
    "hipErrorNotInitialized": 3,
    "hipErrorInsufficientDriver": 35,
    "hipErrorNoBinaryForGpu": 209,
    "hipErrorOperatingSystem": 304,
}
"""Statuses that are the machine's doing and not ours."""


@cache
def _library() -> ctypes.CDLL:
    library = hip_library.load()
    for call, arguments in SIGNATURES.items():
        if not hasattr(library, f"hip{call}"):
            raise Error(f"{library._name} has no hip{call}; ROCm 6 or later is needed")
        getattr(library, f"hip{call}").argtypes = arguments
    library.hipGetErrorString.restype = c_char_p
    return library


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"hip{name}")(*arguments):
        reason = (_library().hipGetErrorString(status) or b"unknown").decode(errors="replace")
        message = f"hip{name} failed with status {status}: {reason}"
        if status in NO_GPU.values():
            raise Error(f"HIP is installed, but finds no AMD GPU: {message}")
        raise Error(message) if status in MACHINE_FAULTS.values() else InternalError(message)


def installed_gpus() -> list[InstalledGpu]:
    count = c_int()
    _call("Init", 0)
    _call("GetDeviceCount", byref(count))
    return list(map(_describe, range(count.value)))


def _describe(number: int) -> InstalledGpu:
    properties = (c_uint64 * (PROPERTIES_BYTES // 8))()
    _call("GetDevicePropertiesR0600", properties, number)
    chip = ctypes.string_at(ctypes.addressof(properties) + CHIP_NAME_OFFSET).decode().partition(":")[0]
    return InstalledGpu(Platform.AMD, number, chip, bool(c_int.from_buffer(properties, INTEGRATED_OFFSET).value))


class Hip(StreamDriver):
    def _call(self, name: str, *arguments: object) -> None:
        _call(name, *arguments)

    def _release(self, name: str, argument: object) -> None:
        getattr(_library(), f"hip{name}")(argument)

    @contextmanager
    def _selected(self) -> Iterator[None]:
        chosen = c_int()
        _call("GetDevice", byref(chosen))
        _call("SetDevice", self.gpu.number)
        try:
            yield
        finally:
            _call("SetDevice", chosen)

    def launch(self, function: int, kernel: Kernel, arguments: Sequence[KernelArgument]) -> Work:
        pointers, shape = argument_pointers(arguments), (kernel.grid, 1, 1, kernel.block, 1, 1)
        return lambda stream: _call("ModuleLaunchKernel", function, *shape, kernel.shared, stream, pointers, None)

    def encode_maps(self, kernel: Kernel, arguments: Sequence[int]) -> bytes:
        raise Error(f"kernel {kernel.symbol} has tensor maps, which an AMD GPU does not have")
