"""Putting a value in the place of Arrow's nulls, at any depth of nesting."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlbridge.errors import CastError, UnsupportedError
from dlbridge.frameworks.pyarrow import is_list


def _scalar(value: Any, kind: Any) -> Any:
    try:
        return pa.scalar(value).cast(kind)
    except (pa.ArrowException, OverflowError, TypeError):
        raise CastError(
            f"fill_null={value!r} is no value of {kind}. Give this column one of its own, as in "
            "fill_null={name: value}."
        ) from None


def fix_lengths(array: Any) -> Any:
    """Gives lists their one length, so that a null row has that length too."""
    if not is_list(array.type):
        return array
    if pa.types.is_fixed_size_list(array.type) or not array.null_count:
        return array
    lengths = pc.unique(pc.list_value_length(array).drop_null()).to_pylist()
    if len(lengths) != 1:
        what = "ragged" if lengths else "all null, so their length is unknown"
        raise UnsupportedError(f"cannot fill null rows of lists that are {what}.")
    return array.cast(pa.list_(array.type.value_field, lengths[0]))


def filled(array: Any, value: Any) -> Any:
    """`array` with `value` for each null, and for each element of a null row."""
    if isinstance(array, pa.ExtensionArray):
        return pa.ExtensionArray.from_storage(
            array.type, filled(array.storage, value).cast(array.type.storage_type)
        )
    if not is_list(array.type):
        return array.fill_null(_scalar(value, array.type)) if array.null_count else array
    array = fix_lengths(array)
    if not pa.types.is_fixed_size_list(array.type):
        offsets = array.offsets.to_numpy()
        return pa.LargeListArray.from_arrays(offsets - offsets[0], filled(array.flatten(), value))
    size = array.type.list_size
    values = array.values.slice(array.offset * size, len(array) * size)
    if array.null_count:
        present = np.repeat(array.is_valid().to_numpy(zero_copy_only=False), size)
        values = pc.if_else(present, values, pa.scalar(None, values.type))
    return pa.FixedSizeListArray.from_arrays(filled(values, value), size)
