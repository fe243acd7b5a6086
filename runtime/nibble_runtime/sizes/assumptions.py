"""Conditions that the bounds leave open, which the compiler relies on and a run must check."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from nibble_runtime.sizes.algebra import Condition, proved, upper_bound

_recorded: ContextVar[list[Condition] | None] = ContextVar("assumptions", default=None)


def assume(comparison: bool | Condition) -> bool:
    """Whether a comparison of lengths can hold. If it need not, it is recorded."""
    if not isinstance(comparison, Condition):
        return comparison
    if upper_bound(comparison.slack) < 0:
        return False
    if not proved(comparison) and (recorded := _recorded.get()) is not None and comparison not in recorded:
        recorded.append(comparison)
    return True


@contextmanager
def recording_assumptions() -> Iterator[list[Condition]]:
    """Gives a list that collects what is assumed inside the block."""
    recorded: list[Condition] = []
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)
