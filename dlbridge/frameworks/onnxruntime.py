"""ONNX Runtime's `OrtValue`. It takes legacy capsules of row-major memory."""

from __future__ import annotations

from typing import Any, NoReturn

from onnxruntime import OrtValue, __version__, get_available_providers

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.devices import CPU, CUDA
from dlbridge.errors import UnsupportedError
from dlbridge.frameworks.base import Framework

_FLOAT8 = (f"float8_{bits}" for bits in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"))
_SMALL = dtypes.named("bfloat16", *_FLOAT8, "float4_e2m1fn")


def _refuse_old_release(*unused: object) -> NoReturn:
    raise UnsupportedError(
        f"the OrtValue of ONNX Runtime {__version__} has no DLPack. Upgrade it, or go through "
        "NumPy with OrtValue.numpy() and OrtValue.ortvalue_from_numpy()."
    )


def _from_dlpack(tensor: Tensor) -> Any:
    if tensor.dtype.bits < 8 and not tensor._traits & _capsule.TRAIT_PACKED:
        raise UnsupportedError(
            f"ONNX Runtime takes {tensor.dtype} only with two elements in each byte, and this "
            "array has one. Ask for a wider type with dtype=."
        )
    return OrtValue.from_dlpack(tensor)


FRAMEWORK = Framework(
    name="onnxruntime",
    title="ONNX Runtime",
    array_types=(OrtValue,),
    from_dlpack=_from_dlpack if hasattr(OrtValue, "from_dlpack") else _refuse_old_release,
    read=None if hasattr(OrtValue, "__dlpack__") else _refuse_old_release,
    layout="row_major",
    dtypes=[d for d in dtypes.STANDARD + _SMALL if d.code != dtypes.COMPLEX],
    devices=(CPU, CUDA) if "CUDAExecutionProvider" in get_available_providers() else (CPU,),
    packing=_capsule.PACKING_EITHER,
    trusted=False,  # its capsule does not hold the NumPy array that an OrtValue was made from
)
