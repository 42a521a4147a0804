"""Making `os.fork` wait for work that a child could not finish, or do again.

An import in progress holds a lock, as do libclang and parts of the standard library, and a child
would keep the pipes of a tool open. Each side announces itself and then looks for the other.
"""

# This and `logging`, which it imports, each take a lock before a fork, and the work needs both
# locks. Handlers that were registered earlier run later, so they take them once the wait is over.
import concurrent.futures.thread  # noqa: F401
import contextlib
import os
import time
from collections.abc import Iterator
from threading import get_native_id

_POLL_INTERVAL = 0.001
_TIMEOUT = 120
"""Seconds. Another of the host's handlers may hold a lock that the work has come to need."""

# Real threads, as a greenlet cannot wait here for another on its own thread.
_workers: list[int] = []
_forkers: list[int] = []


@contextlib.contextmanager
def postponing_forks() -> Iterator[None]:
    """No other thread forks during the block, which should run none of the host's code."""
    me = get_native_id()
    is_nested = me in _workers or me in _forkers
    _workers.append(me)
    try:
        while _forkers and not is_nested:
            _workers.remove(me)
            try:
                time.sleep(_POLL_INTERVAL)
            finally:
                _workers.append(me)
        yield
    finally:
        with contextlib.suppress(ValueError):  # in a child, the list starts empty
            _workers.remove(me)


def _before() -> None:
    me, deadline = get_native_id(), time.monotonic() + _TIMEOUT
    _forkers.append(me)
    # A worker forks only to start a tool, and two of them would wait for each other.
    while _workers and me not in _workers and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)


def _in_parent() -> None:
    with contextlib.suppress(ValueError):  # this module was imported during the fork
        _forkers.remove(get_native_id())


def _in_child() -> None:
    _workers.clear()
    _forkers.clear()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
