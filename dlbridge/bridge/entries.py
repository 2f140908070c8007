"""`asarray`, and the hooks through which the core hands over a call that it cannot finish."""

from __future__ import annotations

from typing import Any

import numpy as np

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.bridge.containers import Columns
from dlbridge.bridge.crossing import Walk, carry_out
from dlbridge.bridge.decisions import decide, make_request
from dlbridge.bridge.delivery import make_copy
from dlbridge.bridge.literals import read_literal
from dlbridge.bridge.reading import not_an_array
from dlbridge.devices import CUDA_MANAGED, HOST_CODES
from dlbridge.errors import CopyRequiredError, UnsupportedError, a_type


def _to(x: Any, target: object, *arguments: Any) -> Any:
    *keywords, already_read = arguments
    walk = Walk(make_request(target, *keywords), carry_out)
    return walk.tree(x, "to") if already_read is None else walk.array(x, already_read)


def _one_tensor(walk: Walk, x: Any) -> Tensor | None:
    result = walk.leaf(x)
    if isinstance(result, Columns):
        raise UnsupportedError(
            f"{a_type(x)} is a table, not one array. Pass one column, or get a dict of them "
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


def asarray(
    x: Any, /, *, dtype: object = None, device: object = None, copy: bool | None = None
) -> Tensor:
    """A Tensor from an array of any kind, a buffer, Arrow data, a number or nested lists.

    Memory is shared as by `to`. Python numbers become bool, int64, float64 or complex128;
    integers that only uint64 holds become that, and larger ones raise.

    >>> dl.asarray([[1, 2], [3, 4]], dtype="int8")
    Tensor([[1, 2],
            [3, 4]], dtype=int8)
    """
    if type(x) is np.ndarray and device is None:  # the core needs no help with these
        return _capsule.to(x, "dlbridge", dtype=dtype, copy=copy)  # type: ignore[no-any-return]
    request = make_request("dlbridge", copy, device, dtype, False, None, None)
    tensor = _one_tensor(Walk(request, carry_out), memoryview(x) if type(x) is bytes else x)
    if tensor is not None:
        return tensor
    if copy is False:
        raise CopyRequiredError(
            f"cannot share {a_type(x)}: it holds no array memory. Leave out copy=False.",
            ("target_copies",),
        )
    # Into aligned memory of our own, which every framework can share. Nothing crosses, so an audit
    # does not count it.
    built = read_literal(x, request.dtype)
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
