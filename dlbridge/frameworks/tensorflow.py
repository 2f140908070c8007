"""TensorFlow, through legacy capsules. Its small dtypes have none, and go by way of NumPy."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import tensorflow as tf

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.devices import CPU, CUDA, Device
from dlbridge.dtypes import DType
from dlbridge.errors import DeviceError, ReadOnlyError, TextError, UnsupportedError
from dlbridge.frameworks import parts
from dlbridge.frameworks.base import Composite, Consumer, Framework, passes
from dlbridge.frameworks.numpy import read_array, read_scalar
from dlbridge.spellings import Spellings
from dlbridge.tensors import add_traits

_SHARED = dtypes.STANDARD + dtypes.named("bfloat16")
_SMALL = tuple(d for name, d in dtypes.BY_NAME.items() if hasattr(tf.dtypes.experimental, name))
_COMPOSITES = tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices
_dlpack = tf.experimental.dlpack


def _private(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"tensorflow.python.{module}"), name)


@cache
def _sees_tapes() -> bool:
    """No public function says whether a tape is recording a tensor, so two private ones are tried.
    That is done on a new thread, where no tape or graph is open or paused."""

    def self_test() -> bool:
        is_empty = _private("_pywrap_tfe", "TFE_Py_TapeSetIsEmpty")
        records = _private("eager.record", "should_record_backprop")
        watched, other = tf.constant(0.0), tf.constant(0.0)
        with tf.GradientTape() as tape:
            tape.watch(watched)
            return bool(not is_empty() and records([watched]) and not records([other]))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(passes, self_test).result()


def _route(kind: type) -> dict[str, Any] | None:
    if kind.__name__ != "EagerTensor" or not hasattr(kind, "_datatype_enum") or not _sees_tapes():
        return None
    return {
        "route": _capsule.ROUTE_CALL,
        "helper": _dlpack.to_dlpack,
        "when": _private("_pywrap_tfe", "TFE_Py_TapeSetIsEmpty"),
        # Exporting some of the other dtypes aborts the process.
        "kind_of": kind._datatype_enum,
        "kinds": {tf.as_dtype(dtype.name).as_datatype_enum for dtype in _SHARED},
        "declines": True,
    }


def _is_recorded(x: Any) -> bool:
    if _sees_tapes():
        return bool(_private("eager.record", "should_record_backprop")([x]))
    # The slow and public way: a custom gradient is kept only by a tape that records its input.
    backward = [lambda cotangent: cotangent]
    kept = weakref.ref(backward[0])
    result = tf.custom_gradient(lambda x: (tf.identity(x), backward.pop()))(x)
    return result is not None and kept() is not None


def _detached(x: Any) -> Any:
    value = x.value() if isinstance(x, tf.Variable) else x
    eager = isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
    return tf.stop_gradient(value) if eager and _is_recorded(value) else None


def _refusal(x: Any) -> str | None:
    if tf.is_symbolic_tensor(x):
        return (
            "a symbolic tensor, TensorFlow's tracer: it has no data. Inside tf.function, call "
            "other frameworks through dl.wrap"
        )
    if x.dtype.name not in dtypes.BY_NAME:
        return f"a {x.dtype.name} tensor: DLPack has no such type. Turn it into numbers first"
    if _is_recorded(x):
        return (
            "a tensor that a GradientTape is recording: its gradient would be cut. Use dl.wrap "
            "to carry gradients into another framework, or pass tf.stop_gradient(x), which is "
            "TensorFlow's .detach()"
        )
    return None


def _read(x: Any, consumer: Consumer) -> Tensor | Composite:
    if isinstance(x, _COMPOSITES):
        return parts.take_apart("tensorflow", x)
    if isinstance(x, tf.Variable):
        x = x.value()  # shares; a later assignment gives the variable other memory
    if refusal := _refusal(x):
        error = TextError if x.dtype == tf.string else UnsupportedError
        raise error(f"cannot exchange {refusal}.")
    if x.dtype.name not in [dtype.name for dtype in _SMALL]:
        tensor = _capsule.read_capsule(_dlpack.to_dlpack(x), True)  # which waits for its device
        return consumer.hand_over(tensor)
    if not x.ndim:  # of which it gives only a NumPy scalar
        return read_scalar(x.numpy())
    if hasattr(x, "_numpy") and "CPU" in x.backing_device:
        return read_array(x._numpy())  # the view that .numpy() copies
    return add_traits(read_array(x.numpy()), _capsule.TRAIT_PRODUCER_COPIED)


def _from_dlpack(tensor: Tensor) -> Any:
    if tensor.device.type != "cuda":
        result = _dlpack.from_dlpack(tensor.__dlpack__())
        if not tensor.device.index:
            return result
        with tf.init_scope(), _scope(tensor.device):  # all its CPUs use the same memory
            return tf.identity(result)
    # TensorFlow names no stream. So the host waits now, and the release for the whole device.
    _capsule.wait_for(tensor)
    _capsule.lose_track(tensor)
    return _dlpack.from_dlpack(tensor.__dlpack__(stream=-1))


def _scope(device: Device) -> Any:
    kind = "CPU" if device.type == "cpu" else "GPU"
    if device.index >= (count := len(tf.config.list_logical_devices(kind))):
        raise DeviceError(f"TensorFlow has no device {device}. It has {count} of that type.")
    return tf.device(f"{kind}:{device.index}")


def _from_numpy(array: Any, device: Device) -> Any:
    with tf.init_scope(), _scope(device):
        return tf.constant(array)


def _convert(x: Any, dtype: DType, device: Device) -> Any:
    with _scope(device):
        return tf.cast(x, dtype.name) if x.dtype.name != dtype.name else tf.multiply(x, 1)


def _name(spec: Any) -> str | None:
    return getattr(spec, "name", None)


def _assign(x: Any, value: Callable[[Any], Any]) -> None:
    if not isinstance(x, tf.Variable):
        raise ReadOnlyError(
            "cannot fill a TensorFlow tensor: it is immutable. Fill a tf.Variable, or make a new "
            "tensor with dl.to(source, 'tensorflow')."
        )
    x.assign(value(x.dtype))


FRAMEWORK = Framework(
    name="tensorflow",
    title="TensorFlow",
    array_types=(tf.Tensor, tf.Variable, *_COMPOSITES),
    from_dlpack=_from_dlpack,
    layout="row_major",
    alignment=64,
    read_only="always",
    dtypes=_SHARED + _SMALL,
    devices=(CPU, CUDA) if tf.test.is_built_with_cuda() else (CPU,),
    cpus=_capsule.CPUS_NAMED,
    spellings=Spellings(dtype=_name, device=_name),
    copied_dtypes=_SMALL,
    from_numpy=_from_numpy,
    way=_capsule.WAY_CAPSULE,
    shortcut=(_dlpack.from_dlpack,),
    route=_route,
    route_names=("legacy capsule", "legacy capsule"),
    read=_read,
    is_composite=lambda x: isinstance(x, _COMPOSITES),
    immutable=True,
    detached=_detached,
    convert=_convert,
    extremes=lambda x: tf.stack([tf.reduce_min(x), tf.reduce_max(x)]),
    assign=_assign,
)
