"""Decoded row groups in temporary files.

Parquet, like a query, cannot be entered in the middle of a group. A shuffle that takes a little of
a large group for each window therefore decodes it once, and reads its rows back from here.
"""

from __future__ import annotations

import bisect
import os
import pickle
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from dlbridge.pipeline.columns.pieces import Part, compact, row_bytes, rows_of
from dlbridge.pipeline.errors import SourceError, refuse_after_fork
from dlbridge.pipeline.sampler import REGIONS

_LEAST_BYTES = 2**14
"""Of a page, which is read as a whole."""


def _no_room(error: OSError) -> SourceError:
    return SourceError(
        f"cannot keep decoded rows in {tempfile.gettempdir()} for shuffling: {error}. Set TMPDIR "
        "to a disk with more room, raise window=, or write the data in smaller row groups."
    )


class _Group:
    def __init__(self) -> None:
        self.file: Any = None
        self._starts, self._places = [0], [0]
        """The first row of each page, and its place in the file."""

    def write(self, part: Part, run: int) -> None:
        self._build, self._names = part.build, list(part.columns)
        step = max(run // 4, _LEAST_BYTES // row_bytes(part), 1)
        for start in range(0, part.rows, step):
            page = part.cut(start, min(part.rows, start + step))
            data = pickle.dumps([compact(x) for x in page.columns.values()], 5)
            try:
                self.file = self.file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                while len(data) > (written := self.file.write(data)):
                    data = data[written:]
                self._places.append(self.file.tell())
            except OSError as error:
                raise _no_room(error) from error
            self._starts.append(self._starts[-1] + page.rows)

    def read(self, start: int, stop: int) -> Iterator[Part]:
        starts, places = self._starts, self._places
        for page in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            self.file.seek(places[page])
            pieces = pickle.loads(self.file.read(places[page + 1] - places[page]))
            first, end = max(start, starts[page]), min(stop, starts[page + 1])
            cut = ([rows_of(x, first - starts[page], end - starts[page])] for x in pieces)
            yield Part(self._build, dict(zip(self._names, cut, strict=True)), end - first)

    def close(self) -> None:
        if self.file is not None:
            self.file.close()


class Spill:
    """The groups that a pass used last. Their files have no names, so nothing is left of them."""

    def __init__(self, decode: Callable[[int], Iterable[Part]]) -> None:
        self._decode, self._pid = decode, os.getpid()
        self._groups: dict[int, _Group] = {}

    def __contains__(self, group: int) -> bool:
        return group in self._groups

    def read(self, number: int, ranges: list[tuple[int, int]], run: int) -> Generator[Part]:
        """`run` is about the number of rows that are read at once."""
        refuse_after_fork(self._pid)  # a child would share each file's offset
        is_new = number not in self._groups
        group = self._groups[number] = _Group() if is_new else self._groups.pop(number)
        if len(self._groups) > 2 * REGIONS:
            self._groups.pop(next(iter(self._groups))).close()
        for part in self._decode(number) if is_new else ():
            group.write(part, run)
        for start, stop in ranges:
            yield from group.read(start, stop)

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()
