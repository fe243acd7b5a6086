"""Element types, under MIGraphX's names and numbers."""

from enum import Enum
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nibble_runtime.errors import Error

Array = NDArray[Any]


class ElementType(Enum):
    """What one element of a tensor holds. The value is MIGraphX's number for the type."""

    spelling: str
    dtype_name: str

    BOOL = 0, "bool", "bool"
    F16 = 1, "half", "float16"
    F32 = 2, "float", "float32"
    F64 = 3, "double", "float64"
    U8 = 4, "uint8", "uint8"
    I8 = 5, "int8", "int8"
    U16 = 6, "uint16", "uint16"
    I16 = 7, "int16", "int16"
    I32 = 8, "int32", "int32"
    I64 = 9, "int64", "int64"
    U32 = 10, "uint32", "uint32"
    U64 = 11, "uint64", "uint64"
    E4M3FNUZ = 12, "fp8e4m3fnuz", "float8_e4m3fnuz"
    E4M3FN = 13, "fp8e4m3fn", "float8_e4m3fn"
    E5M2 = 14, "fp8e5m2", "float8_e5m2"
    BF16 = 15, "bf16", "bfloat16"
    E5M2FNUZ = 16, "fp8e5m2fnuz", "float8_e5m2fnuz"
    FP4X2 = 18, "fp4x2", "uint8"  # One byte of two E2M1 numbers, the first in the low nibble.
    E8M0 = 64, "fp8e8m0", "float8_e8m0fnu"  # Ours, so numbered well clear of MIGraphX's.

    def __new__(cls, number: int, spelling: str = "", dtype_name: str = "") -> Self:
        member = object.__new__(cls)
        member._value_ = number
        member.spelling = f"{spelling}_type"
        member.dtype_name = dtype_name
        return member

    def __str__(self) -> str:
        return self.spelling

    @classmethod
    def parse(cls, name: "str | int | ElementType") -> "ElementType":
        """The type with this number or name: `half_type`, `half`, `int8_t` or NumPy's `float16`."""
        for member in cls:
            stem = member.spelling.removesuffix("_type")
            if name in (member, member.value, member.spelling, stem, f"{stem}_t", member.dtype_name):
                return member
        raise Error(f"unknown element type {name!r}; the types are {', '.join(map(str, cls))}")

    @classmethod
    def of(cls, array: Array) -> "ElementType":
        """The type of an array's elements. Bytes are `U8`, never `FP4X2`."""
        return cls.parse(array.dtype.name)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type. `ml_dtypes` is imported lazily: that can take longer than loading and running a model."""
        if self.dtype_name.startswith(("float8", "bfloat")):
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, self.dtype_name))
        return np.dtype(self.dtype_name)

    @property
    def size(self) -> int:
        """Bytes in one element."""
        return self.dtype.itemsize

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu" and self is not ElementType.FP4X2

    @property
    def is_unsigned(self) -> bool:
        return self.dtype.kind in "ub" and self is not ElementType.FP4X2

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "iub"

    @property
    def accumulator(self) -> "ElementType":
        """The type in which elements of this one are summed or compared."""
        return (
            self
            if self.size >= 4
            else ElementType.F32
            if self.is_float or self is ElementType.FP4X2
            else ElementType.I32
        )

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        if self.is_float:
            import ml_dtypes

            return float(ml_dtypes.finfo(self.dtype).min), float(ml_dtypes.finfo(self.dtype).max)
        return (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max) if self.is_integer else (0, 1)
