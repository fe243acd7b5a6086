"""States the lengths that a node's inputs must have."""

from nibble.graph import Value
from nibble_runtime.errors import Error

Pattern = tuple[int | str, ...]
"""A number is a length, and a word stands for any length."""


def fits(x: Value, pattern: Pattern) -> bool:
    return x.rank == len(pattern) and all(isinstance(p, str) or p == n for p, n in zip(pattern, x.lens, strict=True))


def require_lens(name: str, x: Value | None, *patterns: Pattern) -> None:
    """Refuses an input that is given and fits none of `patterns`."""
    if x is not None and not any(fits(x, pattern) for pattern in patterns):
        wanted = " or ".join(dict.fromkeys(f"[{', '.join(map(str, pattern))}]" for pattern in patterns))
        raise Error(f"{name} must have lengths {wanted}, not {list(x.lens)}")
