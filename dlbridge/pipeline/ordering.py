"""Which rows a rank reads in an epoch, and in what order. This is arithmetic, and reads nothing.

The source's groups of rows are shuffled and laid end to end, and each rank takes an equal stretch.
That stretch is split into a few strands, which are read side by side. A window takes the next rows
of every strand, and is permuted as a whole.

A stored state is a position in this order, so any change to it needs a new version of the state.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlbridge.pipeline.sources import Layout

Spans = np.ndarray[Any, Any]
"""One row for each range of the source: the number of its group, its first row and its end."""
_SPANS_IN_A_WINDOW = 64


def rows_in(spans: Spans) -> int:
    return int((spans[:, 2] - spans[:, 1]).sum())


def between(spans: Spans, start: int, stop: int) -> Spans:
    """Some of the rows of spans that are laid end to end."""
    lengths = spans[:, 2] - spans[:, 1]
    before = np.cumsum(lengths) - lengths
    first, end = (spans[:, 1] + np.clip(row - before, 0, lengths) for row in (start, stop))
    chosen: Spans = np.stack([spans[:, 0], first, end], axis=1)[first < end]
    return chosen


def _spans(sizes: list[int], longest: int) -> Spans:
    counts = -(-np.array(sizes, np.int64) // longest)
    groups = np.repeat(np.arange(len(sizes)), counts)
    starts = (np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]) * longest
    ends = np.minimum(starts + longest, np.array(sizes, np.int64)[groups])
    return np.stack([groups, starts, ends], axis=1)


@dataclass(frozen=True)
class Order:
    layout: Layout
    shard: tuple[int, int]
    seed: int
    epoch: int
    window: int | None
    """The rows that are shuffled at once. None keeps the source's order."""

    def _random(self, *purpose: int) -> np.random.RandomState:
        """NumPy promises that RandomState's results will never change, unlike Generator's."""
        entropy = np.random.SeedSequence(self.seed, spawn_key=(self.epoch, *purpose))
        return np.random.RandomState(np.random.PCG64(entropy))

    def _all_rows(self) -> Spans:
        sizes, grain, world = list(self.layout.sizes), self.layout.grain, self.shard[1]
        total = sum(sizes)
        spans = _spans(sizes, max(1, total))
        if self.window is None or not total or (world == 1 and total <= self.window):
            return spans
        if grain:
            wanted = min(self.window, total // world) // _SPANS_IN_A_WINDOW
            spans = _spans(sizes, grain * max(1, wanted // grain))
        random = self._random(0)
        spans = spans[random.permutation(len(spans))]
        if world > 1 and len(spans) < 2 * world:  # or a rank would get the same rows each epoch
            start = int(random.randint(total, dtype=np.int64))
            spans = np.concatenate([between(spans, start, total), between(spans, 0, start)])
        return spans

    def spans(self) -> Spans:
        """This rank's rows."""
        rank, world = self.shard
        share = sum(self.layout.sizes) // world
        return between(self._all_rows(), rank * share, (rank + 1) * share)

    def permutation(self, window: int, rows: int) -> np.ndarray[Any, Any]:
        return self._random(1, self.shard[0], window).permutation(rows)


class Windows:
    """How a rank's rows are divided among its windows, which are all of about one size."""

    def __init__(self, spans: Spans, strands: int, window: int) -> None:
        self.strands = np.array_split(spans, min(strands, len(spans)))
        self._lengths = list(map(rows_in, self.strands))
        self.count = -(-sum(self._lengths) // window)

    def start_in(self, strand: int, window: int) -> int:
        return self._lengths[strand] * window // self.count

    def rows_from(self, strand: int, window: int) -> int:
        return self.start_in(strand, window + 1) - self.start_in(strand, window)

    def start(self, window: int) -> int:
        return sum(self.start_in(strand, window) for strand in range(len(self.strands)))

    def holding(self, start: int, stop: int) -> range:
        """The windows that have some of these rows of the epoch."""
        first = bisect.bisect_right(range(self.count), start, key=self.start) - 1
        return range(first, bisect.bisect_left(range(self.count), stop, key=self.start))
