"""Whether two Tensors have a byte in common."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.devices import CUDA, CUDA_MANAGED, HOST_CODES
from dlbridge.tensors import extent, stride_bits

_EFFORT = 10**6
_ONE_ADDRESS_SPACE = (*HOST_CODES, CUDA, CUDA_MANAGED)


def _outline(tensor: Tensor) -> Any:
    """A NumPy array over the same addresses. It is never read, so they may be a device's."""
    width, unit = stride_bits(tensor)
    if tensor._traits & _capsule.TRAIT_PACKED:
        first, end = extent(tensor)
        layout = {"data": (first, True), "shape": (end - first,), "typestr": "|V1"}
    else:
        layout = {
            "data": (tensor.data_ptr, True),
            "shape": tensor.shape,
            "strides": tuple(stride * unit // 8 for stride in tensor.strides),
            "typestr": f"|V{width // 8}",
        }
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, **layout}))


def overlaps(a: Tensor, b: Tensor) -> bool:
    unified = a.device._pair[0] in _ONE_ADDRESS_SPACE and b.device._pair[0] in _ONE_ADDRESS_SPACE
    if not (a.size and b.size and (unified or a.device == b.device)):
        return False
    (a_first, a_end), (b_first, b_end) = extent(a), extent(b)
    if a_end <= b_first or b_end <= a_first:
        return False
    try:
        return bool(np.shares_memory(_outline(a), _outline(b), max_work=_EFFORT))  # type: ignore[call-arg,arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True
