"""Arrow's lists, as ragged arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from dlbridge.errors import ArgumentTypeError, ExchangeError, a_type
from dlbridge.frameworks.parts.forms import Rows, refusal
from dlbridge.frameworks.pyarrow import (
    as_pyarrow,
    is_list,
    is_view,
    values_in_order,
    wraps_lists,
)


def _values_and_offsets(chunk: Any) -> tuple[Any, Any]:
    chunk = chunk.storage if wraps_lists(chunk.type) else chunk
    if not len(chunk):  # which may have no offsets at all
        width = np.int64 if pa.types.is_large_list(chunk.type) else np.int32
        return pa.nulls(0, chunk.type.value_type), np.zeros(1, width)
    if pa.types.is_fixed_size_list(chunk.type):
        rows = np.arange(chunk.offset, chunk.offset + len(chunk) + 1, dtype=np.int64)
        return chunk.values, rows * chunk.type.list_size
    if not is_view(chunk.type):
        return chunk.values, chunk.offsets
    values = values_in_order(chunk)
    offsets = np.concatenate([[0], chunk.sizes.to_numpy().cumsum(dtype=np.int64)])
    return chunk.flatten() if values is None else values, offsets


def take_apart(x: Any) -> Rows:
    """`x` is a column of PyArrow's, or of any library with the Arrow interface."""
    try:
        column = x if isinstance(x, pa.Array | pa.ChunkedArray) else as_pyarrow(x)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ExchangeError(f"cannot read {a_type(x)} as a column of lists: {error}") from error
    is_tensors = isinstance(column.type, pa.FixedShapeTensorType)  # whose rows are stored flat
    if is_tensors or not (is_list(column.type) or wraps_lists(column.type)):
        raise ArgumentTypeError(
            f"a ragged array is made from a column of lists, not of {column.type}. Pass one column "
            "whose type is list, large_list, fixed_size_list or list_view."
        )
    if column.null_count:
        raise refusal(
            f"Arrow lists with null rows ({column.null_count} of {len(column)}): a ragged array "
            "has none",
            "Use .fill_null([]) or .drop_null()",
        )
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    chunks = [chunk for chunk in chunks if len(chunk)] or [pa.nulls(0, column.type)]
    is_gathered = is_view(column.type) and any(values_in_order(each) is None for each in chunks)
    return Rows("pyarrow", list(map(_values_and_offsets, chunks)), True, is_gathered)


def make_ragged(values: Any, offsets: Any, host_offsets: object = None) -> Any:
    kind = pa.LargeListArray if offsets.type == pa.int64() else pa.ListArray
    return kind.from_arrays(offsets, values)
