"""The stage that cuts and gathers encoded parts to the sizes of the batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from dlbridge.pipeline.columns.pieces import Part, rows_of


class _Queue:
    """The pieces of one column, taken a number of rows at a time."""

    def __init__(self) -> None:
        self.pieces: deque[Any] = deque()
        self._start = 0  # in the first piece

    def take(self, rows: int) -> list[Any]:
        taken = []
        while rows:
            piece, start = self.pieces[0], self._start
            length = len(piece)
            stop = min(length, start + rows)
            rows, self._start = rows - (stop - start), stop % length
            if stop == length:
                self.pieces.popleft()
            taken.append(rows_of(piece, start, stop))
        return taken


def cut(parts: Iterable[Part], sizes: Iterable[int], rest: bool) -> Generator[Part]:
    """With `rest`, a last one may be smaller."""
    queues: dict[Any, _Queue] = {}
    sizes = iter(sizes)
    rows, size = 0, next(sizes, 0)

    def take(rows: int) -> Part:
        return Part(build, {name: queue.take(rows) for name, queue in queues.items()}, rows)

    for part in parts:
        queues = queues or {name: _Queue() for name in part.columns}
        for name, queue in queues.items():
            queue.pieces.extend(filter(len, part.columns[name]))
        build, rows = part.build, rows + part.rows
        del part
        while 0 < size <= rows:
            rows -= size
            yield take(size)
            size = next(sizes, 0)
    if rows and rest:
        yield take(rows)
