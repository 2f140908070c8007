"""PyTorch's global generator, which a replay or a seeded run borrows and then puts back.

JAX may run a jitted step on another thread while its caller goes on, and nothing holds back the
caller's own draws. They would take the run's numbers, and be forgotten when the generator is put
back. That shows in the state at which the run ends.
"""

from __future__ import annotations

import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from dlbridge import _capsule, dtypes
from dlbridge._capsule import to_alias as to
from dlbridge.gradients.systems.torch import private

HAS_CUDA = bool(torch.version.cuda or torch.version.hip)
_CPU_BYTES = torch.get_rng_state().numel()
STATE_BYTES = _CPU_BYTES + (17 if HAS_CUDA else 0)
"""For CUDA a seed and an offset, which may both be 0, and a byte that says whether they are set."""

WAIT_ADVICE = (
    "JAX may run a jitted step in the background. Wait for each with jax.block_until_ready before "
    "you draw from PyTorch's generator, or draw from a torch.Generator of your own."
)


def get_state() -> bytes:
    with untransformed():
        state: bytes = torch.default_generator.get_state().numpy().tobytes()
        if HAS_CUDA and torch.cuda.is_initialized():
            state += torch.cuda.get_rng_state().numpy().tobytes() + b"\1"
    return state.ljust(STATE_BYTES, b"\0")


def set_state(state: bytes) -> None:
    torch.default_generator.set_state(as_tensor(state[:_CPU_BYTES]))
    if HAS_CUDA and state[-1]:
        torch.cuda.set_rng_state(as_tensor(state[_CPU_BYTES:-1]))


def untransformed() -> AbstractContextManager[None]:
    return private.outside_transforms() if private.in_transform() else nullcontext()


def as_tensor(data: bytes) -> Any:
    tensor = _capsule.empty((len(data),), dtypes.BY_NAME["uint8"]._key)  # aligned for any framework
    _capsule.as_ndarray(tensor)[:] = np.frombuffer(data, np.uint8)
    return to(tensor, "torch")


class Draws(NamedTuple):
    """What a first run has drawn."""

    start: bytes
    end: int
    """A checksum of the state that it left."""

    @classmethod
    def since(cls, start: bytes) -> Draws | None:
        end = get_state()
        return None if end == start else cls(start, zlib.crc32(end))

    @contextmanager
    def repeated(self, title: str) -> Iterator[None]:
        current = get_state()
        set_state(self.start)
        try:
            yield
            again = self.since(self.start)
        finally:
            set_state(current)
        if again not in (None, self):  # a lazy module draws its weights only once
            _warn_of_mixing(title)


class Seeder:
    """Seeds the runs of one function. With any seed, most functions draw equally many numbers."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._counts: set[bytes] = set()
        self._last: bytes | None = None
        self._is_shared = False
        """Whether other code has used the generator between two runs."""

    @contextmanager
    def seeded(self, seed: int, is_first: bool) -> Iterator[None]:
        """The first run in each mode, and any on the caller's thread, tell how many it draws."""
        before = get_state()
        self._is_shared |= self._last not in (None, before)
        self._last = before
        try:
            torch.default_generator.manual_seed(seed)  # torch.manual_seed would set every device
            if HAS_CUDA and torch.cuda.is_initialized():
                torch.cuda.manual_seed(seed)
            yield
            count = _position(get_state())
        finally:
            set_state(before)
        if is_first or not _is_in_background():
            self._counts.add(count)
        elif self._is_shared and count not in self._counts:
            _warn_of_mixing(self._title)


def _is_in_background() -> bool:
    """On a thread that Python did not start. Whoever starts one knows what it shares."""
    return threading.current_thread().name.startswith("Dummy-")


def _position(state: bytes) -> bytes:
    """How far each generator has moved since it was seeded: the fields after its 8-byte seed."""
    return state[8:24] + state[_CPU_BYTES + 8 :]


def _warn_of_mixing(title: str) -> None:
    warnings.warn(
        f"another thread seems to have drawn random numbers while {title} was running, so the "
        f"seed does not fix the results, and that thread may get numbers twice. {WAIT_ADVICE}",
        RuntimeWarning,
        stacklevel=1,
    )
