"""One column's rows, queued as they arrive and taken a batch at a time."""

from __future__ import annotations

import copy
import itertools
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.bridge.copying import host_copy
from dlbridge.bridge.decisions import Request
from dlbridge.bridge.literals import read_literal
from dlbridge.bridge.reading import read
from dlbridge.devices import is_host
from dlbridge.errors import (
    ArgumentError,
    BridgeError,
    DeviceError,
    UnsupportedError,
    type_name,
)
from dlbridge.frameworks import Chunks, Consumer, Reading, framework_named
from dlbridge.pipeline.delivery import Courier, Parcel, naming
from dlbridge.pipeline.errors import needed
from dlbridge.tensors import stride_bits, summary

_ODD_DATA = re.compile(r"Arrow|ragged|two types|all null|\(dtype ")
_OURS = Consumer(framework_named("dlbridge").core)


def read_here(x: Any) -> Reading | None:
    return read(x, _OURS)


def _is_pandas(x: Any) -> bool:
    return type(x).__module__.startswith("pandas")


def _arrow_chunks(x: Any) -> list[Any] | None:
    """The PyArrow arrays that a column consists of, if it is Arrow data."""
    if not (_is_pandas(x) or hasattr(x, "__arrow_c_array__") or hasattr(x, "__arrow_c_stream__")):
        return None
    import pyarrow as pa

    from dlbridge.frameworks.pyarrow import as_pyarrow

    if not isinstance(x, pa.Array | pa.ChunkedArray):
        x = as_pyarrow(x)
    return [x] if isinstance(x, pa.Array) else list(x.chunks)


def _rows_of(tensor: Tensor, start: int, stop: int) -> Tensor:
    shape, strides = tensor.shape, tensor.strides
    if stop - start == shape[0]:
        return tensor
    byte, bit = divmod(start * strides[0] * stride_bits(tensor)[1] if tensor.size else 0, 8)
    return _capsule.describe(
        tensor.data_ptr + byte,
        (stop - start, *shape[1:]),
        strides,
        tensor.dtype._key,
        tensor.device._pair,
        tensor._traits,
        tensor,
        bit,
    )


def _length(piece: Any) -> int:
    return piece.shape[0] if isinstance(piece, Tensor) else len(piece)


def _from_values(values: Any) -> Tensor:
    try:
        return read_literal(values, None)
    except ArgumentError:
        raise UnsupportedError("cannot make an array of ragged lists.") from None


class Column:
    """The queue. A subclass has `add` for a block's column, and `take` for a batch's."""

    def __init__(self, name: Any) -> None:
        self.name, self.rows = name, 0
        self._pieces: deque[Any] = deque()
        self._start = 0  # in the first piece

    def _no_rows(self, x: Any) -> ArgumentError:
        if self.name is None:
            return ArgumentError(
                f"a part of the source is a single {type_name(x)}, so it has no rows to batch. An "
                "iterable must give batches; for single samples, use dl.pipeline.collate."
            )
        return ArgumentError(
            f"column {self.name!r} holds a single {type_name(x)}, so it has no rows to batch. "
            "Leave it out with columns=, or leave out batch_size."
        )

    def _queue(self, pieces: list[Any]) -> None:
        self._pieces.extend(filter(_length, pieces))
        self.rows += sum(map(_length, pieces))

    def _cut(self, rows: int) -> Iterator[Any]:
        self.rows -= rows
        while rows:
            piece, start = self._pieces[0], self._start
            length = _length(piece)
            stop = min(length, start + rows)
            rows, self._start = rows - (stop - start), stop % length
            if stop == length:
                self._pieces.popleft()
            if isinstance(piece, Tensor):
                yield _rows_of(piece, start, stop)
            else:
                yield getattr(piece, "iloc", piece)[start:stop]


def _kind(piece: Any) -> str:
    """Pieces of one kind can be joined with no change of type."""
    if isinstance(piece, np.ndarray):
        dtype = piece.dtype.type.__name__ if piece.dtype.kind in "SU" else piece.dtype
        return f"NumPy's {summary(dtype, piece.shape[1:])}"
    if _is_pandas(piece):
        return f"pandas' {piece.dtype}"
    return "a list" if isinstance(piece, list) else f"Arrow's {piece.type}"


class PassedColumn(Column):
    """A column that is passed through: NumPy, pandas and Arrow data as such, the rest as lists."""

    def add(self, x: Any) -> None:
        single = isinstance(x, str | bytes | Mapping) or getattr(x, "ndim", None) == 0
        if single or not hasattr(x, "__len__"):
            raise self._no_rows(x)
        as_it_is = isinstance(x, np.ndarray) or (_is_pandas(x) and type(x).__name__ == "Series")
        self._queue([x] if as_it_is else _arrow_chunks(x) or [list(x)])

    def take(self, rows: int) -> Any:
        first, *others = pieces = list(self._cut(rows))
        if others and len(kinds := dict.fromkeys(map(_kind, pieces))) > 1:
            raise UnsupportedError(
                f"column {self.name!r}: cannot join {' and '.join(kinds)} in one batch. Give it "
                "one type in all parts of the source."
            )
        if isinstance(first, list):
            return list(itertools.chain.from_iterable(pieces))
        if isinstance(first, np.ndarray):
            masked = any(hasattr(piece, "mask") for piece in pieces)
            namespace: Any = np.ma if masked else np
            return namespace.concatenate(pieces)
        if not others:
            return first
        if _is_pandas(first):
            return needed("pandas", "joining its columns").concat(pieces)
        return needed("pyarrow", "joining Arrow data").concat_arrays(pieces)


class TensorColumn(Column):
    """A column of numbers. A piece is read once and cut by address, unless its rows do not start
    at whole bytes or it has nulls to fill: then it stays Arrow data, and each batch is read."""

    def __init__(self, name: Any, request: Request, fill: Any, courier: Courier) -> None:
        super().__init__(name)
        self.request, self.fill, self.courier = request, fill, courier
        self._kept = 0  # how many of the first pieces are our own copies
        self._row: tuple[Any, tuple[int, ...]] | None = None
        self._made: list[Tensor] = []

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BridgeError as error:
            if (
                self.name is not None
                and isinstance(error, UnsupportedError)
                and _ODD_DATA.search(str(error))
            ):
                # What the bridge found, with a pipeline's ways out in place of its own.
                found = str(error).partition(". ")[0].rstrip(".")
                fill = "Give a value with fill_null=, pass" if "with nulls" in found else "Pass"
                error.args = (
                    f"{found}. {fill} it through as it is with passthrough=[{self.name!r}], or "
                    "leave it out with columns=.",
                )
            raise naming(error, self.name) from None

    def _of_objects(self, series: Any) -> list[Any]:
        """pandas keeps a column of lists as Python objects, which Arrow gathers into one array."""
        pa = needed("pyarrow", "a pandas column of objects")
        try:
            array = pa.array(series.to_numpy())
        except (pa.ArrowException, OverflowError) as error:
            raise UnsupportedError(f"cannot make Arrow data of its objects: {error}.") from None
        pieces = self._pieces_of(array)
        self._made += [piece for piece in pieces if isinstance(piece, Tensor)]
        return pieces

    def _pieces_of(self, x: Any) -> list[Any]:
        if _is_pandas(x) and str(x.dtype) == "object":
            return self._of_objects(x)
        try:
            reading = read_here(_from_values(x) if isinstance(x, list | tuple | range) else x)
        except UnsupportedError as error:
            chunks = _arrow_chunks(x)
            if self.fill is None or chunks is None or "with nulls" not in str(error):
                raise
            from dlbridge.pipeline.nulls import fix_lengths

            return [fix_lengths(chunk) for chunk in chunks if len(chunk)]
        if not isinstance(reading, Tensor | Chunks):
            raise self._no_rows(x)
        parts = list(reading.parts) if isinstance(reading, Chunks) else [reading]
        return (parts[0]._traits & _capsule.TRAIT_PACKED and _arrow_chunks(x)) or parts

    def add(self, x: Any) -> None:
        with self._explaining():
            pieces = self._pieces_of(x)
        if isinstance(pieces[0], Tensor) and not pieces[0].ndim:
            raise self._no_rows(x)
        self._queue(pieces)

    def whole(self, x: Any) -> Parcel:
        """All of `x`, which need not have rows."""
        with self._explaining():
            return self._parcel(self._pieces_of(x))

    def take(self, rows: int) -> Parcel:
        self._kept = 0
        with self._explaining():
            return self._parcel(list(self._cut(rows)))

    def keep(self) -> None:
        """Stops depending on memory that the source may fill again."""
        if self._start:
            self._queue(list(self._cut(self.rows)))
        for place in range(self._kept, len(self._pieces)):
            self._pieces[place] = self._own(self._pieces[place])
        self._kept = len(self._pieces)

    def _own(self, piece: Any) -> Any:
        if not isinstance(piece, Tensor):
            return copy.deepcopy(piece)
        if is_host(piece.device):
            piece = host_copy(piece, piece.dtype)
            self._made.append(piece)
        return piece

    def _tensor(self, piece: Any) -> Tensor:
        if isinstance(piece, Tensor):
            return piece
        try:
            tensor = read_here(piece)
        except UnsupportedError:
            from dlbridge.pipeline.nulls import filled

            tensor = read_here(filled(piece, self.fill))
            assert isinstance(tensor, Tensor)
            self._made.append(tensor)
        assert isinstance(tensor, Tensor)
        return tensor

    def _parcel(self, pieces: list[Any]) -> Parcel:
        parts = tuple(map(self._tensor, pieces))
        for part in parts:
            row = part.dtype, part.shape[1:]
            self._row = self._row or row
            if row != self._row:
                what = "ragged" if row[0] is self._row[0] else "of two types"
                whose = "the source's" if self.name is None else "its"
                raise UnsupportedError(
                    f"{whose} rows are {what}: {summary(*self._row)}, and later {summary(*row)}."
                )
        made, self._made = self._made, []
        if len(parts) > 1 and not all(is_host(part.device) for part in parts):
            raise DeviceError(
                "a batch would be joined from several arrays on a device. Join them first, or "
                "leave out batch_size."
            )
        reading = parts[0] if len(parts) == 1 else Chunks(parts)
        return self.courier.pack(reading, self.request, self.name, made)
