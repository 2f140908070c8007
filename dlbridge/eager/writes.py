"""Telling those who hold on to memory, such as tapes and executors, that it is about to change."""

from __future__ import annotations

import threading
import weakref
from typing import Protocol

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.bridge import writing
from dlbridge.eager.errors import describe
from dlbridge.eager.specs import wait_for_memory
from dlbridge.errors import ReadOnlyError


class Watcher(Protocol):
    def before_write(self, target: Tensor) -> None: ...


_watchers: set[weakref.ref[Watcher]] = set()
_lock = threading.RLock()


def _forget(reference: weakref.ref[Watcher]) -> None:
    with _lock:
        _watchers.discard(reference)


def watch(watcher: Watcher) -> None:
    """From now on, and for as long as it lives, `watcher` hears of writes on every thread."""
    with _lock:
        _watchers.add(weakref.ref(watcher, _forget))


def is_watched() -> bool:
    return bool(_watchers)


def notify(target: Tensor) -> None:
    if _watchers and target.size:
        with _lock:
            references = _watchers.copy()
        for reference in references:
            if (watcher := reference()) is not None:
                watcher.before_write(target)


def prepare(target: Tensor) -> None:
    """Returns when `target` may be written to."""
    wait_for_memory(target)
    if target.readonly:
        raise ReadOnlyError(
            f"cannot write to {describe(target)}: it is read-only, immutable or a broadcast view. "
            "Write to a copy: xp.asarray(x, copy=True)."
        )
    notify(target)
    if target.device.type == "cuda_host":
        _capsule.wait_for(target)  # a transfer may still be reading it


writing.listeners.append(notify)
