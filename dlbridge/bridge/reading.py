"""From any source to a Tensor that describes its memory as it lies."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.bridge.interfaces import read_array_interface, read_cuda_interface
from dlbridge.errors import NotAnArrayError, UnsupportedError, type_name
from dlbridge.frameworks import Consumer, Reading, framework_of, read_arrow
from dlbridge.tensors import as_immutable

PLAIN_VALUES = (str, bytes, int, float, complex, type(None), type)
"""Never arrays, whatever protocols they have. NumPy's scalars derive from some, but are arrays."""


def is_capsule(x: object) -> bool:
    return type(x).__name__ == "PyCapsule"


def _has_buffer(x: Any) -> bool:
    try:
        memoryview(x).release()
    except TypeError:
        return False
    except (BufferError, ValueError):
        pass  # it has one, and reading it will say what is wrong
    return True


def _is_sparse(x: object) -> bool:
    return hasattr(x, "nnz") or type(x).__name__ in ("BCOO", "BCSR") or "Sparse" in type(x).__name__


def _read_by_protocol(x: Any, consumer: Consumer) -> Reading | None:
    if is_capsule(x):
        return consumer.hand_over(_capsule.read_capsule(x, consumer.consume))
    if hasattr(x, "__dlpack__"):
        return consumer.read(x)
    if _has_buffer(x):
        return _capsule.read_buffer(x)
    if (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
        return read_cuda_interface(x, interface, consumer)
    if (interface := getattr(x, "__array_interface__", None)) is not None:
        return read_array_interface(x, interface)
    # Last, since it has no shape: Pillow offers an RGB image as a flat list of RGBX pixels.
    if hasattr(x, "__arrow_c_array__") or hasattr(x, "__arrow_c_stream__"):
        return read_arrow(x, consumer)
    if hasattr(x, "shape") and _is_sparse(x):
        raise UnsupportedError(
            f"cannot exchange a sparse array ({type_name(x)}): DLPack is for dense arrays. Make "
            "it dense, or pass its values and indices side by side."
        )
    return None


def read(x: Any, consumer: Consumer) -> Reading | None:
    """What `x` holds, or None if it is no array."""
    tensor = _capsule.read(x, consumer.target, consumer.stream)
    if tensor is not None:
        return tensor
    if isinstance(x, str | bytes):
        return None
    framework = framework_of(type(x))
    if framework is None:
        return None if isinstance(x, PLAIN_VALUES) else _read_by_protocol(x, consumer)
    reading = (framework.read or _read_by_protocol)(x, consumer)
    return as_immutable(reading) if framework.immutable and isinstance(reading, Tensor) else reading


def not_an_array(function: str, x: object) -> NotAnArrayError:
    advice = "To make one from Python numbers, lists or bytes, use dl.asarray()"
    if isinstance(x, str) and function in ("to", "explain"):
        advice = f"The array comes first, and then the target: dl.{function}(x, 'torch')"
    elif not isinstance(x, type) and callable(getattr(x, "state_dict", None)):
        advice = "Pass its state_dict(), or use dl.as_function to call it from another framework"
    elif not isinstance(x, (*PLAIN_VALUES, Collection)) and not hasattr(x, "__array__"):
        advice = "Arrays are found by themselves, and in dicts, lists, tuples and dataclasses"
    return NotAnArrayError(f"{function}() found no array in this {type_name(x)}. {advice}.")
