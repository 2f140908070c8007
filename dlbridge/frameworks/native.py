"""Native code, through dlbridge.h. It is a target that no name leads to, and has no arrays."""

from dlbridge import _capsule
from dlbridge.frameworks.base import Framework

FRAMEWORK = Framework(
    name="native code",
    title="native code",
    array_types=(),
    from_dlpack=_capsule.from_dlpack,
    layout="any",
    read_only="honoured",
    devices=None,
    cpus=_capsule.CPUS_KEPT,
    current_stream=_capsule.native_stream,
    way=_capsule.WAY_TENSOR,
)
