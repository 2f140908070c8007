"""Making the one copy that a crossing may need."""

from __future__ import annotations

from typing import Any

import numpy as np

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.bridge.decisions import BIT, Decision
from dlbridge.devices import CPU, is_host
from dlbridge.errors import DeviceError, RangeError
from dlbridge.frameworks import Chunks
from dlbridge.tensors import stride_bits, summary

# A framework that copies by itself mends these on the way.
_LAYOUT = BIT["negative_stride"] | BIT["layout"] | BIT["alignment"] | BIT["read_only"]
_ANY_COPY = BIT["requested"] | BIT["target_copies"]


def range_error(source: Tensor, dtype: dtypes.DType, narrowing: bool = False) -> RangeError:
    values = _capsule.as_ndarray(host_copy(source, source.dtype))
    if source.dtype.code not in (dtypes.INT, dtypes.UINT):
        with np.errstate(invalid="ignore"):
            values = values.real.astype(np.float64)
    advice = "Clip them first, or choose a wider dtype"
    if narrowing:
        advice = "JAX has 64-bit integers only after jax.config.update('jax_enable_x64', True)"
    return RangeError(
        f"cannot cast {summary(source.dtype, source.shape)} to {dtype}: its values run from "
        f"{values.min()} to {values.max()}, and do not fit. {advice}."
    )


def fill(destination: Tensor, source: Tensor | Chunks, narrowing: bool = False) -> None:
    """Copies host memory. Chunks need a row-major destination."""
    if isinstance(source, Tensor):
        if _capsule.copy(destination, source) == _capsule.COPY_OVERFLOW:
            raise range_error(source, destination.dtype, narrowing)
        return
    key, traits, done = destination.dtype._key, destination._traits, 0
    for part in source.parts:
        byte, bit = divmod(done * stride_bits(destination)[0], 8)
        address = destination.data_ptr + byte
        rows = _capsule.describe(address, part.shape, None, key, (CPU, 0), traits, destination, bit)
        fill(rows, part, narrowing)
        done += part.size


def host_copy(
    source: Tensor | Chunks, dtype: dtypes.DType, packed: bool = False, narrowing: bool = False
) -> Tensor:
    """A row-major, aligned copy of host memory."""
    result = _capsule.empty(source.shape, dtype._key, packed)
    fill(result, source, narrowing)
    return result


def _to_host(source: Tensor) -> Tensor:
    producer = _capsule.producer_of(source)
    if producer is None:
        raise DeviceError(f"cannot copy memory on {source.device}: no library here can read it.")
    return _capsule.read_moved(producer, (CPU, 0))


def make_copy(x: Any, reading: Tensor | Chunks, decision: Decision) -> Any:
    """The target's array, on new memory."""
    request, causes, dtype = decision.request, decision.causes, decision.dtype
    framework, source = request.framework, decision.source
    narrowing = request.dtype is None
    if not is_host(decision.device):
        raise DeviceError(f"cannot copy to {decision.device}.")
    if not is_host(source.device):
        reading = source = _to_host(source)
        causes &= ~BIT["device"]

    if framework.allocate is not None:
        view, result = framework.allocate(decision.shape, dtype)
        fill(view, reading, narrowing)
        return result
    target_copies = (
        framework.copied_dtypes is None
        or dtype in framework.copied_dtypes
        or (framework.copies_scalars and not decision.shape)
    )
    if target_copies and framework.from_numpy is not None:
        if causes & ~(_ANY_COPY | _LAYOUT) or source._traits & _capsule.TRAIT_PACKED:
            source = host_copy(reading, dtype, narrowing=narrowing)
        return framework.from_numpy(_capsule.as_ndarray(source), decision.device)
    # A producer's copy will do, but for a read-only one where independent memory was asked for.
    fresh = source._traits & _capsule.TRAIT_PRODUCER_COPIED and not (
        request.copy and source.readonly
    )
    if causes & ~_ANY_COPY or not (target_copies or fresh):
        source = host_copy(reading, dtype, decision.packed, narrowing)
    return _capsule.deliver(source, framework.core, decision.device._pair, request.writable)
