"""Running a checkpoint with `use_reentrant=True` as one of the other kind.

The reentrant kind refuses `autograd.grad`. It also gives the weights in its block no gradient
unless an input of the block wants one, and here that depends on what the caller asks for. PyTorch
has no switch, so its entry point is replaced while a wrapped function runs, and for that thread.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
import torch.utils.checkpoint as checkpoints

from dlbridge.eager.locks import new_lock
from dlbridge.gradients.backends.self_tests import missing
from dlbridge.gradients.backends.torch import internals


class _Converted(threading.local):
    depth = 0
    _lock, _users = new_lock(), 0

    def __enter__(self) -> None:
        self.depth += 1
        with self._lock:
            _Converted._users += 1
            if self._users == 1:
                checkpoints.CheckpointFunction.apply = _reentrant

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        with self._lock:
            _Converted._users -= 1
            if not self._users:
                del checkpoints.CheckpointFunction.apply


converted = _Converted()


def _reentrant(*arguments: Any) -> Any:
    if not converted.depth:
        kind = checkpoints.CheckpointFunction
        return super(kind, kind).apply(*arguments)
    if not internals.KNOWS_REENTRANT:
        raise missing("use a checkpoint with use_reentrant=True", torch, "CheckpointFunction")
    function, preserve, *args = arguments

    def block(*args: Any) -> Any:
        with converted:  # also when it is run again, since it may hold further checkpoints
            return function(*args)

    return checkpoints.checkpoint(block, *args, use_reentrant=False, preserve_rng_state=preserve)
