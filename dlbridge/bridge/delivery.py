"""The target's array on new memory: who makes the one copy, and where."""

from __future__ import annotations

from typing import Any

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.bridge import transfers
from dlbridge.bridge.copying import fill, host_copy
from dlbridge.bridge.decisions import BIT, Decision, decide
from dlbridge.devices import CUDA_HOST, is_host
from dlbridge.frameworks import Chunks

# A framework that copies by itself mends these on the way.
_LAYOUT = BIT["negative_stride"] | BIT["layout"] | BIT["alignment"] | BIT["read_only"]
_ANY_COPY = BIT["requested"] | BIT["target_copies"]


def _target_copies(decision: Decision) -> bool:
    framework = decision.request.framework
    return (
        framework.copied_dtypes is None
        or decision.dtype in framework.copied_dtypes
        or (framework.copies_scalars and not decision.shape)
    )


def _on_host(reading: Tensor | Chunks, decision: Decision) -> Any:
    request, causes, dtype = decision.request, decision.causes, decision.dtype
    framework, source, narrowing = request.framework, decision.source, request.dtype is None
    if framework.allocate is not None:
        view, result = framework.allocate(decision.shape, dtype)
        fill(view, reading, narrowing)
        return result
    if _target_copies(decision) and framework.from_numpy is not None:
        if causes & ~(_ANY_COPY | _LAYOUT) or source._traits & _capsule.TRAIT_PACKED:
            source = host_copy(reading, dtype, narrowing=narrowing)
        return framework.from_numpy(_capsule.as_ndarray(source), decision.device)

    # A copy made on the way here will do, but for a read-only one in place of independent memory.
    fresh = source._traits & _capsule.TRAIT_PRODUCER_COPIED and not (
        request.copy and source.readonly
    )
    if causes & ~_ANY_COPY or not (fresh or _target_copies(decision)):
        if decision.device._pair[0] == CUDA_HOST:
            source = transfers.to_pinned(reading, decision)
        else:
            source = host_copy(reading, dtype, decision.packed, narrowing)
    return _capsule.deliver(source, framework.core, decision.device._pair, request.writable)


def make_copy(x: Any, reading: Tensor | Chunks, decision: Decision) -> Any:
    """`reading` is what `x` holds."""
    request = decision.request
    on_device = not is_host(decision.device)
    if on_device and not (_target_copies(decision) and request.framework.from_numpy):
        result = transfers.to_device(x, reading, decision)
        return _capsule.deliver(
            result, request.framework.core, result.device._pair, request.writable
        )
    if not is_host(decision.source.device):
        reading = transfers.to_host(x, decision.source, decision)
        decision = decide(reading, request._replace(device=decision.device, stream=None))
    return _on_host(reading, decision)
