"""A worker's pool of shared memory: one slot for each array.

A slot belongs to the worker while it has an array on it, then to the consumer until the last
framework lets go, and is only then free. The pool never waits for that: it grows.
"""

from __future__ import annotations

import ctypes
import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.devices import CPU
from dlbridge.errors import ArgumentError
from dlbridge.pipeline.memory import PAGE, Segment, open_memory, reserve
from dlbridge.tensors import extent, integers

_ALIGNMENT = 64
_FIRST_SEGMENT = 2**22
_IDLE_BATCHES = 32
"""A free slot that is not used for this long gives its pages back."""


@dataclass(eq=False)
class Slot:
    number: int
    segment: int
    offset: int
    address: int
    size: int
    freed: int = 0
    """The number of the batch at which it last became free."""
    reserved: bool = False


class _Hold:
    """The owner of the worker's arrays on a slot."""

    def __init__(self, slot: Slot, dropped: deque[Slot]) -> None:
        self.slot, self.dropped = slot, dropped

    def __del__(self) -> None:
        self.dropped.append(self.slot)  # any thread, at any time: so nothing more


def _slot_size(nbytes: int) -> int:
    """Four sizes for each doubling, so that batches of about one size use the same slots."""
    step = max(_ALIGNMENT, 1 << max(nbytes.bit_length() - 3, 0))
    return max(_ALIGNMENT, nbytes + -nbytes % step)


class Pool:
    def __init__(self) -> None:
        self.segments: list[tuple[int, Segment]] = []
        """Each with its descriptor. They double in size, so there are few."""
        self._used = 0  # of the last segment
        self._slots: list[Slot] = []
        self._free: defaultdict[int, list[Slot]] = defaultdict(list)
        self._held: set[Slot] = set()
        self._dropped: deque[Slot] = deque()
        self._sending: set[Slot] = set()
        self._batch = 0
        self._lock = threading.RLock()  # the user's function may have threads

    def _carve(self, size: int) -> Slot:
        start = self._used + -self._used % (PAGE if size >= PAGE else _ALIGNMENT)
        last = self.segments[-1][1].size if self.segments else 0
        if start + size > last:
            length = max(_FIRST_SEGMENT, 2 * last, size + -size % PAGE)
            self._add_segment(length)
            start = 0
        self._used = start + size
        address = self.segments[-1][1].address + start
        self._slots.append(Slot(len(self._slots), len(self.segments) - 1, start, address, size))
        return self._slots[-1]

    def _add_segment(self, size: int) -> None:
        with open(open_memory(size), "rb", buffering=0) as file:
            segment = Segment(file.fileno(), size)
            self.segments.append((os.dup(file.fileno()), segment))

    def _take(self, nbytes: int) -> Slot:
        self._collect()
        size = _slot_size(nbytes)
        free = self._free[size]
        if not free:
            free.append(self._carve(size))
        if not free[-1].reserved:
            reserve(self.segments[free[-1].segment][0], free[-1].offset, size)
            free[-1].reserved = True
        return free.pop()

    def _make_free(self, slot: Slot) -> None:
        slot.freed = self._batch
        self._free[slot.size].append(slot)

    def _collect(self) -> None:
        while self._dropped:
            slot = self._dropped.popleft()
            self._held.remove(slot)
            if slot not in self._sending:
                self._make_free(slot)

    def empty(self, shape: Sequence[int], dtype: dtypes.DType) -> tuple[Tensor, Slot]:
        with self._lock:
            slot = self._take(math.prod(shape) * dtype.itemsize)
            self._held.add(slot)
        hold = _Hold(slot, self._dropped)
        return _capsule.describe(slot.address, shape, None, dtype._key, (CPU, 0), 0, hold), slot

    def slot_under(self, tensor: Tensor) -> Slot | None:
        first, end = extent(tensor)
        with self._lock:
            return next(
                (s for s in self._held if s.address <= first and end <= s.address + s.size), None
            )

    def will_send(self, slot: Slot) -> None:
        with self._lock:
            self._sending.add(slot)

    def hand_over(self, slot: Slot) -> Slot:
        """The slot for the consumer: this one, or a copy if the worker could still write to it."""
        with self._lock:
            self._collect()
            if slot not in self._held:
                return slot
            twin = self._take(slot.size)
            ctypes.memmove(twin.address, slot.address, slot.size)
            self._sending.add(twin)
            return twin

    def end_batch(self, sent: Sequence[Slot]) -> None:
        with self._lock:
            self._collect()
            for slot in self._sending.difference(sent, self._held):
                self._make_free(slot)
            self._sending.clear()
            self._batch += 1
            if self._batch % _IDLE_BATCHES == 0:
                self._trim()

    def take_back(self, numbers: Sequence[int]) -> None:
        with self._lock:
            for number in numbers:
                self._make_free(self._slots[number])

    def _trim(self) -> None:
        for slots in self._free.values():
            for slot in slots:
                if slot.reserved and slot.freed < self._batch - _IDLE_BATCHES:
                    self.segments[slot.segment][1].discard(slot.offset, slot.offset + slot.size)
                    slot.reserved = False


pools: dict[int, Pool] = {}
"""By process id, so that a child that a worker forks has none."""


def empty(shape: int | Sequence[int], dtype: object = "float32") -> np.ndarray[Any, Any]:
    """A NumPy array to build a batch in, not yet filled.

    In a worker of `parallel_map` it lies in the shared pool, and reaches the consumer with no copy.
    Anywhere else it is aligned memory, which every framework can share.

    >>> def make_batch(index):
    ...     batch = dl.pipeline.empty((2, 3), "int32")
    ...     batch[...] = index
    ...     return batch
    >>> make_batch(7).sum().item()
    42
    """
    extents, element = integers(shape, "a shape"), dtypes.parse_dtype(dtype)
    if min(extents, default=0) < 0:
        raise ArgumentError(f"a shape has no negative extents, but this is {extents}.")
    pool = pools.get(os.getpid())
    tensor = pool.empty(extents, element)[0] if pool else _capsule.empty(extents, element._key)
    return _capsule.as_ndarray(tensor)
