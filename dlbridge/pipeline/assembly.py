"""The steps of one pass: blocks are read, encoded, cut to size, and packed for delivery."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any, TypeVar

from dlbridge import dtypes
from dlbridge._capsule import Tensor
from dlbridge.bridge.decisions import Request
from dlbridge.errors import ArgumentError, BridgeError, NotAnArrayError, UnsupportedError, a_type
from dlbridge.frameworks import Chunks
from dlbridge.imports import is_imported
from dlbridge.pipeline.delivery import Courier, Parcel, deliver, naming
from dlbridge.pipeline.encoding import NoExample, Numbers
from dlbridge.pipeline.passing import Passed
from dlbridge.pipeline.pieces import Part, Permuted, Rows, Values, owned, row_bytes, rows_of
from dlbridge.pipeline.reading import arrow, is_array, no_rows
from dlbridge.pipeline.recipes import Recipe
from dlbridge.pipeline.sources import STEP_BYTES, Source

_T = TypeVar("_T")


def _naming(name: Any, step: Callable[..., _T], *arguments: Any) -> _T:
    try:
        return step(*arguments)
    except BridgeError as error:
        raise naming(error, name) from error.__cause__


def _no_array(block: Any) -> NotAnArrayError:
    if isinstance(block, str | os.PathLike):
        return NotAnArrayError("an iterator gave a path. Pass paths as a list: sorted(paths).")
    return NotAnArrayError(
        f"found no array in a batch, which was {a_type(block)}. Pass an iterable of arrays, or of "
        "containers of them."
    )


class Assembly:
    """The columns of one source, with what they have learnt about their rows.

    A part that was *read* has one piece for each of the source's columns. One that was *encoded*
    has a list of pieces for each of the batch's.
    """

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self.source, self.recipe = source, recipe
        self._columns: dict[Any, Any] = {}
        self._stacks = {name: recipe.stacked(name) for name in recipe.stack}
        self._first: Part | None = None
        if is_imported("pyarrow"):  # now, since a forked child hangs on a thread's import
            arrow()

    def _column(self, name: Any) -> Any:
        if name not in self._columns:
            self._columns[name] = _naming(name, self.recipe.column, name)
        return self._columns[name]

    def output(self, name: Any) -> Numbers | Passed:
        return self._stacks.get(name) or self._column(name)

    def joined(self, name: Any, pieces: list[Any]) -> Any:
        return _naming(name, self.output(name).join, pieces)

    def _read_column(self, name: Any, x: Any) -> Any:
        column = self._column(name)
        try:
            return column.read(x)
        except BridgeError as error:
            if type(error) is UnsupportedError and not str(error).endswith("."):
                error = column.refusal(error)  # it names a cause, and no way out yet
            raise naming(error, name) from error.__cause__

    def _split(self, block: Any) -> Part:
        """Blocks that have the first one's columns in another order take its order."""
        build, leaves = self.recipe.split(block)
        first = self._first = self._first or Part(build, dict.fromkeys(leaves), 0)
        reordered = leaves.keys() == first.columns.keys() and list(leaves) != list(first.columns)
        return Part(first.build if reordered else build, leaves, 0)

    def read(self, block: Any) -> Part:
        build, leaves, _ = self._split(block)
        if not leaves or isinstance(block, str | os.PathLike):
            raise _no_array(block)
        assert self._first is not None
        if leaves.keys() != self._first.columns.keys():
            raise ArgumentError(
                f"a part of the source has the columns {list(leaves)}, where it began with "
                f"{list(self._first.columns)}. Choose some that all have, with columns=."
            )
        columns = {name: self._read_column(name, x) for name, x in leaves.items()}
        for name, piece in columns.items():
            if isinstance(piece, Rows) and not piece.tensor.ndim:
                raise no_rows(name, leaves[name])
        lengths = {name: len(piece) for name, piece in columns.items()}
        rows, *others = set(lengths.values())
        if others:
            raise ArgumentError(f"the columns differ in length: {lengths}. Make them equal.")
        return Part(build, columns, rows)

    def _read_whole(self, block: Any) -> Part:
        """A block as one batch, in which arrays need not have rows and other values may occur."""
        build, leaves, _ = self._split(block)
        recipe, columns = self.recipe, {}
        for name, x in leaves.items():
            named = recipe.is_encoded(name) or recipe.is_stacked(name)
            if name in recipe.passthrough:
                columns[name] = _Untouched(self._column(name).whole(self._detached(x)))
            elif named or not self.source.ready_made or is_array(x):
                columns[name] = self._read_column(name, x)
            else:
                columns[name] = _Untouched(self._detached(x) if type(x) is list else x)
        if not recipe.passthrough and all(type(x) is _Untouched for x in columns.values()):
            raise _no_array(block)
        return Part(build, columns, 1)

    def _detached(self, x: Any) -> Any:
        return deepcopy(x) if self.source.refilled else x

    def _encode_column(self, name: Any, part: Part, upcoming: _Lookahead) -> list[Any]:
        column, x = self._column(name), part.columns[name]
        if type(x) is _Untouched:
            return [x]
        try:
            pieces: list[Any] = column.encode(x)
        except NoExample:
            x = owned(x) if self.source.refilled else x
            others = itertools.chain([part], self._examples(upcoming))
            column.learn(other.columns[name] for other in others if name in other.columns)
            pieces = column.encode(x)
        return pieces

    def _examples(self, upcoming: _Lookahead) -> Iterator[Part]:
        """The source from its start where that is possible, so that nothing has to be held."""
        if self.source.layout is None and not self.source.in_memory:
            return upcoming.ahead()
        return map(self.read, self.source.blocks())

    def _encode(self, part: Part, upcoming: _Lookahead) -> Part:
        columns: Values = {}
        for name in part.columns:
            if not self.recipe.is_stacked(name):
                columns[name] = _naming(name, self._encode_column, name, part, upcoming)
        for name, stack in self._stacks.items():
            members = self.recipe.stack[name]
            plain = all(self._column(member).is_plain(stack.dtype) for member in members)
            pieces = [part.columns[member] for member in members]
            if plain and (quick := _naming(name, stack.of_like_columns, pieces)):
                columns[name] = quick
                continue
            encoded = {
                self._column(member): _naming(member, self._encode_column, member, part, upcoming)
                for member in members
            }
            columns[name] = _naming(name, stack.of_members, encoded)
        return Part(part.build, columns, part.rows)

    def encoded(self, parts: Iterable[Part], batch_size: int) -> Generator[Part]:
        """Large parts are encoded a few batches at a time, so that the copies stay small."""
        upcoming = _Lookahead(parts, self.source.refilled)
        step = 0
        for part in upcoming:
            if not part.rows:
                continue
            if not self.recipe.converts or not self.source.has_large_blocks:
                yield self._encode(part, upcoming)
                continue
            step = step or batch_size * max(1, 4 * STEP_BYTES // row_bytes(part) // batch_size)
            for start in range(0, part.rows, step):
                yield self._encode(part.cut(start, min(part.rows, start + step)), upcoming)

    def as_they_come(self) -> Generator[Part]:
        """Each block as one batch."""
        source = self.source
        blocks = (b for b in source.blocks() if source.ready_made or getattr(b, "num_rows", 1) != 0)
        upcoming = _Lookahead(map(self._read_whole, blocks), source.refilled)
        for part in upcoming:
            for column in (*self._columns.values(), *self._stacks.values()):
                if source.ready_made and isinstance(column, Numbers):
                    column.allow_new_shape()  # the user's own batches may differ
            yield self._encode(part, upcoming)

    def packed(self, batches: Iterable[Part], request: Request) -> Generator[Part]:
        """Call it on the consumer's thread. Its items may be taken on another."""
        courier = Courier(request, self.source.refilled)

        def pack(
            name: Any, reading: Tensor | Chunks, dtype: dtypes.DType | None, made: Sequence[Tensor]
        ) -> Parcel:
            asked = request if dtype is None else request._replace(dtype=dtype)
            return courier.pack(reading, asked, name, made)

        def finish(name: Any, pieces: list[Any]) -> Values:
            if type(pieces[0]) is _Untouched:
                return {name: pieces[0].value}
            column = self.output(name)
            pieces = [column.pick(p.piece, p.order) if type(p) is Permuted else p for p in pieces]
            if self.source.refilled and isinstance(column, Passed):
                pieces = list(map(owned, pieces))  # no crossing will copy these
            return column.finish(pieces, pack)

        def each() -> Generator[Part]:
            for batch in batches:
                values: Values = {}
                for name, pieces in batch.columns.items():
                    values |= _naming(name, finish, name, pieces)
                yield Part(batch.build, values, batch.rows)

        return each()


class _Untouched:
    """A value of the user's own batch that is handed on as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Lookahead(Iterator[Part]):
    def __init__(self, parts: Iterable[Part], refilled: bool) -> None:
        self._parts, self._refilled = iter(parts), refilled
        self._held: deque[Part] = deque()
        self._current: Part | None = None

    def __next__(self) -> Part:
        self._current = self._held.popleft() if self._held else next(self._parts)
        return self._current

    def ahead(self) -> Iterator[Part]:
        """The parts to come, which are held for their turn."""
        yield from list(self._held)
        while True:
            last = self._held[-1] if self._held else self._current
            if self._refilled and last is not None:
                last.columns.update({name: owned(x) for name, x in last.columns.items()})
            part = next(self._parts, None)
            if part is None:
                return
            self._held.append(part)
            yield part


class _Queue:
    """The pieces of one column, taken a number of rows at a time."""

    def __init__(self) -> None:
        self._pieces: deque[Any] = deque()
        self._start = 0  # in the first piece
        self._kept = 0  # how many of the first pieces are our own copies

    def add(self, pieces: list[Any]) -> None:
        self._pieces.extend(filter(len, pieces))

    def take(self, rows: int) -> list[Any]:
        taken, self._kept = [], 0
        while rows:
            piece, start = self._pieces[0], self._start
            length = len(piece)
            stop = min(length, start + rows)
            rows, self._start = rows - (stop - start), stop % length
            if stop == length:
                self._pieces.popleft()
            taken.append(rows_of(piece, start, stop))
        return taken

    def keep(self) -> None:
        """Stops depending on memory that the source may fill again."""
        pieces = self._pieces
        if self._start:
            pieces[0], self._start = rows_of(pieces[0], self._start, len(pieces[0])), 0
        for place in range(self._kept, len(pieces)):
            pieces[place] = owned(pieces[place])
        self._kept = len(pieces)


def cut(parts: Iterable[Part], sizes: Iterator[int], rest: bool, refilled: bool) -> Generator[Part]:
    """Encoded parts, cut and gathered to `sizes`. With `rest`, a last one may be smaller."""
    queues: dict[Any, _Queue] = {}
    rows, size = 0, next(sizes, 0)

    def take(rows: int) -> Part:
        return Part(build, {name: queue.take(rows) for name, queue in queues.items()}, rows)

    for part in parts:
        queues = queues or {name: _Queue() for name in part.columns}
        for name, queue in queues.items():
            queue.add(part.columns[name])
        build, rows = part.build, rows + part.rows
        del part
        while 0 < size <= rows:
            rows -= size
            yield take(size)
            size = next(sizes, 0)
        for queue in queues.values() if refilled else ():
            queue.keep()
    if rows and rest:
        yield take(rows)


def is_view(batch: Part) -> bool:
    values = batch.columns.values()
    return all(type(v) is Parcel and v.copy is None and not v.earlier for v in values)


def is_light(batch: Part) -> bool:
    """Whether making it took less time than it takes to wake a thread."""
    parcels = [value for value in batch.columns.values() if type(value) is Parcel]
    copied = sum(made.nbytes for parcel in parcels for made in parcel.earlier)
    return copied <= STEP_BYTES and all(parcel.copy is None for parcel in parcels)


def delivered(packed: Generator[Part]) -> Generator[Any]:
    with closing(packed):
        for build, values, _ in packed:
            yield build({k: deliver(v) if type(v) is Parcel else v for k, v in values.items()})
