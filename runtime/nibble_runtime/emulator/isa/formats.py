"""The element types that matrix, dot-product and conversion instructions pack into registers."""

from functools import cache

import ml_dtypes
import numpy as np

from nibble_runtime.emulator.access import Array
from nibble_runtime.emulator.isa.decoder import MachineInst
from nibble_runtime.emulator.isa.operands import F32, F64, U8, U32, unsigned

# The type and the width in bits of each, by its name in mnemonics.
_FORMATS = {
    "f32": (np.float32, 32),
    "f16": (np.float16, 16),
    "bf16": (ml_dtypes.bfloat16, 16),
    "fp8": (ml_dtypes.float8_e4m3fn, 8),
    "bf8": (ml_dtypes.float8_e5m2, 8),
    "fp8_fnuz": (ml_dtypes.float8_e4m3fnuz, 8),
    "bf8_fnuz": (ml_dtypes.float8_e5m2fnuz, 8),
    "fp6": (ml_dtypes.float6_e2m3fn, 6),
    "bf6": (ml_dtypes.float6_e3m2fn, 6),
    "fp4": (ml_dtypes.float4_e2m1fn, 4),
    "i32": (np.int32, 32),
    "i16": (np.int16, 16),
    "u16": (np.uint16, 16),
    "i8": (np.int8, 8),
    "u8": (np.uint8, 8),
    "i4": (ml_dtypes.int4, 4),
    "u4": (ml_dtypes.uint4, 4),
}
# 2^(s - 127) for each E8M0 byte s.
SCALES = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)


def resolve(inst: MachineInst, name: str, source: int = 0) -> str:
    """Resolves a source's format name: 8-bit floats depend on the chip, and `iu` on the source's neg bit."""
    if name.startswith("iu"):
        return ("i" if inst.bit("neg", source) else "u") + name[2:]
    return f"{name}_fnuz" if name in ("fp8", "bf8") and inst.chip.fnuz else name


def width(name: str) -> int:
    return _FORMATS[name][1]


def decode(name: str, registers: Array) -> Array:
    """Decodes registers (count, waves, lanes) to f64 elements (waves, lanes, element), the lowest bits first."""
    dtype, bits = _FORMATS[name]
    data = np.ascontiguousarray(registers.transpose(1, 2, 0)).view(U8)
    if bits == 32:
        return data.view(dtype).astype(F64)
    if bits == 4:
        return _nibble_pairs(name).take(data, axis=0).reshape(*data.shape[:2], -1)
    if bits == 6:
        digits = np.unpackbits(data, axis=-1, bitorder="little").reshape(*data.shape[:2], -1, bits)
        return values(name).take(np.packbits(digits, axis=-1, bitorder="little")[..., 0])
    return values(name).take(data.view(f"u{bits // 8}"))


def flushed(name: str, numbers: Array) -> Array:
    """Flushes the decoded `numbers` that are subnormal in the float type `name` to zeros of the same sign."""
    return np.where(np.abs(numbers) < float(ml_dtypes.finfo(_FORMATS[name][0]).smallest_normal), numbers * 0, numbers)


def encode(name: str, numbers: Array) -> Array:
    """The bits of `numbers`, rounded to nearest even. Overflow saturates only in types without a NaN."""
    dtype = np.dtype(_FORMATS[name][0])
    numbers = numbers.astype(np.int64) if dtype.kind == "i" else numbers.astype(F32)
    return numbers.astype(dtype, copy=False).view(unsigned(dtype)).astype(U32, copy=False)


@cache
def values(name: str) -> Array:
    """The value of every code of a type of at most 16 bits."""
    dtype, bits = _FORMATS[name]
    return np.arange(1 << bits).astype(unsigned(np.dtype(dtype))).view(dtype).astype(F64)


@cache
def _nibble_pairs(name: str) -> Array:
    byte = np.arange(256)
    return values(name)[np.stack([byte & 15, byte >> 4], axis=1)]
