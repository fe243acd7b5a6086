"""Tensors that stay on a GPU, taken from and handed to other libraries by DLPack."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nibble_runtime import buffers
from nibble_runtime.element_type import Array, ElementType
from nibble_runtime.errors import Error
from nibble_runtime.executable import LEAST_ALIGNMENT, Platform, Tensor

DEVICE_TYPES = {Platform.NVIDIA: 2, Platform.AMD: 10}

_TYPE_CODES = {
    ElementType.BF16: 4,
    ElementType.BOOL: 6,
    ElementType.E4M3FN: 10,
    ElementType.E4M3FNUZ: 11,
    ElementType.E5M2: 12,
    ElementType.E5M2FNUZ: 13,
    ElementType.E8M0: 14,
}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("lens", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(POINTER(_DLTensor), py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(type: ElementType) -> int:
    return _TYPE_CODES[type] if type in _TYPE_CODES else "iuf".index(type.dtype.kind)


def is_on_gpu(given: Any) -> bool:
    return hasattr(given, "__dlpack_device__") and given.__dlpack_device__()[0] in DEVICE_TYPES.values()


def gpu_of(given: Any) -> tuple[Platform, int]:
    """The vendor and the number of the GPU that holds `given`."""
    kind, number = given.__dlpack_device__()
    return next(platform for platform, code in DEVICE_TYPES.items() if code == kind), int(number)


def address_of(given: Any, tensor: Tensor, platform: Platform, stream: int, number: int = 0) -> int:
    """The address of `given` on GPU `number`, checked against `tensor`. Its library makes `stream` wait for it."""
    label, wanted = f"input {tensor.name!r}", f"{platform.name} GPU {number}"
    if not is_on_gpu(given):
        raise Error(f"{label} must be a DLPack tensor on {wanted}, as one input that is on a GPU needs all to be")
    if (there := gpu_of(given)) != (platform, number):
        advice = "move it, or name its GPU with `device` or NIBBLE_DEVICE"
        raise Error(f"{label} is on {there[0].name} GPU {there[1]}, and the program is on {wanted}; {advice}")
    try:
        capsule = given.__dlpack__(stream=stream or int(platform is Platform.NVIDIA))  # CUDA's default stream is 1.
    except (BufferError, RuntimeError) as error:
        raise Error(f"{label} cannot be shared: {error}") from None
    found = _capsule_pointer(capsule, b"dltensor").contents
    lens, address = tuple(found.lens[: found.rank]), (found.data or 0) + found.offset
    if (found.code, found.bits, found.lanes) != (_type_code(tensor.type), 8 * tensor.type.size, 1):
        raise Error(f"{label} must hold {tensor.type.dtype.name}, not {getattr(given, 'dtype', 'another type')}")
    if lens != tensor.lens:
        raise Error(f"{label} must have shape {list(tensor.lens)}, not {list(lens)}")
    strides = found.strides[: found.rank] if found.strides else [int(np.prod(lens[i + 1 :])) for i in range(len(lens))]
    if all(lens) and any(n > 1 and a != b for n, a, b in zip(lens, strides, tensor.strides, strict=True)):
        raise Error(f"{label} must have strides {list(tensor.strides)}, not {strides}; make it contiguous")
    if address % LEAST_ALIGNMENT:
        raise Error(f"{label} must start on a multiple of {LEAST_ALIGNMENT} bytes; make a copy of it")
    return address


@dataclass(frozen=True, eq=False)
class GpuArray:
    """An output in the GPU's memory. `from_dlpack` of any library shares it, and `numpy.asarray` copies it."""

    _tensor: Tensor
    _platform: Platform
    _address: int
    _make_wait: Callable[[int], None]
    """A function that makes a stream wait until the contents are there."""
    _download: Callable[[int, Array], None]
    _number: int = 0
    """The number of the GPU."""

    def data_ptr(self) -> int:
        return self._address

    def __dlpack_device__(self) -> tuple[int, int]:
        return DEVICE_TYPES[self._platform], self._number

    def __dlpack__(self, *, stream: int | None = None, copy: bool | None = None, **versions: object) -> object:
        """Exports the array. NumPy makes the capsule and keeps the array alive; the device and type are then fixed."""
        if copy:
            raise BufferError("a GpuArray is shared, and never copied")
        if stream != -1:
            self._make_wait(stream or 0)
        tensor = self._tensor
        bytes_there = (c_uint8 * buffers.size_of(tensor)).from_address(self._address)
        bytes_there.owner = self  # type: ignore[attr-defined]
        view = buffers.view(np.frombuffer(memoryview(bytes_there), np.uint8), tensor).view(f"u{tensor.type.size}")
        capsule = view.__dlpack__()
        described = _capsule_pointer(capsule, b"dltensor").contents
        described.device[:], described.code = self.__dlpack_device__(), _type_code(tensor.type)
        return capsule

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU reaches NumPy only as a copy")
        data = buffers.allocate(buffers.size_of(self._tensor))
        self._download(self._address, data)
        return np.asarray(buffers.view(data, self._tensor), dtype)
