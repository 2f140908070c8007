"""`asarray`, and the hooks through which the core hands over a call that it cannot finish."""

from __future__ import annotations

from typing import Any

import numpy as np

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.bridge.containers import Columns
from dlbridge.bridge.crossing import Walk, carry_out
from dlbridge.bridge.decisions import decide, make_request
from dlbridge.bridge.delivery import make_copy
from dlbridge.bridge.reading import not_an_array
from dlbridge.devices import CUDA_MANAGED, HOST_CODES
from dlbridge.errors import (
    ArgumentError,
    CopyRequiredError,
    RangeError,
    UnsupportedError,
    type_name,
)
from dlbridge.frameworks.numpy import read_array


def _to(x: Any, target: object, *arguments: Any) -> Any:
    *keywords, already_read = arguments
    walk = Walk(make_request(target, *keywords), carry_out)
    return walk.tree(x, "to") if already_read is None else walk.array(x, already_read)


def _one_tensor(walk: Walk, x: Any) -> Tensor | None:
    result = walk.leaf(x)
    if isinstance(result, Columns):
        raise UnsupportedError(
            f"a {type_name(x)} is a table, not one array. Pass one column, or get a dict of them "
            "with dl.to(x, 'dlbridge')."
        )
    return result if walk.arrays else None


def _from_dlpack(x: Any, target: object, *arguments: Any) -> Tensor:
    *keywords, already_read = arguments
    walk = Walk(make_request(target, *keywords), carry_out)
    tensor = _one_tensor(walk, x) if already_read is None else walk.array(x, already_read)
    if tensor is None:
        raise not_an_array("from_dlpack", x)
    return tensor


def _from_python(x: Any, dtype: dtypes.DType | None) -> Tensor:
    try:
        array = np.asarray(x)
        exact = dtype is not None and dtype in dtypes.INTEGERS
        if dtype is not None and (array.dtype.kind == "O" or (exact and array.dtype.kind == "f")):
            array = _from_big_numbers(x, dtype)
    except OverflowError as error:
        raise RangeError(f"cannot make an array of {dtype}: {error}.") from None
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"cannot make an array of this {type_name(x)}: {error}") from None
    return read_array(array)


def _from_big_numbers(x: Any, dtype: dtypes.DType) -> Any:
    """NumPy makes floats or objects of integers that no one dtype holds; convert each directly."""
    objects = np.asarray(x, dtype=object)
    numbers = [value.item() if isinstance(value, np.generic) else value for value in objects.flat]
    if all(isinstance(value, int | float) for value in numbers):
        return np.array(numbers, dtype.dtype).reshape(objects.shape)
    return np.asarray(x)


def asarray(
    x: Any, /, *, dtype: object = None, device: object = None, copy: bool | None = None
) -> Tensor:
    """A Tensor from an array of any kind, a buffer, Arrow data, a number or nested lists.

    Memory is shared as by `to`. Python numbers become bool, int64, float64 or complex128.

    >>> dl.asarray([[1, 2], [3, 4]], dtype="int8")
    Tensor([[1, 2],
            [3, 4]], dtype=int8)
    """
    request = make_request("dlbridge", copy, device, dtype, False, None, None)
    tensor = _one_tensor(Walk(request, carry_out), memoryview(x) if type(x) is bytes else x)
    if tensor is not None:
        return tensor
    if copy is False:
        raise CopyRequiredError(
            f"cannot share a {type_name(x)}: it holds no array memory. Leave out copy=False.",
            ("target_copies",),
        )
    # Into aligned memory of our own, which every framework can share. Nothing crosses, so an audit
    # does not count it.
    built = _from_python(x, request.dtype)
    result: Tensor = make_copy(None, built, decide(built, request._replace(copy=True)))
    return result


def _export_copy(tensor: Tensor, device: tuple[int, int], copy: bool | None) -> Tensor:
    return _capsule.from_dlpack(tensor, device=device, copy=copy)


def _array(tensor: Tensor, dtype: Any, copy: bool | None) -> Any:
    if tensor.device._pair[0] not in (*HOST_CODES, CUDA_MANAGED):
        raise UnsupportedError(
            f"cannot read a tensor on {tensor.device} from the host. Copy it with "
            "dl.to(t, 'numpy')."
        )
    if dtype is None or np.dtype(dtype) == tensor.dtype._numpy:
        return _capsule.to(tensor, "numpy", copy=copy)
    return np.array(_capsule.to(tensor, "numpy"), dtype, copy=copy)  # NumPy's cast, NumPy's rules


_capsule.install(to=_to, from_dlpack=_from_dlpack, export_copy=_export_copy, array=_array)
