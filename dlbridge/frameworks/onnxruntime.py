"""ONNX Runtime's `OrtValue`. It takes legacy capsules of row-major memory."""

from __future__ import annotations

from onnxruntime import OrtValue, get_available_providers

from dlbridge import dtypes
from dlbridge.devices import CPU, CUDA
from dlbridge.frameworks.base import Framework

_SMALL = dtypes.named(
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)


FRAMEWORK = Framework(
    name="onnxruntime",
    title="ONNX Runtime",
    array_types=(OrtValue,),
    from_dlpack=lambda tensor: OrtValue.from_dlpack(tensor),
    layout="row_major",
    dtypes=[d for d in dtypes.STANDARD + _SMALL if d.code != dtypes.COMPLEX],
    devices=(CPU, CUDA) if "CUDAExecutionProvider" in get_available_providers() else (CPU,),
    trusted=False,  # its capsule does not hold the NumPy array that an OrtValue was made from
)
