"""The CUDA driver API, in a GPU's primary context, which PyTorch and others share."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p, pointer
from functools import cache, lru_cache

from nibble_runtime import buffers
from nibble_runtime.devices.device import InstalledGpu, NotInstalled
from nibble_runtime.devices.gpu import KernelArgument, Work
from nibble_runtime.devices.streams import StreamDriver, argument_pointers
from nibble_runtime.errors import Error, InternalError
from nibble_runtime.executable import TENSOR_MAP_BYTES, Kernel, Platform, TensorMap

_INTEGRATED, _COMPUTE_CAPABILITY = 18, (75, 76)
_MAX_DYNAMIC_SHARED_SIZE = 8
_PROGRAMMATIC_SERIALIZATION = 6
_NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _FILL_ZERO = 0, 3, 2, 0

_NAMES = {
    "Malloc": "MemAlloc_v2",
    "Free": "MemFree_v2",
    "StreamCreateWithFlags": "StreamCreate",
    "EventCreateWithFlags": "EventCreate",
    **{name: f"{name}_v2" for name in ("MemcpyHtoDAsync", "MemcpyDtoHAsync", "MemcpyDtoDAsync", "StreamBeginCapture")},
    **{name: f"{name}_v2" for name in ("StreamDestroy", "EventDestroy")},
}
"""CUDA's names for the calls that differ from HIP's by more than the prefix."""

_MACHINE_FAULTS = {2, 3, 34, 35, 46, 100, 101, 222, 802, 803, 804}
"""Statuses that are the machine's doing and not ours: out of memory, no device, a driver too old, and the like."""


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", c_uint),
    )


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NotInstalled("the CUDA driver (libcuda.so.1) is not installed") from None


def _call(name: str, *arguments: object) -> None:
    """Calls the driver, and raises unless that succeeds. Plain integers go as C's `int`."""
    if status := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        message = f"CUDA's {name} failed with status {status}: {(text.value or b'unknown').decode()}"
        raise Error(message) if status in _MACHINE_FAULTS else InternalError(message)


def _integer(name: str, *arguments: object) -> int:
    """Calls the driver, and returns the integer that it writes through its first argument."""
    value = c_int()
    _call(name, byref(value), *arguments)
    return value.value


def installed_gpus() -> list[InstalledGpu]:
    _call("cuInit", 0)
    return list(map(_describe, range(_integer("cuDeviceGetCount"))))


def _describe(number: int) -> InstalledGpu:
    device = _integer("cuDeviceGet", number)
    integrated, major, minor = (
        _integer("cuDeviceGetAttribute", x, device) for x in (_INTEGRATED, *_COMPUTE_CAPABILITY)
    )
    return InstalledGpu(Platform.NVIDIA, number, f"sm_{major}{minor}", bool(integrated))


@cache
def _context(number: int) -> c_void_p:
    """Retains a GPU's primary context. It is never released, as starting one again takes a good part of a second."""
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _integer("cuDeviceGet", number))
    return context


class Cuda(StreamDriver):
    def _call(self, name: str, *arguments: object) -> None:
        _call(f"cu{_NAMES.get(name, name)}", *arguments)

    def _release(self, name: str, argument: object) -> None:
        _library()[f"cu{_NAMES.get(name, name)}"](argument)

    @contextmanager
    def _selected(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", _context(self.gpu.number))
        try:
            yield
        finally:
            _library().cuCtxPopCurrent_v2(byref(c_void_p()))

    def load(self, kernel: Kernel) -> int:
        function = super().load(kernel)
        _call("cuFuncSetAttribute", c_void_p(function), _MAX_DYNAMIC_SHARED_SIZE, kernel.shared)
        return function

    def launch(self, function: int, kernel: Kernel, arguments: Sequence[KernelArgument]) -> Work:
        pointers, handle = argument_pointers(arguments), c_void_p(function)
        shape = kernel.grid, kernel.block, kernel.shared
        return lambda stream: _call("cuLaunchKernelEx", _configuration(*shape, stream.value), handle, pointers, None)

    def encode_maps(self, kernel: Kernel, arguments: Sequence[int]) -> bytes:
        return b"".join([_encoded(map, arguments[map.argument]) for map in kernel.maps])


@lru_cache(maxsize=1 << 10)
def _configuration(grid: int, block: int, shared: int, stream: int | None) -> object:
    early = _Attribute(_PROGRAMMATIC_SERIALIZATION, (1,))  # Every kernel waits by itself for the one before.
    return pointer(_Launch((grid, 1, 1), (block, 1, 1), shared, stream, pointer(early), 1))


@lru_cache(maxsize=1 << 12)
def _encoded(map: TensorMap, address: int) -> bytes:
    """A tensor map as TMA reads it. Layers share their slots, and weights have the same map at every size."""
    encoded, rank, (size, *strides) = buffers.allocate(TENSOR_MAP_BYTES), len(map.lens), map.strides
    _call(
        "cuTensorMapEncodeTiled",
        c_void_p(encoded.ctypes.data),
        size.bit_length() - 1,  # The types of 1, 2 and 4 unsigned bytes are numbered 0, 1 and 2.
        rank,
        c_void_p(address + map.start),
        *((c_uint64 * rank)(*map.lens), (c_uint64 * rank)(*strides)),
        *((c_uint * rank)(*map.box), (c_uint * rank)(*[1] * rank)),
        *(_NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _FILL_ZERO),
    )
    return encoded.tobytes()
