"""The types of a builder's attributes, and the checks that it makes of its arguments."""

from nibble.graph import Value
from nibble_runtime.errors import Error

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Strings = tuple[str, ...]

LensPattern = tuple[int | str, ...]
"""The lengths that a tensor must have: a number for an exact length, and a word for any length."""


def require(condition: object, rule: str) -> None:
    """Raises `Error` unless `condition` holds. The front end adds the file and the operator to the message."""
    if not condition:
        raise Error(rule)


def fits(x: Value, pattern: LensPattern) -> bool:
    return x.rank == len(pattern) and all(isinstance(p, str) or p == n for p, n in zip(pattern, x.lens, strict=True))


def require_lens(name: str, x: Value | None, *patterns: LensPattern) -> None:
    """Refuses an input that is given and fits none of `patterns`."""
    if x is not None and not any(fits(x, pattern) for pattern in patterns):
        wanted = " or ".join(dict.fromkeys(f"[{', '.join(map(str, pattern))}]" for pattern in patterns))
        raise Error(f"{name} must have lengths {wanted}, not {list(x.lens)}")


def as_tensor(item: object) -> Value:
    if not isinstance(item, Value):
        raise Error(f"a tensor is needed, not {'a sequence' if item else 'an empty optional'}")
    return item
