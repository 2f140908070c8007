"""Every kind of source, as a stream of blocks: tables, arrays, or containers of arrays."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type
from dlbridge.frameworks import framework_of
from dlbridge.pipeline.errors import check_columns, needed

_ROWS = 8192
_WHOLE = ("__dlpack__", "__array_interface__", "__cuda_array_interface__", "__arrow_c_array__")


class Source(NamedTuple):
    blocks: Iterable[Any]
    rows: Callable[[], int | None] = lambda: None
    """The total, where it is known without reading the data."""
    ready_made: bool = False
    """Whether the blocks are the user's own batches, in memory that they may fill again."""
    in_memory: bool = False
    """Whether it is one block that is there already."""


def _length(x: Any) -> int | None:
    while isinstance(x, Mapping) and x:
        x = next(iter(x.values()))
    try:
        return len(x)
    except TypeError:
        return None


def _stream(source: Any) -> Iterator[Any]:
    pa = needed("pyarrow", "reading Arrow data")
    try:
        # PyArrow's own reader is used as it is: through the C interface, memory becomes read-only.
        own = isinstance(source, pa.RecordBatchReader)
        reader = source if own else pa.RecordBatchReader.from_stream(source)
    except pa.ArrowInvalid:  # a stream of one column, such as a polars Series
        yield pa.chunked_array(source)
    else:
        yield from reader


def _standard_tensors(column: Any) -> Any:
    """Ray has tensor types of its own, which are lists with a shape."""
    kind = column.type
    if not getattr(kind, "extension_name", "").startswith("ray.data.arrow_tensor"):
        return column
    pa = needed("pyarrow", "reading Arrow data")
    standard = pa.fixed_shape_tensor(kind.storage_type.value_type, kind.shape)
    rows = (chunk.storage.cast(standard.storage_type) for chunk in column.chunks)
    return pa.chunked_array(map(standard.wrap_array, rows), standard)


def _ray(dataset: Any, columns: Sequence[str] | None) -> Iterator[Any]:
    if columns is not None and hasattr(dataset, "select_columns"):
        check_columns("columns=", columns, dataset.columns() or ())
        dataset = dataset.select_columns(list(columns))
    for table in filter(len, dataset.iter_batches(batch_size=None, batch_format="pyarrow")):
        yield dict(zip(table.column_names, map(_standard_tensors, table.columns), strict=True))


def _scan(dataset: Any, columns: Sequence[str] | None) -> Iterator[Any]:
    check_columns("columns=", columns or (), dataset.schema.names)
    yield from dataset.to_batches(columns=columns, batch_readahead=1, fragment_readahead=1)


def _is_whole(kind: type) -> bool:
    return framework_of(kind) is not None or any(hasattr(kind, name) for name in _WHOLE)


def _is_on_disk(x: Any) -> bool:
    """As in HDF5 or Zarr. Iterating over such an array would give rows, not batches."""
    kind = type(x)
    in_memory = _is_whole(kind) or hasattr(kind, "__arrow_c_stream__")
    return hasattr(kind, "__array__") and not in_memory and bool(getattr(x, "shape", None))


def _slice(x: Any, start: int, rows: int) -> Any:
    part = getattr(x, "iloc", x)[start : start + rows]
    return np.asanyarray(part) if _is_on_disk(x) else part


def _mapping(source: Mapping[Any, Any], columns: Sequence[Any] | None, step: int) -> Source:
    """One block, unless some of its columns have to be read a slice at a time."""
    check_columns("columns=", columns or (), source)
    chosen = {key: source[key] for key in source if columns is None or key in columns}
    if not any(map(_is_on_disk, chosen.values())):
        block = source if isinstance(source, MutableMapping) else chosen  # an .npz is read once
        return Source([block], lambda: _length(block), in_memory=True)
    lengths = {key: None if isinstance(x, Mapping) else _length(x) for key, x in chosen.items()}
    rows, *others = set(lengths.values())
    if others or rows is None:
        raise ArgumentError(
            f"the columns differ in length: {lengths}. Choose arrays of one length with columns=."
        )
    starts = range(0, rows, step)
    blocks = ({key: _slice(x, start, step) for key, x in chosen.items()} for start in starts)
    return Source(blocks, lambda: rows)


def _check_iterable(source: Any) -> None:
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise ArgumentTypeError(
            f"cannot take batches from {a_type(source)}. Pass Arrow data, a path, an array, a "
            "dict of arrays, or an iterable of batches."
        )
    if isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
        raise ArgumentTypeError(
            "cannot take batches from several paths. Pass their folder, or "
            "pyarrow.dataset.dataset(paths)."
        )
    if isinstance(source, tuple):
        raise ArgumentTypeError(
            "a tuple could hold columns or batches. Pass columns as a dict, such as "
            "{'x': x, 'y': y}, and batches as a list."
        )


def open_source(source: Any, columns: Sequence[Any] | None, batch_size: int | None) -> Source:
    kind, step = type(source), batch_size or _ROWS
    if isinstance(source, str | os.PathLike):
        needed("pyarrow", "reading files")
        from dlbridge.pipeline.files import Files

        files = Files(os.fspath(source), columns)
        return Source(files.tables(batch_size), files.rows)
    if kind.__module__.startswith("ray.data") and hasattr(source, "iter_batches"):
        return Source(_ray(source, columns))
    if kind.__module__.startswith("pyarrow") and hasattr(source, "get_fragments"):
        return Source(_scan(source, columns))
    if _is_whole(kind):
        return Source([source], lambda: _length(source), in_memory=True)
    if isinstance(source, Mapping):
        return _mapping(source, columns, step)
    if hasattr(source, "__arrow_c_stream__"):
        # DuckDB would run its query to answer len().
        return Source(_stream(source), lambda: _length(source) if hasattr(kind, "height") else None)
    if _is_on_disk(source):
        rows = source.shape[0]
        return Source((_slice(source, start, step) for start in range(0, rows, step)), lambda: rows)
    has_fields = isinstance(source, tuple) and hasattr(source, "_fields")
    if has_fields or (dataclasses.is_dataclass(kind) and not isinstance(source, Iterable)):
        return Source([source], in_memory=True)
    _check_iterable(source)
    return Source(source, ready_made=True)
