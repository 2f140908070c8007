"""Arrow data, from PyArrow or from anything with the Arrow PyCapsule interface.

Buffers are read by offset and length: `.values` ignores a slice, `.flatten()` drops null rows, and
`.to_numpy()` turns nullable integers into floats.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyarrow as pa

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.devices import CPU, Device
from dlbridge.errors import (
    ExchangeError,
    MalformedError,
    RaggedListsError,
    UnsupportedError,
    a_type,
)
from dlbridge.frameworks.base import Chunks, Consumer, Framework, Reading
from dlbridge.frameworks.numpy import read_array
from dlbridge.spellings import Spellings
from dlbridge.tensors import add_traits, as_immutable

_DTYPES = dtypes.FLOATS + dtypes.INTEGERS + dtypes.named("bool")
_BY_ID = {pa.from_numpy_dtype(dtype.dtype).id: dtype for dtype in _DTYPES}
_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_BYTE = dtypes.BY_NAME["uint8"]._key


def _refuse_nulls(array: Any) -> None:
    if array.null_count:
        raise UnsupportedError(
            f"cannot exchange Arrow data with nulls ({array.null_count} of {len(array)} values "
            f"of {array.type}): a tensor has none. Use .fill_null(value) or .drop_null()."
        )


def _row_length(array: Any) -> tuple[int, int]:
    """Where the rows of a list array start in its values, and their one length."""
    if pa.types.is_fixed_size_list(array.type):
        return array.offset * array.type.list_size, array.type.list_size
    if not len(array):
        return 0, 0
    offsets = array.offsets.to_numpy()
    lengths = np.diff(offsets)
    if lengths.min() != lengths.max():
        raise RaggedListsError(
            f"cannot exchange ragged Arrow lists as one dense array: their lengths run from "
            f"{lengths.min()} to {lengths.max()}. Pad them, or pass dl.ragged(column)."
        )
    return int(offsets[0]), int(lengths[0])


def is_list(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_fixed_size_list(kind) or types.is_list(kind) or types.is_large_list(kind))


def _innermost(array: Any) -> tuple[Any, list[int], list[int]]:
    """The flat values under an array, its shape as stored, and the order of its axes."""
    shape, order = [len(array)], [0]
    while True:
        _refuse_nulls(array)
        kind = array.type
        if isinstance(kind, pa.FixedShapeTensorType):
            extents, permutation = kind.shape, kind.permutation or range(len(kind.shape))
            array = array.storage
        elif is_list(kind):
            extents, permutation = None, [0]
        elif isinstance(kind, getattr(pa, "Bool8Type", ())) or kind.id in _BY_ID:
            return array, shape, order
        else:
            what = "string data" if "string" in str(kind) else "data"
            raise UnsupportedError(
                f"cannot exchange Arrow {what} of type {kind}: only numbers, booleans and lists "
                "of them are tensors. Convert it with .cast(), or leave it out."
            )
        start, length = _row_length(array)
        array = array.values.slice(start, len(array) * length)
        order += [len(shape) + axis for axis in permutation]
        shape += [length] if extents is None else extents


def _traits_of(buffer: Any) -> int:
    if not buffer.is_cpu:
        raise UnsupportedError("cannot exchange Arrow data on a device. Copy it to the CPU first.")
    # Data that came through the C interface is never "mutable", and may be a read-only mapping.
    return _capsule.TRAIT_IMMUTABLE | (0 if buffer.is_mutable else _capsule.TRAIT_PROTECTED)


def _read_chunk(array: Any) -> Tensor:
    values, shape, order = _innermost(array)
    dtype = _BY_ID.get(values.type.id, dtypes.BY_NAME["bool"])
    strides = [math.prod(shape[axis + 1 :]) for axis in order]
    shape = [shape[axis] for axis in order]
    buffer = values.buffers()[1]
    if buffer is None or not math.prod(shape):
        return _capsule.empty(shape, dtype._key)
    width = 1 if pa.types.is_boolean(values.type) else dtype.bits
    if len(values) != math.prod(shape) or (values.offset + len(values)) * width > 8 * buffer.size:
        raise MalformedError("the Arrow array is malformed: its buffer is shorter than its shape.")
    traits = _traits_of(buffer) | (_capsule.TRAIT_PACKED if width == 1 else 0)
    byte, bit = divmod(values.offset * width, 8)
    address = buffer.address + byte
    return _capsule.describe(address, shape, strides, dtype._key, (CPU, 0), traits, buffer, bit)


def _read_chunked(chunked: Any) -> Reading:
    _refuse_nulls(chunked)
    chunks = [chunk for chunk in chunked.chunks if len(chunk)] or [pa.nulls(0, chunked.type)]
    parts = tuple(map(_read_chunk, chunks))
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise RaggedListsError(
            f"cannot exchange ragged Arrow lists as one dense array: their rows have the shapes "
            f"{sorted(shapes)}. Pad them, or pass dl.ragged(column)."
        )
    return parts[0] if len(parts) == 1 else Chunks(parts)


def _columns(names: list[str], columns: list[Any]) -> dict[str, Any]:
    if len(set(names)) != len(names):
        raise UnsupportedError(f"cannot make a dict of the columns {names}: rename the repeated.")
    return dict(zip(names, columns, strict=True))


def _read(x: Any, consumer: Consumer) -> Reading:
    if isinstance(x, pa.Table | pa.RecordBatch):
        return _columns(x.column_names, x.columns)
    if isinstance(x, pa.Scalar):
        row = _read_chunk(pa.repeat(x, 1))
        traits = row._traits & _capsule.TRAIT_PACKED | _capsule.TRAIT_PRODUCER_COPIED
        shape, strides = row.shape[1:], row.strides[1:]
        return _capsule.describe(
            row.data_ptr, shape, strides, row.dtype._key, (CPU, 0), traits, row
        )
    if isinstance(x, pa.Tensor):
        tensor = as_immutable(read_array(x.to_numpy()))
        return tensor if x.is_mutable else add_traits(tensor, _capsule.TRAIT_PROTECTED)
    if isinstance(x, pa.Buffer):
        return _capsule.describe(x.address, (x.size,), None, _BYTE, (CPU, 0), _traits_of(x), x)
    if pa.types.is_struct(x.type):
        _refuse_nulls(x)
        return _columns([field.name for field in x.type], x.flatten())
    return _read_chunked(x) if isinstance(x, pa.ChunkedArray) else _read_chunk(x)


def as_pyarrow(x: Any) -> Any:
    """A Series of pandas 2 has neither method of the interface, but PyArrow knows it."""
    is_stream = hasattr(x, "__arrow_c_stream__") and not hasattr(x, "__arrow_c_array__")
    return pa.chunked_array(x) if is_stream else pa.array(x)


def read_interface(x: Any, consumer: Consumer) -> Reading:
    """Reads an object with `__arrow_c_array__` or `__arrow_c_stream__`."""
    if isinstance(x, pa.RecordBatchReader) and not consumer.consume:
        raise ExchangeError("cannot look into a stream without using it up. Pass x.read_all().")
    try:
        array = as_pyarrow(x)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ExchangeError(f"cannot read {a_type(x)} as Arrow data: {error}") from error
    return _read(array, consumer)


def _from_dlpack(tensor: Tensor) -> Any:
    """One axis gives an Array, and more give a column of fixed-shape tensors."""
    traits = tensor._traits & _capsule.TRAITS_READ_ONLY
    raw = _capsule.describe(
        tensor.data_ptr, (tensor.nbytes,), None, _BYTE, (CPU, 0), traits, tensor
    )
    element = pa.from_numpy_dtype(tensor.dtype.dtype)
    buffer = pa.py_buffer(_capsule.as_ndarray(raw))
    values = pa.Array.from_buffers(element, tensor.size, [None, buffer], null_count=0)
    if tensor.ndim == 1:
        return values
    kind = pa.fixed_shape_tensor(element, tensor.shape[1:])
    rows = pa.Array.from_buffers(kind.storage_type, tensor.shape[0], [None], children=[values])
    return pa.ExtensionArray.from_storage(kind, rows)


def _scalar(array: Any, device: Device) -> Any:
    return pa.array(array.reshape(1))[0]


FRAMEWORK = Framework(
    name="pyarrow",
    title="Arrow",
    array_types=(
        pa.Array,
        pa.ChunkedArray,
        pa.Table,
        pa.RecordBatch,
        pa.Tensor,
        pa.Scalar,
        pa.Buffer,
    ),
    from_dlpack=_from_dlpack,
    layout="row_major",
    read_only="always",
    dtypes=_DTYPES,
    packing=_capsule.PACKING_BOOLS,
    spellings=Spellings(dtype=lambda spec: _NAMES.get(str(spec), str(spec))),
    copies_scalars=True,
    from_numpy=_scalar,
    route_names=("buffers", "buffers"),
    read=_read,
)
