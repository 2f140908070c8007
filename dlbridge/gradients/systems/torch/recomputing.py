"""Backward passes that run part of the function again, as `torch.utils.checkpoint` does.

The weights, buffers and modes of a wrapped call are in place only while it runs. Whoever puts one
in place therefore registers a `Setup` that does so again around the backward pass.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint as checkpoints

from dlbridge.gradients.systems.self_tests import missing
from dlbridge.gradients.systems.torch import private, turns

_FRAME = private.CheckpointFrame

Setup = Callable[[Callable[[], Any]], Any]
"""Calls a function with some state in place, and gives its result."""


class _Thread(threading.local):
    recordings: tuple[list[Setup], ...] = ()
    """One for each graph that is being recorded. Higher derivatives nest them."""
    setups: tuple[Setup, ...] = ()
    """Those that are in force now."""
    present: Callable[[], Setup] | None = None
    """Set while checkpoints are intercepted."""


_thread = _Thread()


class Recording:
    """Collects the setups that are registered in a block."""

    def __init__(self, *, nested: bool = True) -> None:
        self.setups: list[Setup] = []
        self._nested = nested

    def __enter__(self) -> Recording:
        self._outer = recordings, _ = _thread.recordings, _thread.setups
        if self._nested:
            _thread.recordings = (*recordings, self.setups)
        else:
            _thread.recordings = _thread.setups = ()
        return self

    def __exit__(self, *error: object) -> None:
        _thread.recordings, _thread.setups = self._outer


def register(setup: Setup, *, outermost: bool = False) -> None:
    for setups in _thread.recordings:
        setups.insert(0 if outermost else len(setups), setup)


def run_backward(setups: Sequence[Setup], backward: Callable[[], Any]) -> Any:
    for setup in reversed(setups):
        backward = partial(setup, backward)
    with turns.taken():
        return backward()


class Intercepted:
    """Changes this thread's checkpoints in two ways, since PyTorch has a switch for neither.

    One with `use_reentrant=True` becomes one of the other kind. The reentrant kind refuses
    `autograd.grad`. It also gives the weights in its block no gradient unless an input of the block
    wants one, and here that depends on what the caller asks for.

    And each runs its block again inside the setups that are in force. So it finds its own weights
    even if the backward pass is not ours, or covers two calls of one module. The innermost is the
    one that `present` gave as the block began, since the call may have updated a buffer by then.

    The two entry points are replaced only while some thread is in such a block, which takes a turn.
    """

    _users = 0

    def __init__(self, present: Callable[[], Setup]) -> None:
        self._present = present

    def __enter__(self) -> None:
        self._before, _thread.present = _thread.present, self._present
        Intercepted._users += 1
        if Intercepted._users == 1:
            checkpoints.CheckpointFunction.apply = _reentrant
            if _FRAME is not None:
                checkpoints._CheckpointFrame = _frame

    def __exit__(self, *error: object) -> None:
        _thread.present = self._before
        Intercepted._users -= 1
        if not Intercepted._users:
            del checkpoints.CheckpointFunction.apply
            if _FRAME is not None:
                checkpoints._CheckpointFrame = _FRAME


def _reentrant(*arguments: Any) -> Any:
    if _thread.present is None:
        kind = checkpoints.CheckpointFunction
        return super(kind, kind).apply(*arguments)
    if not private.KNOWS_REENTRANT:
        raise missing("use a checkpoint with use_reentrant=True", torch, "CheckpointFunction")
    function, preserve, *args = arguments
    return checkpoints.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve)


def _frame(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (present := _thread.present) is None:
        return _FRAME(function, *args, **kwargs)
    setups = (*_thread.setups, present())

    def again(*args: Any, **kwargs: Any) -> Any:
        with turns.taken(), Intercepted(present):  # the block may hold further checkpoints
            return run_backward(setups, partial(function, *args, **kwargs))

    return _FRAME(again, *args, **kwargs)


@contextmanager
def repeating(setup: Setup, present: Callable[[], Setup]) -> Iterator[None]:
    """Whatever the backward pass runs again of this block, it runs inside `setup`."""
    register(setup)
    outer = _thread.setups
    _thread.setups = (*outer, setup)
    try:
        with turns.taken(), Intercepted(present), _refused() if _FRAME is None else nullcontext():
            yield
    finally:
        _thread.setups = outer


def _refused() -> AbstractContextManager[None]:
    if _thread.recordings or not torch.is_grad_enabled():
        return nullcontext()
    feature = "use checkpoints in a module that as_function has made for PyTorch"
    error = missing(feature, torch, "_CheckpointFrame")
    refusal: AbstractContextManager[None] = torch.autograd.graph.disable_saved_tensors_hooks(
        str(error)
    )
    return refusal
