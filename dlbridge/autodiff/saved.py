"""Catching writes to the tensors that a tape has saved."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.bridge.overlap import overlaps
from dlbridge.eager import writes
from dlbridge.eager.specs import Proxy, alias
from dlbridge.tensors import extent

clock = itertools.count(1)


class WriteLog:
    """When each piece of memory was last written to through dlbridge.

    Pieces are known by address, so it does not matter through which view or which import a write
    came. They are not kept alive: memory that is used again is saved later than it was written.
    """

    def __init__(self) -> None:
        self.last = 0
        self._pieces: dict[tuple[Any, ...], tuple[int, int, int]] = {}
        self._table: tuple[int, list[tuple[Any, ...]], Any] = (0, [], None)
        writes.watch(self)

    def before_write(self, target: Tensor) -> None:
        piece = (
            target.data_ptr,
            target.shape,
            target.strides,
            target.dtype._key,
            target.device._pair,
        )
        now = next(clock)
        self._pieces[piece] = (*extent(target), now)
        self.last = now

    def changed(self, x: Any, since: int) -> bool:
        if isinstance(x, Proxy):
            return any(self.changed(part, since) for part in x._parts())
        if not isinstance(x, Tensor) or not x.size:
            return False
        if self._table[0] != self.last:
            last, pieces = self.last, self._pieces.copy()
            self._table = last, list(pieces), np.array(list(pieces.values()), np.uint64).T
        _, known, (starts, ends, times) = self._table
        x = alias(x)
        start, end = extent(x)
        suspects = np.flatnonzero((times > since) & (starts < end) & (ends > start))
        return any(overlaps(x, _capsule.describe(*known[i], 0, None)) for i in suspects)  # type: ignore[call-overload,call-arg,unused-ignore]
