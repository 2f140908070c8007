"""NVIDIA Warp. It takes legacy capsules with any strides, and arrays of one to four axes."""

from __future__ import annotations

from typing import Any

import warp

from dlbridge import dtypes
from dlbridge._capsule import Tensor
from dlbridge.devices import CPU, CUDA
from dlbridge.errors import UnsupportedError
from dlbridge.frameworks.base import Framework
from dlbridge.tensors import summary

_MOST_AXES = 4

warp.init()  # from_dlpack, unlike Warp's constructors, does not do this


def _from_dlpack(tensor: Tensor) -> Any:
    if not 1 <= tensor.ndim <= _MOST_AXES:
        raise UnsupportedError(
            f"Warp cannot hold {summary(tensor.dtype, tensor.shape)}: its arrays have 1 to "
            f"{_MOST_AXES} axes. Reshape the array first."
        )
    return warp.from_dlpack(tensor)


FRAMEWORK = Framework(
    name="warp",
    title="Warp",
    array_types=(warp.array,),
    from_dlpack=_from_dlpack,
    layout="any",
    dtypes=[
        dtype
        for dtype in dtypes.STANDARD + dtypes.named("bfloat16")
        if hasattr(warp, dtype.name) and dtype.code != dtypes.COMPLEX
    ],
    devices=(CPU, CUDA) if warp.is_cuda_available() else (CPU,),
)
