"""CuPy, through capsules. It ignores the read-only flag, and takes no pinned memory."""

from __future__ import annotations

from typing import Any

import cupy

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.devices import CUDA, CUDA_MANAGED, ROCM, Device
from dlbridge.dtypes import DType
from dlbridge.errors import UnsupportedError
from dlbridge.frameworks.base import Consumer, Framework
from dlbridge.tensors import add_traits


def _read(x: Any, consumer: Consumer) -> Tensor:
    if x.dtype.name not in dtypes.BY_NAME:
        raise UnsupportedError(
            f"cannot exchange a CuPy array of {x.dtype}: DLPack has no such type."
        )
    # Its export would round these strides down, and so describe other memory.
    if any(s % x.itemsize for s, n in zip(x.strides, x.shape, strict=True) if n > 1):
        with x.device:
            return add_traits(_read(x.copy(), consumer), _capsule.TRAIT_PRODUCER_COPIED)
    with x.device:  # its export orders the current stream of the current device
        return _capsule.read_protocol(x, consumer.target, consumer.stream)


def _from_dlpack(tensor: Tensor) -> Any:
    # A raw capsule, since the order is already made, and CuPy would ask for it again.
    return cupy.from_dlpack(tensor.__dlpack__(stream=-1))


def _current_stream(code: int, index: int) -> Any:
    return cupy.cuda.get_current_stream(index)


def _convert(x: Any, dtype: DType, device: Device) -> Any:
    with cupy.cuda.Device(device.index):
        return cupy.array(x, dtype.dtype, order="C", copy=True)


FRAMEWORK = Framework(
    name="cupy",
    title="CuPy",
    array_types=(cupy.ndarray,),
    from_dlpack=_from_dlpack,
    layout="any",
    dtypes=dtypes.STANDARD + dtypes.named("bfloat16"),
    devices=(ROCM,) if cupy.cuda.runtime.is_hip else (CUDA, CUDA_MANAGED),
    current_stream=_current_stream,
    way=_capsule.WAY_CAPSULE,
    shortcut=(cupy.from_dlpack,),
    route_names=("legacy capsule", "__dlpack__"),
    read=_read,
    convert=_convert,
)
