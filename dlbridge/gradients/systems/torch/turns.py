"""What is global in PyTorch, and so has to be shared among the threads that run wrapped functions.

XLA runs callbacks side by side, while PyTorch has one generator, and a module one set of weights.
So functions take turns.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

import torch

from dlbridge.gradients.imports import is_imported


class _Turn(threading.local):
    lock = threading.Lock()
    held = False

    def __enter__(self) -> None:
        self.lock.acquire()
        self.held = True

    def __exit__(self, *error: object) -> None:
        self.held = False
        self.lock.release()


_turn = _Turn()


def taken() -> AbstractContextManager[None]:
    return nullcontext() if _turn.held else _turn


def given_up() -> AbstractContextManager[None]:
    """Around a call to another framework, which may call PyTorch back from another thread."""
    return _pause() if _turn.held else nullcontext()


@contextmanager
def _pause() -> Iterator[None]:
    _turn.__exit__()
    try:
        yield
    finally:
        _turn.__enter__()


class _Uncompiled:
    """Sets `torch.compile` aside. Compiled code has first derivatives in reverse mode only, and
    Dynamo gives up for good on a function that it first meets under a dispatch mode.

    The stance is one for all threads, so the first to come sets it and the last puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, ExitStack()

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
