"""NumPy, through its C API. With ml_dtypes it views bfloat16, float8 and smaller types too."""

from __future__ import annotations

from typing import Any

import numpy as np

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.errors import TextError, UnsupportedError
from dlbridge.frameworks.base import Consumer, Framework
from dlbridge.tensors import add_traits

_REFUSALS = {
    "O": ("an object array", "Convert it to numbers with .astype()"),
    "S": ("a string array", "Encode the text as numbers first"),
    "U": ("a string array", "Encode the text as numbers first"),
    "T": ("a string array", "Encode the text as numbers first"),
    "M": ("a datetime array", "Pass its ticks with .view('int64')"),
    "m": ("a timedelta array", "Pass its ticks with .view('int64')"),
    "V": ("a structured array", "Pass its fields one by one, as x['name']"),
}


def is_masked(kind: type) -> bool:
    """Whether its arrays have a mask of their own: NumPy's, astropy's, marray's and the like."""
    return hasattr(kind, "mask") and not callable(kind.mask)


def refuse_if_masked(x: Any) -> None:
    """netCDF's `mask` is a switch. While it is off, values are read with no mask."""
    if is_masked(type(x)) and (mask := getattr(x, "mask", True)) is not None and mask is not False:
        raise UnsupportedError(
            "cannot exchange a masked array: the mask would be lost. Pass x.filled(value), or its "
            "data and x.mask side by side."
        )


def _route(kind: type) -> dict[str, Any] | None:
    if issubclass(kind, np.generic):  # not yet an array, even for NumPy
        return {"route": _capsule.ROUTE_PYTHON, "home": None}
    return None if is_masked(kind) else {"route": _capsule.ROUTE_NDARRAY}


def _is_text(array: Any) -> bool:
    """Objects count if they are strings, of which some may be missing: None, or NaN in pandas."""
    if array.dtype.kind != "O":
        return array.dtype.kind in "SUT"
    others = [x for x in array.flat if not isinstance(x, str | bytes)]
    are_missing = all(x is None or (isinstance(x, float) and x != x) for x in others)
    return are_missing and (len(others) < array.size or not array.size)


def read_array(array: Any) -> Tensor:
    tensor = _capsule.read_ndarray(array)
    if tensor is None:
        kind = array.dtype.kind if array.dtype.isbuiltin != 2 else ""
        what, advice = _REFUSALS.get(kind, ("this array", "Cast it with .astype()"))
        raise (TextError if _is_text(array) else UnsupportedError)(
            f"cannot exchange {what} (dtype {array.dtype}): DLPack has no such type. {advice}."
        )
    return tensor


def read_scalar(scalar: Any) -> Tensor:
    """A copy that is aligned, so that no target needs another."""
    value = read_array(np.asarray(scalar))
    own = _capsule.empty((), value.dtype._key)
    _capsule.copy(own, value)
    return add_traits(own, _capsule.TRAIT_PRODUCER_COPIED)


def _read(x: Any, consumer: Consumer) -> Tensor:
    refuse_if_masked(x)
    if not isinstance(x, np.generic):
        return read_array(x)
    copied = read_scalar(x)
    if copied.dtype in dtypes.STANDARD:  # these lend their own bytes
        return _capsule.read_buffer(x)
    return copied


FRAMEWORK = Framework(
    name="numpy",
    title="NumPy",
    array_types=(np.ndarray, np.generic),
    from_dlpack=_capsule.as_ndarray,
    layout="byte_strides",
    alignment=1,
    read_only="honoured",
    dtypes=dtypes.STANDARD,
    more_dtypes=lambda dtype: dtype._numpy is not None,
    device_of=lambda _: "cpu",
    way=_capsule.WAY_NDARRAY,
    route=_route,
    route_names=("C API", "C API"),
    read=_read,
)
