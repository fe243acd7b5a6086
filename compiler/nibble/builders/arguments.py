"""The types of a builder's attributes, and the checks that it makes of its arguments."""

from collections.abc import Callable, Sequence
from inspect import Signature, isclass, signature
from typing import Annotated, Any

from nibble.graph import Value
from nibble.graph.shape import LengthsDiffer, paired
from nibble_runtime.errors import Error
from nibble_runtime.sizes import Condition, assume, is_fixed

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Strings = tuple[str, ...]

Count = Annotated[int, "a length"]
Lens = Annotated[Ints, "lengths"]
Offsets = Annotated[Ints, "positions, which may be negative"]
"""Unlike an `int` or `Ints`, these three may be symbolic."""

Computed = Annotated[Value, "integers"]
"""Integers that stay in the graph, for a builder that measures them in its own way. They may come as an attribute."""

LensPattern = tuple[int | str, ...]
"""The lengths that a tensor must have: a number for an exact length, and a word for any length."""


class AttributeGroup:
    """A keyword-only dataclass of attributes that several operators share. A builder takes it as one keyword."""


def spread_groups(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, taking the fields of each `AttributeGroup` in its signature as keywords of their own."""
    annotations = getattr(function, "__annotations__", {})
    groups = {name: kind for name, kind in annotations.items() if isclass(kind) and issubclass(kind, AttributeGroup)}
    if not groups:
        return function
    own = signature(function).parameters
    members = {name: signature(groups[name]).parameters if name in groups else {name: own[name]} for name in own}

    def call(*inputs: Any, **keywords: Any) -> Any:
        for name, group in groups.items():
            keywords[name] = group(**{member: keywords.pop(member) for member in members[name] if member in keywords})
        return function(*inputs, **keywords)

    call.__signature__ = Signature([x for listed in members.values() for x in listed.values()])  # type: ignore[attr-defined]
    return call


def require(condition: object, rule: str) -> None:
    """Raises `Error` unless `condition` holds. The front end adds the file and the operator to the message.

    A comparison of symbolic lengths is assumed, and a run checks it.
    """
    if not (assume(condition) if isinstance(condition, Condition) else condition):
        raise Error(rule)


def require_equal(lens: Sequence[int], others: Sequence[int], rule: str) -> None:
    """As `require`, for lengths that must be equal. The importer unifies those that are symbolic."""
    if tuple(lens) != tuple(others):
        raise LengthsDiffer(rule, paired(lens, others))


def fits(x: Value, pattern: LensPattern) -> bool:
    return x.rank == len(pattern) and all(isinstance(p, str) or p == n for p, n in zip(pattern, x.lens, strict=True))


def require_lens(name: str, x: Value | None, *patterns: LensPattern) -> None:
    """Refuses an input that is given and fits none of `patterns`."""
    if x is not None and not any(fits(x, pattern) for pattern in patterns):
        wanted = " or ".join(dict.fromkeys(f"[{', '.join(map(str, pattern))}]" for pattern in patterns))
        misfits = [pairs for pattern in patterns if (pairs := _misfits(x, pattern))]
        closest = min(misfits, key=len, default=())
        raise LengthsDiffer(f"{name} must have lengths {wanted}, not {list(x.lens)}", closest)


def _misfits(x: Value, pattern: LensPattern) -> list[tuple[int, int]]:
    """The lengths that would have to be equal for `x` to fit, or nothing if it cannot."""
    pairs = [(n, p) for n, p in zip(x.lens, pattern, strict=False) if not isinstance(p, str) and n != p]
    return pairs if x.rank == len(pattern) and not any(is_fixed(*pair) for pair in pairs) else []


def as_tensor(item: object) -> Value:
    if not isinstance(item, Value):
        raise Error(f"a tensor is needed, not {'a sequence' if item else 'an empty optional'}")
    return item
