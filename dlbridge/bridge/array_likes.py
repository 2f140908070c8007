"""Arrays that offer only `__array__`, such as those of xarray, h5py, zarr and dask.

Some lend their memory and others make a copy, and not all of those say so under `copy=False`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.devices import CPU
from dlbridge.errors import a_type
from dlbridge.frameworks.numpy import read_array, refuse_if_masked
from dlbridge.tensors import add_traits


def _is_computed(x: Any) -> bool:
    return hasattr(x, "__dask_graph__") and x.__dask_graph__() is not None


def _copied(x: Any) -> Any:
    if not _is_computed(x):
        return x.__array__()
    # Dask's `__array__` drops a mask, and a result may be the very memory that it was made from.
    return np.array(x.compute(), subok=True)


def _lent(x: Any) -> Any:
    """An ndarray from `x`, if it claims to need no copy for one."""
    if _is_computed(x):
        return None
    try:
        return x.__array__(copy=False)
    except TypeError:  # from before NumPy 2
        return x.__array__()
    except ValueError:
        return None


def _as_tensor(array: Any) -> Tensor:
    if not isinstance(array, np.ndarray | np.generic):
        raise TypeError(f"its __array__ gave {a_type(array)}")
    refuse_if_masked(array)
    return read_array(np.asarray(array))


def _lent_or_copied(first: Any, second: Any) -> Tensor:
    """From two readings of one object. Two copies lie apart, whatever the object claims."""
    tensor = _as_tensor(first)
    is_lent = tensor.data_ptr == _as_tensor(second).data_ptr
    return tensor if is_lent else add_traits(tensor, _capsule.TRAITS_COPIED)


def _outline(x: Any) -> Tensor | None:
    """What a copy would be, with no memory. None if that takes reading it."""
    if not isinstance(getattr(x, "dtype", None), np.dtype) or not hasattr(x, "shape"):
        return None
    if not all(isinstance(extent, int | np.integer) for extent in x.shape):
        return None
    key = read_array(np.empty(0, x.dtype)).dtype._key
    traits = _capsule.TRAIT_ABSENT | _capsule.TRAITS_COPIED
    return _capsule.describe(0, x.shape, None, key, (CPU, 0), traits, None)


def read_array_like(x: Any, needs_values: bool) -> Tensor:
    if (array := _lent(x)) is not None:
        return _lent_or_copied(array, _lent(x))
    if not needs_values and (outline := _outline(x)) is not None and outline.size:
        return outline
    return add_traits(_as_tensor(_copied(x)), _capsule.TRAITS_COPIED)


def read_if_numbers(x: Any) -> Tensor | None:
    """For an object with `__array__` and no shape or dtype, which need not be an array at all."""
    try:
        array = x.__array__()
    except MemoryError:
        raise
    except Exception:
        return None
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OSUTMm" or array.dtype.names:
        return None
    refuse_if_masked(x)
    return _lent_or_copied(array, x.__array__())
