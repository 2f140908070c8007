"""Deciding what kind of source an object is."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type
from dlbridge.frameworks import framework_of
from dlbridge.pipeline.errors import check_columns, needed
from dlbridge.pipeline.libraries import OPENERS, Columns, stream
from dlbridge.pipeline.pieces import library_of, rows_of
from dlbridge.pipeline.reading import refuse_parts
from dlbridge.pipeline.recipes import Recipe
from dlbridge.pipeline.sources import STEP_BYTES, Source, sliced, whole_batches

_WHOLE = ("__dlpack__", "__array_interface__", "__cuda_array_interface__", "__arrow_c_array__")
_OF_ROWS = ("shape", "num_rows", "column_names")
"""What can be indexed and has one of these is an array or a table, and iterates over rows."""


def _length(x: Any) -> int | None:
    while isinstance(x, Mapping) and x:
        x = next(iter(x.values()))
    try:
        return int(x.shape[0]) if _is_on_disk(x) else len(x)
    except TypeError:
        return None


def _is_whole(x: Any) -> bool:
    kind = type(x)
    is_array = framework_of(kind) is not None or any(hasattr(kind, name) for name in _WHOLE)
    return is_array or library_of(x) in ("awkward", "polars")


def _is_on_disk(x: Any) -> bool:
    """As in HDF5, zarr or xarray, where a slice can be read without the rest."""
    if library_of(x) not in ("zarr", "xarray") and (
        _is_whole(x) or hasattr(type(x), "__arrow_c_stream__")
    ):
        return False
    return hasattr(type(x), "__array__") and bool(getattr(x, "shape", None))


def _in_memory(block: Any) -> Source:
    return Source(lambda: [block], lambda: _length(block), in_memory=True)


def _slice(x: Any, start: int, stop: int) -> Any:
    return np.asanyarray(x[start:stop]) if _is_on_disk(x) else rows_of(x, start, stop)


def _chunk_rows(x: Any) -> int:
    """How many rows are stored together. A part of such a chunk takes as long to read as all."""
    chunks = getattr(x, "chunks", None) if _is_on_disk(x) else None
    first = chunks[0] if isinstance(chunks, tuple) and chunks else 1
    return max(1, max(first) if isinstance(first, tuple) else first)


def _on_disk(arrays: list[Any], rows: int, read: Any, size: int | None) -> Source:
    stored = [x for x in arrays if _is_on_disk(x)]
    width = sum(math.prod(x.shape[1:]) * getattr(x.dtype, "itemsize", 8) for x in stored)
    grain = max(map(_chunk_rows, stored))
    step = whole_batches(max(grain, STEP_BYTES // max(1, width)), size)
    return sliced(rows, read, step, grain)


def _mapping(source: Mapping[Any, Any], columns: Columns, size: int | None) -> Source:
    """One block, unless some of its columns have to be read a slice at a time."""
    check_columns("columns=", columns or (), source)
    chosen = {key: source[key] for key in (source if columns is None else columns)}
    if not any(map(_is_on_disk, chosen.values())):
        return _in_memory(
            source if isinstance(source, MutableMapping) else chosen
        )  # reads .npz once
    if library_of(source) == "xarray":
        axes = {key: x.dims[:1] for key, x in chosen.items()}
        if len(set(axes.values())) > 1:
            raise ArgumentError(
                f"the variables differ in their first dimension: {axes}. Put the rows first with "
                "transpose(), or choose variables with columns=."
            )
    lengths = {key: None if isinstance(x, Mapping) else _length(x) for key, x in chosen.items()}
    rows, *others = set(lengths.values())
    if others or rows is None:
        raise ArgumentError(
            f"the columns differ in length: {lengths}. Choose arrays of one length with columns=."
        )

    def read(start: int, stop: int) -> Any:
        return {key: _slice(x, start, stop) for key, x in chosen.items()}

    return _on_disk(list(chosen.values()), rows, read, size)


def _check_iterable(source: Any) -> None:
    kind = type(source)
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise ArgumentTypeError(
            f"cannot take batches from {a_type(source)}. Pass a table, a path, an array, a dict of "
            "arrays, or an iterable of batches. For a dataset of single samples, use PyTorch's "
            "DataLoader with dl.pipeline.collate."
        )
    if hasattr(kind, "__getitem__") and any(hasattr(kind, name) for name in _OF_ROWS):
        raise ArgumentTypeError(
            f"{a_type(source)} gives single rows, not batches, and is no array or table that "
            "dlbridge can read. Convert it to NumPy or Arrow first."
        )
    if isinstance(source, tuple):
        raise ArgumentTypeError(
            "a tuple could hold columns or batches. Pass columns as a dict, such as "
            "{'x': x, 'y': y}, and batches as a list."
        )


def _are_paths(source: Any) -> bool:
    paths = source if isinstance(source, list | tuple) else [source]
    return bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)


def open_source(source: Any, recipe: Recipe, size: int | None, refilled: bool) -> Source:
    """`size` is the batch size. `refilled` is the user's word about an iterable of theirs."""
    refuse_parts(source, "the source")
    kind = type(source)
    columns = recipe.columns
    if _are_paths(source):
        needed("pyarrow", "reading files")
        from dlbridge.pipeline.files import Files

        return Files(source, recipe, size).source()
    for base in kind.__mro__:
        opener = OPENERS.get((base.__module__ or "").partition(".")[0])
        if opener and (opened := opener(source, columns, size)):
            return opened
    if _is_on_disk(source):
        return _on_disk([source], source.shape[0], lambda *rows: _slice(source, *rows), size)
    if _is_whole(source):
        return _in_memory(source)
    if library_of(source) == "zarr" and hasattr(source, "arrays"):
        source = dict(sorted(source.arrays()))
    if isinstance(source, Mapping):
        return _mapping(source, columns, size)
    if hasattr(source, "__arrow_c_stream__"):
        return Source(lambda: stream(source), once=hasattr(source, "read_next_batch"))
    has_fields = isinstance(source, tuple) and hasattr(source, "_fields")
    if has_fields or (dataclasses.is_dataclass(kind) and not isinstance(source, Iterable)):
        return Source(lambda: [source], in_memory=True)
    _check_iterable(source)
    once = isinstance(source, Iterator)
    return Source(lambda: source, once=once, ready_made=True, refilled=refilled)
