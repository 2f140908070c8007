"""Holding an array against a target's constraints, and putting the outcome into words."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.devices import CPU, CUDA, CUDA_MANAGED, ROCM, Device, is_host, parse_device
from dlbridge.dtypes import DType
from dlbridge.errors import (
    ArgumentTypeError,
    CastError,
    CopyRequiredError,
    DeviceError,
    UnsupportedError,
)
from dlbridge.frameworks import Chunks, Consumer, Framework, resolve_target
from dlbridge.spellings import KnownStream
from dlbridge.streams import LEGACY_DEFAULT, PER_THREAD_DEFAULT, current_device
from dlbridge.tensors import summary

BIT = {name: 1 << place for place, name in enumerate(_capsule.REASONS)}

_WHY = {
    "requested": "copy=True asks for independent memory",
    "negative_stride": "{target} has no negative strides",
    "layout": "{target} cannot take these strides",
    "alignment": "{target} needs memory that is aligned to {alignment} bytes",
    "read_only": "the memory is read-only, and {target} would not keep it so",
    "byte_order": "the byte order is not this machine's",
    "lazy_view": "PyTorch has yet to apply a conjugation or a negation",
    "dtype": "{source.dtype} has to become {dtype}",
    "device": "the memory is on {source.device}, not on {device}",
    "chunked": "the data lies in several chunks",
    "bit_packed": "one side packs several elements into a byte and the other does not",
    "target_copies": "{target} takes such data only by copying it",
}
_WHY_ASKED = {
    "layout": "the strides are not those that contiguous= or writable= asks for",
    "read_only": "writable=True was asked of read-only memory",
}


class Request(NamedTuple):
    """The arguments of one call."""

    framework: Framework
    copy: bool | None = None
    device: object = None
    dtype: DType | None = None
    contiguous: bool = False
    writable: bool | None = None
    stream: Any = None

    def consumer(self, consume: bool = True) -> Consumer:
        return Consumer(self.framework.core, self.stream, consume)


def make_request(
    target: object,
    copy: bool | None,
    device: object,
    dtype: object,
    contiguous: bool,
    writable: bool | None,
    stream: Any,
) -> Request:
    framework, example_device = resolve_target(target)
    for keyword, value in (("copy", copy), ("contiguous", contiguous), ("writable", writable)):
        if value is not None and type(value) is not bool:
            raise ArgumentTypeError(f"{keyword} must be True, False or None, not {value!r}.")
    device = example_device if device is None else device
    if device is not None:
        code, index = parse_device(device, Device(CUDA, -1))._pair
        is_default = type(stream) is int and stream in (LEGACY_DEFAULT, PER_THREAD_DEFAULT)
        if code == CUDA and index >= 0 and is_default:
            stream = KnownStream(stream, index)  # it is the result's, wherever the source is
    return Request(
        framework,
        copy,
        device,
        None if dtype is None else dtypes.parse_dtype(dtype),
        bool(contiguous),
        writable,
        stream,
    )


class Decision(NamedTuple):
    """What becomes of one array."""

    request: Request
    source: Tensor
    """The first of its chunks, if it has several."""
    shape: tuple[int, ...]
    causes: int
    """The reasons, as bits. An empty array may have some, and is still said to be shared."""
    asked: int
    dtype: DType
    device: Device
    packed: bool

    @property
    def reasons(self) -> tuple[str, ...]:
        return tuple(n for n, bit in BIT.items() if self.causes & bit and 0 not in self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the copy, if there is one."""
        bits = 1 if self.dtype.name == "bool" else self.dtype.bits * self.dtype.lanes
        width = bits if self.packed else 8 * self.dtype.itemsize
        return (math.prod(self.shape) * width + 7) // 8 if self.causes else 0

    @property
    def subject(self) -> str:
        return summary(self.source.dtype, self.shape)

    def why(self) -> str:
        framework = self.request.framework
        texts = _WHY | {name: text for name, text in _WHY_ASKED.items() if self.asked & BIT[name]}
        if self.source._traits & _capsule.TRAIT_PRODUCER_COPIED:
            texts["target_copies"] = "its own library gives it out only as a copy"
        return "; ".join(texts[name] for name in self.reasons).format(
            target=framework.title,
            alignment=framework.alignment or self.source.dtype.itemsize,
            source=self.source,
            dtype=self.dtype,
            device=self.device,
        )

    def refusal(self, way_out: str) -> CopyRequiredError:
        """The error for a forbidden copy. `way_out` ends where "one copy" can follow."""
        strided = self.causes & (BIT["layout"] | BIT["negative_stride"])
        strides = f" (strides {', '.join(map(str, self.source.strides))})" if strided else ""
        promise = ""
        if self.reasons == ("read_only",) and not self.asked:
            promise = " Or promise not to write, with writable=False."
        return CopyRequiredError(
            f"cannot share {self.subject}{strides} with {self.request.framework.name}: "
            f"{self.why()}. {way_out} one copy of {self.nbytes:,} bytes.{promise}",
            self.reasons,
        )


def check_cast(source: DType, dtype: DType) -> None:
    if _capsule.can_cast(source._key, dtype._key):
        return
    if source.code in (dtypes.COMPLEX, dtypes.BCOMPLEX) and source.lanes == dtype.lanes == 1:
        raise CastError(
            f"cannot cast {source} to {dtype}: the imaginary parts would be lost. Take the real "
            "part or the magnitude first."
        )
    raise CastError(f"cannot cast {source} to {dtype}: dlbridge only carries one of these types.")


def _cannot_hold(decision: Decision) -> Exception:
    framework, dtype = decision.request.framework, decision.dtype
    start = f"cannot give {decision.subject} to {framework.name}: {framework.title}"
    code = CPU if is_host(decision.device) else decision.device._pair[0]
    if framework.devices is not None and code not in framework.devices:
        places = ", ".join(Device(code).type for code in framework.devices)
        return DeviceError(
            f"{start}, as installed here, has no arrays on {decision.device}. Ask for one of its "
            f"devices: {places}."
        )
    if framework.dtypes is not None and dtype not in framework.dtypes:
        return UnsupportedError(f"{start} has no {dtype}. Ask for a type that it has with dtype=.")
    return UnsupportedError(
        f"{start} has no {dtype} while jax_enable_x64 is off. Turn it on, or ask for 32 bits."
    )


def _wanted_device(here: Device, request: Request) -> tuple[int, int] | None:
    """The device asked for, with its index settled. None leaves the choice to the rule book."""
    held = request.framework.devices
    spec = request.device
    if spec is None and is_host(here) and held is not None and held[0] == CUDA:
        spec = "cuda"
    if spec is None and here._pair[0] == CPU and here.index and not request.framework.logical_cpus:
        spec = "cpu"
    if spec is None:
        return None
    code, index = parse_device(spec, here)._pair
    if code == CPU and not request.framework.logical_cpus:
        return CPU, 0
    if code == CUDA and held is not None and ROCM in held:  # as PyTorch calls AMD's devices
        return ROCM, parse_device(spec, Device(CUDA, here.index)).index
    if code == CUDA and here._pair[0] != CUDA:
        managed = here._pair[0] == CUDA_MANAGED
        index = parse_device(spec, Device(CUDA, here.index) if managed else current_device()).index
    return code, index


def decide(reading: Tensor | Chunks, request: Request, at_home: bool = False) -> Decision:
    """Asks the core's rule book. An array `at_home` in the target changes only if asked to."""
    chunked = isinstance(reading, Chunks)
    source = reading.parts[0] if isinstance(reading, Chunks) else reading
    framework = request.framework
    device = _wanted_device(source.device, request)
    causes, asked, holds, key, pair, packed = _capsule.check(
        source,
        framework.core,
        request.copy,
        device,
        None if request.dtype is None else request.dtype._key,
        request.contiguous,
        request.writable,
        chunked,
    )
    if request.device is None:
        asked &= ~BIT["device"]
    if chunked and request.contiguous:
        asked |= BIT["chunked"]
    if at_home and not asked and (request.device is None or pair == source.device._pair):
        return Decision(request, source, reading.shape, 0, 0, source.dtype, Device(*pair), packed)
    dtype = dtypes.from_key(key)
    decision = Decision(request, source, reading.shape, causes, asked, dtype, Device(*pair), packed)
    if not holds:
        raise _cannot_hold(decision)
    if causes:
        check_cast(source.dtype, dtype)
    if request.stream is not None:
        place = source.device if is_host(decision.device) else decision.device
        _capsule.stream_for(place._pair, framework.core, request.stream)
    return decision
