"""Reading any stretch of an epoch, in the order that `ordering` gives."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from dlbridge.bridge.decisions import Request
from dlbridge.errors import ArgumentTypeError, a_type
from dlbridge.pipeline.assembly import Assembly, cut, delivered, is_light, is_view
from dlbridge.pipeline.errors import SourceError
from dlbridge.pipeline.iterating import check_wanted, prefetched
from dlbridge.pipeline.opening import open_source
from dlbridge.pipeline.ordering import Order, Spans, Windows, between
from dlbridge.pipeline.pieces import Part, Permuted, as_bytes, bytes_in
from dlbridge.pipeline.recipes import Recipe
from dlbridge.pipeline.sources import Layout

WINDOW_BYTES = 2**25
_LEAST_ROW_BYTES = 16  # a row's place in the permutation takes room too
_SAMPLE_ROWS = 64
_SAMPLES = 8


class Epochs:
    """A source that is read again and again. `size` is a number of rows to read multiples of."""

    def __init__(self, source: Any, recipe: Recipe, size: int, refilled: bool) -> None:
        self._source = open_source(source, recipe, size, refilled)
        self._recipe, self._size = recipe, size
        if self._source.once:
            raise ArgumentTypeError(
                f"a Loader reads its source in one order again and again, and {a_type(source)} "
                "does not allow that. Pass files, a table or a query, such as DuckDB's "
                "connection.sql(query). For a single pass, use dl.pipeline.batches."
            )

    @cached_property
    def layout(self) -> Layout:
        source = self._source
        if source.layout is not None:
            return source.layout()
        rows = None if source.in_memory else source.rows()
        if rows is None:
            rows = sum(part.rows for part in map(self._assembly().read, source.blocks()))
        return Layout([rows], lambda *_: source.blocks(), grain=int(source.in_memory), strands=1)

    @cached_property
    def rows(self) -> int:
        return sum(self.layout.sizes)

    def _assembly(self) -> Assembly:
        return Assembly(self._source, self._recipe)

    def _read(self, assembly: Assembly, spans: Spans) -> Generator[Part]:
        layout = self.layout
        whole = list(map(assembly.read, self._source.blocks())) if self._source.in_memory else None
        for group, start, stop in (span.tolist() for span in spans):
            row = start if layout.grain and not whole else 0
            for part in whole or map(assembly.read, layout.read(group, start, stop)):
                check_wanted()
                if row + part.rows > start:
                    yield part.cut(max(0, start - row), min(part.rows, stop - row))
                row += part.rows
                if row >= stop:
                    break
            if row < stop or row > layout.sizes[group]:
                raise SourceError(
                    f"the source had {self.rows:,} rows when the Loader counted them, and now has "
                    f"{'fewer' if row < stop else 'more'}. It must give the same rows each time it "
                    "is read. Make a new Loader after changing it."
                )

    def _sample(self, places: int) -> Generator[Part]:
        """The first rows, and where that is cheap, rows from further places."""
        sizes = self.layout.sizes
        spans = np.array([(group, 0, rows) for group, rows in enumerate(sizes)]).reshape(-1, 3)
        last = max(0, self.rows - _SAMPLE_ROWS) if self.layout.grain else 0
        starts = sorted({last * place // max(1, places - 1) for place in range(places)})
        chosen = [between(spans, start, start + _SAMPLE_ROWS) for start in starts]
        return self._read(self._assembly(), np.concatenate(chosen))

    @cached_property
    def window(self) -> int:
        """How many rows make about `WINDOW_BYTES`."""
        sampled = sum(map(bytes_in, self._sample(1))) // max(1, min(self.rows, _SAMPLE_ROWS))
        return max(1, WINDOW_BYTES // max(sampled, self.layout.row_bytes or 0, _LEAST_ROW_BYTES))

    @cached_property
    def identity(self) -> str:
        layout = self.layout
        digest = hashlib.blake2b(repr((list(layout.sizes), layout.grain)).encode(), digest_size=8)
        if layout.identity is not None:
            digest.update(layout.identity())
            return digest.hexdigest()
        columns: dict[Any, Any] = {}  # a digest for each, so that it cannot matter where parts end
        for part in self._sample(_SAMPLES):
            for name, piece in part.columns.items():
                columns.setdefault(name, hashlib.blake2b()).update(as_bytes(piece))
        for column in sorted(column.digest() for column in columns.values()):
            digest.update(column)
        return digest.hexdigest()

    def _encoded(self, assembly: Assembly, spans: Spans) -> Generator[Part]:
        return assembly.encoded(self._read(assembly, spans), self._size)

    def _shuffled(self, assembly: Assembly, order: Order, start: int, stop: int) -> Generator[Part]:
        """Each window as one part."""
        assert order.window is not None
        windows = Windows(order.spans(), self.layout.strands, order.window)
        wanted = windows.holding(start, stop)

        def shares(strand: int) -> Iterator[Part]:
            ends = windows.start_in(strand, wanted.start), windows.start_in(strand, wanted.stop)
            parts = self._encoded(assembly, between(windows.strands[strand], *ends))
            sizes = (windows.rows_from(strand, window) for window in wanted)
            return cut(parts, filter(None, sizes), False, self._source.refilled)

        strands = list(map(shares, range(len(windows.strands))))
        for window in wanted:
            first, end = windows.start(window), windows.start(window + 1)
            taken = (next(s) for n, s in enumerate(strands) if windows.rows_from(n, window))
            rows = order.permutation(window, end - first)[max(0, start - first) : stop - first]
            if first < end:
                yield _permuted(assembly, taken, rows)

    def batches(
        self, order: Order, start: int, stop: int, size: int, request: Request, depth: int
    ) -> Generator[Any]:
        """From row `start` of the rank's epoch to row `stop`."""
        assembly, source = self._assembly(), self._source
        in_order = order.window is None
        if in_order or start >= stop:
            parts = self._encoded(assembly, between(order.spans(), start, stop))
        else:  # the next window is read while this one is used
            parts = prefetched(self._shuffled(assembly, order, start, stop), min(depth, 1))
        rows = cut(parts, itertools.repeat(size), True, source.refilled and in_order)
        is_cheap = (is_view if source.in_memory else None) if in_order else is_light
        return delivered(prefetched(assembly.packed(rows, request), depth, is_cheap))


def _permuted(assembly: Assembly, shares: Iterable[Part], rows: np.ndarray[Any, Any]) -> Part:
    parts = list(shares)
    columns = {}
    for name in list(parts[0].columns):
        pieces = [piece for part in parts for piece in part.columns.pop(name)]
        columns[name] = [Permuted(assembly.joined(name, pieces), rows)]
    return Part(parts[0].build, columns, len(rows))
