"""Locks that neither a fork nor Ctrl-C can leave held.

Take one only in a `with` statement, which the interpreter enters and leaves without running a
signal handler in between. `threading.Condition` and `threading.Event` are written in Python and do
not have that property.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> AbstractContextManager[Any]:
    """A reentrant lock. In a forked child it is free, unless the thread that forked holds it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def after_fork(function: Callable[[], None]) -> None:
    """Has `function` called in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _free_abandoned() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()  # as the standard library's logging does


after_fork(_free_abandoned)
