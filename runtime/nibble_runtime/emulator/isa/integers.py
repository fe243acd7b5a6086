"""Bit manipulations that NumPy lacks."""

import numpy as np

from nibble_runtime.emulator.access import Array
from nibble_runtime.emulator.isa.operands import U8, U32, U64, join, unsigned

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], U8)


def width(a: Array) -> int:
    return a.itemsize * 8


def shift_left(a: Array, count: Array) -> Array:
    return a << (count & width(a) - 1).astype(a.dtype)


def shift_right(a: Array, count: Array) -> Array:
    """Shifts right, arithmetically if `a` is signed."""
    return a >> (count & width(a) - 1).astype(a.dtype)


def multiply_high(a: Array, b: Array) -> Array:
    return a.astype(f"{a.dtype.kind}8") * b >> 32


def low24(a: Array) -> Array:
    """The low 24 bits, extended as the type's sign asks."""
    return a << 8 >> 8


def extract(a: Array, offset: Array, count: Array) -> Array:
    """Extracts `count` bits from `offset` on, extended as the type's sign asks."""
    spare = (width(a) - np.minimum(count, width(a))).astype(a.dtype)
    return np.where(count == 0, 0, shift_right(a, offset) << spare >> spare)


def reverse(a: Array) -> Array:
    return _REVERSED_BYTES[np.ascontiguousarray(a).view(U8)].view(a.dtype).byteswap()


def trailing_zeros(a: Array) -> Array:
    """Counts trailing zero bits, and gives -1 for zero."""
    return np.where(a == 0, -1, np.bitwise_count(~a & a - 1).astype(np.int32))


def leading_zeros(a: Array) -> Array:
    return trailing_zeros(reverse(a))


def leading_signs(a: Array) -> Array:
    return leading_zeros((a ^ a >> width(a) - 1).view(unsigned(a.dtype)))


def median(a: Array, b: Array, c: Array) -> Array:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def add_with_carry(a: Array, b: Array, carry: Array | int = 0) -> tuple[Array, Array]:
    total = a.astype(U64) + b + carry
    return total, total > 0xFFFFFFFF


def subtract_with_borrow(a: Array, b: Array, borrow: Array | int = 0) -> tuple[Array, Array]:
    difference = a.astype(np.int64) - b - borrow
    return difference, difference < 0


def with_overflow(exact: Array) -> tuple[Array, Array]:
    """Pairs a 64-bit result with whether it overflows i32."""
    return exact, exact != exact.astype(np.int32)


def multiply_add_wide(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """Computes 32 × 32 + 64 bits, and the 65th bit of the result."""
    product = a.astype(c.dtype) * b
    total = product + c
    carry = total.view(U64) < product.view(U64)
    return total, carry ^ (product < 0) ^ (c < 0)


def permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Permutes bytes: selectors 0 to 7 pick a byte, 8 to 11 spread a 16-bit part's sign, 12 is 0 and the rest 0xFF."""
    pool, result = join(low, high), np.zeros((1, 1), U32)
    for shift in range(0, 32, 8):
        selector = selectors >> shift & 0xFF
        byte = pool >> selector * 8 & 0xFF
        if (selector >= 8).any():
            sign = (pool >> (selector & 3) * 16 + 15 & 1) * 0xFF
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, (selector > 12) * np.uint64(0xFF)))
        result = result | byte.astype(U32) << shift
    return result


def truth_table(table: int, a: Array, b: Array, c: Array) -> Array:
    """Looks up bit `4a + 2b + c` of `table`, at each bit position."""
    result = np.zeros((1, 1), a.dtype)
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def pack(low: Array, high: Array) -> Array:
    """Packs the bits of two 16-bit values into a word."""
    return high.view(np.uint16).astype(U32) << 16 | low.view(np.uint16)
