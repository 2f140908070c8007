"""Putting a value in the place of Arrow's nulls, at any depth of nesting."""

from __future__ import annotations

import numbers
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlbridge.errors import CastError, UnsupportedError
from dlbridge.frameworks.pyarrow import is_list


def _scalar(value: Any, kind: Any) -> Any:
    """Floats may round. Arrow's own cast would also make True of -1, and infinity of 1e300."""
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise UnsupportedError(f"cannot fill Arrow data of type {kind}, which is no number type.")
    dtype = np.dtype(kind.to_pandas_dtype())
    if isinstance(value, numbers.Real | np.bool_):
        with suppress(ArithmeticError, ValueError), np.errstate(over="raise", invalid="raise"):
            held = np.array([value], dtype)
            if dtype.kind == "f" or held.item() == value:
                return pa.array(held)[0]
    raise CastError(
        f"fill_null={value!r} is no value of {dtype}. Give this column one of its own, as in "
        "fill_null={name: value}."
    )


def _fixed_type(array: Any) -> Any:
    kind = array.type
    if not is_list(kind):
        return kind
    if pa.types.is_fixed_size_list(kind):
        lengths = [kind.list_size]
    else:
        lengths = pc.unique(pc.list_value_length(array).drop_null()).to_pylist()
    if len(lengths) != 1:
        what = "ragged" if lengths else "all null, so their length is unknown"
        raise UnsupportedError(f"cannot fill the nulls of lists that are {what}.")
    return pa.list_(_fixed_type(array.flatten()), lengths[0])


def fix_lengths(array: Any) -> Any:
    """Gives lists, at every depth, their one length, so that a null row has that length too."""
    kind = _fixed_type(array)
    return array if kind == array.type else array.cast(kind)


def filled(array: Any, value: Any) -> Any:
    """`array` with `value` for each null, and for each element of a null row."""
    if isinstance(array, pa.ExtensionArray):
        return pa.ExtensionArray.from_storage(
            array.type, filled(array.storage, value).cast(array.type.storage_type)
        )
    if not is_list(array.type):
        return array.fill_null(_scalar(value, array.type)) if array.null_count else array
    array = fix_lengths(array)
    size = array.type.list_size
    values = array.values.slice(array.offset * size, len(array) * size)
    if array.null_count:
        present = np.repeat(array.is_valid().to_numpy(zero_copy_only=False), size)
        values = pc.if_else(present, values, pa.scalar(None, values.type))
    return pa.FixedSizeListArray.from_arrays(filled(values, value), size)
