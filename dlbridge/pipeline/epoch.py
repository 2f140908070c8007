"""One rank's pass over an epoch: the sampler's rows, taken through the stages."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from dlbridge.bridge.decisions import Request
from dlbridge.pipeline import version_1
from dlbridge.pipeline.columns.batcher import cut
from dlbridge.pipeline.prefetch import prefetched
from dlbridge.pipeline.reader import Reader
from dlbridge.pipeline.sampler import Deal, Order, Spans, Window, length, look_up, shuffled, span
from dlbridge.pipeline.stages import arrays, request_for, whole_blocks
from dlbridge.pipeline.state import Position, damaged
from dlbridge.pipeline.transfer import Courier, is_light, is_view
from dlbridge.pipeline.workers.mapper import Mapper, cores
from dlbridge.pipeline.workers.seeds import Seeded


class Epoch:
    """The order of a position's epoch, and how its last stint divides what is left of it."""

    def __init__(self, reader: Reader, position: Position, seed: int) -> None:
        self._reader, self._seed, self._number = reader, seed, position.epoch
        epoch, stints, window, stride, version = position
        if version == 1:
            self._order = version_1.order(reader, seed, epoch, window, stints[0].world)
        elif window is None:
            self._order = Order([0, reader.rows])
        else:
            self._order = shuffled(reader.rows, seed, epoch, window, stride)
        # If every rank holds all rows anyway, a step is the same rows for any number of ranks.
        in_turns = version > 1 and window is not None and reader.rows <= window
        left = span(0, self._order.bounds[-1])
        for stint in stints:
            self._deal = Deal(left, stint, in_turns)
            self.steps = self._deal.steps
            if stint.batches > self.steps:
                raise damaged(
                    f"its 'batches' is {stint.batches}, and must be from 0 to {self.steps}"
                )
            left = left if stint is stints[-1] else self._deal.rest()

    def _keys(self, firsts: Any) -> Iterator[tuple[int, int, int]]:
        """What each batch's randomness depends on, given its first position."""
        return ((self._seed, self._number, int(first)) for first in firsts)

    def _row_numbers(self, positions: Spans, sizes: list[int]) -> Iterator[Any]:
        """Those of each batch."""
        if self._order.window is None:
            windows = [Window(positions, np.arange(length(positions)))]
        else:
            windows = list(self._order.windows(positions))
        found = [look_up(spans, picks) for spans, picks in windows if len(picks)]
        rows = np.concatenate([np.zeros(0, np.int64), *found])
        yield from np.split(rows, np.cumsum(sizes)[:-1]) if sizes else ()

    def _arrays(
        self, positions: Spans, sizes: list[int], firsts: Any, request: Request, depth: int
    ) -> Generator[Any]:
        reader, source = self._reader, self._reader.source
        table, courier = reader.table(request.copy is False), Courier(request, always_writable=True)
        if source.transform is not None:  # on this thread, whose generators it is given
            jobs = zip(self._keys(firsts), self._row_numbers(positions, sizes), strict=True)
            blocks = map(Seeded(source.transform, "transform"), jobs)
            return arrays(table, whole_blocks(table, blocks, source), courier, 0)
        if sizes == [0]:  # fewer rows are left than there are ranks
            nothing = reader.shuffled(table, [Window(span(0, 1), np.zeros(0, np.int64))], 0)
            return arrays(table, nothing, courier, 0)
        if self._order.window is None:
            parts = cut(reader.in_order(table, positions), sizes, False)
            return arrays(table, parts, courier, depth, is_view if source.in_memory else None)
        windows = reader.shuffled(table, self._order.windows(positions), depth and min(cores(), 4))
        ahead = min(depth, len(self._order.bounds) - 2, 1)  # the next is read while one is used
        return arrays(
            table, cut(prefetched(windows, ahead), sizes, False), courier, depth, is_light
        )

    def batches(
        self,
        rank: int,
        start: int,
        stop: int,
        request: Request,
        depth: int,
        function: Callable[..., Any] | None,
        mapper: Mapper,
    ) -> Generator[Any]:
        """From step `start` to step `stop`."""
        if start >= stop:
            return
        positions, sizes, firsts = self._deal.part(rank, start, stop)
        if function is None:
            yield from self._arrays(positions, sizes.tolist(), firsts, request, depth)
            return
        on_host = request_for("numpy", None, None, None)
        with closing(self._arrays(positions, sizes.tolist(), firsts, on_host, depth)) as inputs:
            jobs = zip(self._keys(firsts), inputs, strict=True)
            yield from mapper.map(Seeded(function, "map"), jobs, request, again=True)
