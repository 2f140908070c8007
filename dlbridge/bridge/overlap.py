"""Whether two arrays have a byte in common."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.bridge.reading import not_an_array, read_any
from dlbridge.devices import CUDA, CUDA_MANAGED, HOST_CODES
from dlbridge.errors import RaggedListsError
from dlbridge.frameworks import Chunks, Consumer, framework_named, framework_of, parts
from dlbridge.frameworks.base import Composite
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


def _pieces(x: Any) -> list[Tensor]:
    if isinstance(x, Tensor):  # looking at addresses is no export
        return [x]
    framework = framework_of(type(x))
    if framework is not None and framework.value_of is not None:
        return _pieces(framework.value_of(x))
    plain = framework.detached(x) if framework and framework.detached else None
    consumer = Consumer(
        framework_named("dlbridge").core, consume=False, keeps=False, needs_values=False
    )
    readable = memoryview(x) if type(x) is bytes else x if plain is None else plain
    try:
        reading = read_any(readable, consumer)
    except RaggedListsError:
        reading = parts.take_apart("pyarrow", x)
    if isinstance(reading, Composite):
        from dlbridge.bridge.composite import parts_of

        return [piece for part in parts_of(reading) for piece in _pieces(part)]
    if reading is None:
        raise not_an_array("shares_memory", x)
    if isinstance(reading, dict):
        return [piece for column in reading.values() for piece in _pieces(column)]
    chunks = reading.parts if isinstance(reading, Chunks) else [reading]
    return [part for part in chunks if not part._traits & _capsule.TRAIT_PRODUCER_COPIED]


def shares_memory(a: Any, b: Any) -> bool:
    """Whether two arrays, of any frameworks, have a byte in common.

    The answer is exact, but for strides so intricate that it would take seconds: then it is True.

    >>> a = np.arange(6)
    >>> dl.shares_memory(a, dl.to(a, "torch")), dl.shares_memory(a[::2], a[1::2])
    (True, False)
    """
    spans = [
        (*extent(piece), side, piece)
        for side, x in enumerate((a, b))
        for piece in _pieces(x)
        if piece.size
    ]
    spans.sort(key=lambda span: span[0])
    # By address, so that each piece meets only those of the other side that reach its start.
    reaching: tuple[list[tuple[int, Tensor]], ...] = ([], [])
    for first, end, side, piece in spans:
        others = reaching[1 - side]
        others[:] = [other for other in others if other[0] > first]
        if any(overlaps(piece, other) for _, other in others):
            return True
        reaching[side].append((end, piece))
    return False
