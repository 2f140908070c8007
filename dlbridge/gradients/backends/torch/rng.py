"""PyTorch's global generator, which a replay or a seeded run borrows and then puts back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from dlbridge import _capsule, dtypes
from dlbridge._capsule import to_alias as to
from dlbridge.gradients.backends.torch import internals

_BYTE = dtypes.BY_NAME["uint8"]._key
HAS_CUDA = bool(torch.version.cuda or torch.version.hip)
_CPU_BYTES = torch.get_rng_state().numel()
STATE_BYTES = _CPU_BYTES + (17 if HAS_CUDA else 0)
"""For CUDA a seed and an offset, which may both be 0, and a byte that says whether they are set."""


def get_state() -> bytes:
    with untransformed():
        state: bytes = torch.default_generator.get_state().numpy().tobytes()
        if HAS_CUDA and torch.cuda.is_initialized():
            state += torch.cuda.get_rng_state().numpy().tobytes() + b"\1"
    return state.ljust(STATE_BYTES, b"\0")


def set_state(state: bytes) -> None:
    with untransformed():
        torch.default_generator.set_state(as_tensor(state[:_CPU_BYTES]))
        if HAS_CUDA and state[-1]:
            torch.cuda.set_rng_state(as_tensor(state[_CPU_BYTES:-1]))


def untransformed() -> AbstractContextManager[None]:
    return internals.outside_transforms() if internals.in_transform() else nullcontext()


def as_tensor(data: bytes, size: int = 0) -> Any:
    """Filled up to `size` with zeros."""
    tensor = _capsule.empty((size or len(data),), _BYTE)  # aligned for any framework
    _capsule.as_ndarray(tensor).data[:] = data.ljust(size, b"\0")
    return to(tensor, "torch")


@contextmanager
def borrowed(start: bytes | None = None) -> Iterator[bytes]:
    """Gives the state that it will put back."""
    before = get_state()
    try:
        if start is not None:
            set_state(start)
        yield before
    finally:
        set_state(before)


def seed(number: int) -> None:
    torch.default_generator.manual_seed(number)  # torch.manual_seed would set every device
    if HAS_CUDA and torch.cuda.is_initialized():
        torch.cuda.manual_seed(number)
