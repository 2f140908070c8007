"""MLX. It copies whatever it imports, so we let it allocate and do the one copy ourselves."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.devices import CPU
from dlbridge.dtypes import DType
from dlbridge.errors import UnsupportedError
from dlbridge.frameworks.base import Consumer, Framework
from dlbridge.spellings import Spellings

_LARGEST_EXTENT = 2**31 - 1


def _allocate(shape: tuple[int, ...], dtype: DType) -> tuple[Tensor, Any]:
    if max(shape, default=0) > _LARGEST_EXTENT:
        raise UnsupportedError(f"MLX cannot hold the shape {shape}: its extents have 32 bits.")
    element = mx.bool_ if dtype.name == "bool" else getattr(mx, dtype.name)
    array = mx.contiguous(mx.zeros(shape, element, stream=mx.cpu), stream=mx.cpu)
    if not math.prod(shape):
        return _capsule.empty(shape, dtype._key), array
    # The buffer protocol has no bfloat16, and unlike DLPack always gives a host address.
    raw = array.view(mx.uint16, stream=mx.cpu) if dtype.name == "bfloat16" else array
    address = _capsule.read_buffer(raw).data_ptr
    return _capsule.describe(address, shape, None, dtype._key, (CPU, 0), 0, array), array


def _is_traced(x: Any) -> bool:
    """MLX has no function that says so, but refuses to schedule what derives from a tracer."""
    try:
        mx.async_eval(mx.stop_gradient(x, stream=mx.cpu))
    except ValueError:
        return True
    return False


def _read(x: Any, consumer: Consumer) -> Tensor:
    if _is_traced(x):
        raise UnsupportedError(
            "cannot exchange an MLX tracer: its gradient would be cut. Cross outside mx.grad, "
            "mx.vmap and mx.compile."
        )
    return consumer.read(x)


def _assign(x: Any, value: Callable[[Any], Any]) -> None:
    x[...] = value(x.dtype)


FRAMEWORK = Framework(
    name="mlx",
    title="MLX",
    array_types=(mx.array,),
    from_dlpack=mx.array,
    layout="byte_strides",
    alignment=1,
    read_only="always",
    dtypes=[d for d in dtypes.STANDARD + dtypes.named("bfloat16") if d.name != "complex128"],
    spellings=Spellings(
        dtype=lambda spec: str(spec).rpartition(".")[2].removesuffix("_"),
        device=lambda spec: "cpu" if "cpu" in str(spec) else None,
    ),
    copied_dtypes=None,
    allocate=_allocate,
    # Out by DLPack: a buffer does not stop MLX from reusing the memory for a later result.
    route_names=("copy into its memory", "__dlpack__"),
    read=_read,
    immutable=True,
    assign=_assign,
)
