"""Keeps frees, unloads and destroys out of Nibble's stream captures.

A finaliser runs on whichever thread collects garbage, between any two lines of Python. A free in the middle of a
capture invalidates it, so a release that comes then is queued, and done when the capture ends.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

_pending: deque[Callable[[], None]] = deque()
_busy = Lock()
"""A lock held during a capture or a release. A finaliser never waits for it, as its own thread may be the holder."""


def release(action: Callable[[], None]) -> None:
    """Calls `action` now, or as soon as no capture is open. It must not raise, as it may run on another thread."""
    _pending.append(action)
    _drain()


@contextmanager
def deferred() -> Iterator[None]:
    """Holds back every thread's releases until the block ends. Such blocks take turns."""
    try:
        with _busy:
            yield
    finally:
        _drain()


def _drain() -> None:
    """Runs the queued releases. Each holder checks the queue again after unlocking, so none is left behind."""
    while _pending and _busy.acquire(blocking=False):
        try:
            if _pending:
                _pending.popleft()()
        finally:
            _busy.release()
