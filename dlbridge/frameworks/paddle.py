"""PaddlePaddle. It takes any strides, and ignores the read-only flag."""

from __future__ import annotations

from typing import Any

import paddle

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.devices import CPU, CUDA, is_host
from dlbridge.errors import UnsupportedError
from dlbridge.frameworks.base import Consumer, Framework
from dlbridge.tensors import extent

_BYTE = dtypes.BY_NAME["uint8"]._key


def _read(x: Any, consumer: Consumer) -> Tensor:
    if not x.stop_gradient:
        raise UnsupportedError(
            "cannot exchange a Paddle tensor that requires grad: its gradient would be cut. Pass "
            "x.detach()."
        )
    if x.is_sparse():
        raise UnsupportedError("cannot exchange a sparse Paddle tensor. Pass x.to_dense().")
    if x.place.is_gpu_place():
        return consumer.read(x)
    # On the host, its __dlpack_device__ gives no device id.
    return _capsule.read_capsule(x.__dlpack__(max_version=(1, 0)), True)


def _from_dlpack(tensor: Tensor) -> Any:
    """Host memory goes in as a NumPy array of bytes. Paddle keeps one DLPack deleter for each
    address, so importing memory that it already holds would leak it."""
    if not (is_host(tensor.device) and tensor.size):
        return paddle.from_dlpack(tensor)
    start, end = extent(tensor)
    memory = _capsule.describe(start, (end - start,), None, _BYTE, (CPU, 0), 0, tensor)
    raw = paddle.Tensor(_capsule.as_ndarray(memory), place=paddle.CPUPlace(), zero_copy=True)
    name = tensor.dtype.name
    signed = raw.view(getattr(paddle, name.removeprefix("u")))  # as_strided takes no uint16
    shaped = signed.as_strided(tensor.shape, tensor.strides, tensor.data_ptr - start)
    return shaped.view(getattr(paddle, name)) if name.startswith("u") else shaped


FRAMEWORK = Framework(
    name="paddle",
    title="Paddle",
    array_types=(paddle.Tensor,),
    from_dlpack=_from_dlpack,
    layout="any",
    dtypes=[
        dtype
        for dtype in dtypes.STANDARD + dtypes.named("bfloat16", "float8_e4m3fn", "float8_e5m2")
        if hasattr(paddle, dtype.name)
    ],
    devices=(CPU, CUDA) if paddle.is_compiled_with_cuda() else (CPU,),
    read=_read,
    detached=lambda x: None if x.stop_gradient else x.detach(),
)
