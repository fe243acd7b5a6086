"""Rounding and factoring of sizes."""

from math import isqrt


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def divisors(n: int) -> list[int]:
    """Lists every divisor of `n`, the largest first."""
    return sorted({d for small in range(1, isqrt(n) + 1) if n % small == 0 for d in (small, n // small)}, reverse=True)


def power_of_two_within(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
