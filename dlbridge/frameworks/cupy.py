"""CuPy."""

from __future__ import annotations

from typing import Any

import cupy

from dlbridge import dtypes
from dlbridge.devices import CUDA, CUDA_MANAGED, ROCM, Device
from dlbridge.dtypes import DType
from dlbridge.frameworks.base import Framework


def _current_stream(code: int, index: int) -> int:
    handle: int = cupy.cuda.get_current_stream(index).ptr
    return handle or (0 if code == ROCM else 1)


def _convert(x: Any, dtype: DType, device: Device) -> Any:
    with x.device:
        return x.astype(dtype.dtype, order="C", copy=True)


FRAMEWORK = Framework(
    name="cupy",
    title="CuPy",
    array_types=(cupy.ndarray,),
    from_dlpack=cupy.from_dlpack,
    layout="any",
    dtypes=dtypes.STANDARD + dtypes.named("bfloat16"),
    devices=(ROCM,) if cupy.cuda.runtime.is_hip else (CUDA, CUDA_MANAGED),
    current_stream=_current_stream,
    convert=_convert,
)
