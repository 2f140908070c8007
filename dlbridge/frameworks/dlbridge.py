"""dlbridge's own Tensor, which carries whatever DLPack can describe."""

from operator import attrgetter

from dlbridge import _capsule, streams
from dlbridge.frameworks.base import Framework

FRAMEWORK = Framework(
    name="dlbridge",
    title="dlbridge",
    array_types=(_capsule.Tensor,),
    from_dlpack=_capsule.from_dlpack,
    layout="any",
    alignment=1,
    read_only="honoured",
    devices=None,
    cpus=_capsule.CPUS_KEPT,
    packing=_capsule.PACKING_EITHER,
    current_stream=streams.current_stream,
    device_of=attrgetter("device"),
    way=_capsule.WAY_TENSOR,
    route=lambda kind: {"route": _capsule.ROUTE_TENSOR},
    route_names=("direct", "direct"),
)
