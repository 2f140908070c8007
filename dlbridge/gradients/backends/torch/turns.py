"""What is global in PyTorch, and so has to be shared among the threads that run wrapped functions.

XLA runs callbacks side by side, while PyTorch has one generator. So functions take turns.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from dlbridge.eager.locks import new_lock
from dlbridge.imports import is_imported

_turn: Any = new_lock()


def taken() -> AbstractContextManager[Any]:
    return _turn  # type: ignore[no-any-return]


def given_up() -> AbstractContextManager[None]:
    """Around a call to another framework, which may call PyTorch back from another thread."""
    return _pause() if _turn._is_owned() else nullcontext()


@contextmanager
def _pause() -> Iterator[None]:
    depth = _turn._release_save()  # as `threading.Condition.wait` does
    try:
        yield
    finally:
        _turn._acquire_restore(depth)


class _Uncompiled:
    """Sets `torch.compile` aside. Compiled code has first derivatives in reverse mode only, and
    Dynamo gives up for good on a function that it first meets under a dispatch mode.

    The stance is one for all threads, so the first to come sets it and the last puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._stance = new_lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users and is_imported("torch._dynamo"):
                with suppress(RuntimeError):  # refused inside compiled code
                    self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


uncompiled = _Uncompiled()
