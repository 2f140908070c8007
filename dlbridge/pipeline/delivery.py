"""A crossing in two halves: its copy on the prefetch thread, and the rest on the consumer's.

A framework's settings and its current stream belong to a thread, and so do audits and warnings.
So the array is made, and each copy is accounted for, where the batch is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from dlbridge import _capsule
from dlbridge._capsule import Tensor, cross_reading
from dlbridge.bridge import auditing
from dlbridge.bridge.copying import host_copy
from dlbridge.bridge.decisions import BIT, Decision, Request, decide
from dlbridge.bridge.transfers import to_device, to_pinned
from dlbridge.devices import CPU, CUDA, CUDA_HOST, ROCM, is_host, parse_device, portable
from dlbridge.errors import BridgeError
from dlbridge.frameworks import Chunks, framework_named, parts
from dlbridge.frameworks.base import Ragged
from dlbridge.streams import Stream
from dlbridge.tensors import summary


class Parcel(NamedTuple):
    reading: Tensor | Chunks
    request: Request
    name: Any
    copy: Tensor | None
    """The copy that the crossing is expected to need."""
    earlier: Sequence[Tensor]
    """Copies that the reading is made of, such as one with its nulls filled."""
    offsets: Any = None
    """For a ragged column, whose values the reading is."""


def naming(error: BridgeError, name: Any) -> BridgeError:
    if name is not None and error.args and not str(error).startswith("column "):
        error.args = (f"column {name!r}: {error.args[0]}", *error.args[1:])
    return error


def portable_device(request: Request) -> object:
    return None if request.device is None else portable(request.device)


def _asks_little(request: Request) -> bool:
    return request.dtype is None and request.device is None and not request.copy


class Courier:
    """Makes the copies that crossings will need. Create it on the consumer's thread.

    If the source is `refilled`, its memory is read here and never by the consumer.
    """

    def __init__(self, request: Request, refilled: bool) -> None:
        self.refilled = refilled
        self._stream: Stream | None = None
        wanted = (request.framework.devices or (CPU,))[0], 0
        place = parse_device(wanted if request.device is None else request.device)
        if place._pair[0] == CUDA and ROCM not in (request.framework.devices or ()):
            self._stream = Stream("cuda" if request.device is None else request.device)

    def pack(
        self, reading: Tensor | Chunks, request: Request, name: Any, earlier: Sequence[Tensor]
    ) -> Parcel:
        first = reading.parts[0] if isinstance(reading, Chunks) else reading
        if earlier and earlier[0] is reading and self._stream is None and _asks_little(request):
            return Parcel(reading, request, name, None, earlier)  # our own copy needs no second
        if not (self.refilled and is_host(first.device)):
            return Parcel(reading, request, name, self._copy_ahead(reading, request), earlier)
        # Whether 64 bits are narrowed is a setting of the consumer's thread.
        wide = request.dtype is None and first.dtype.bits >= 64
        unsettled = wide and request.framework.allows_64_bits is not None
        copy = None if unsettled else self._copy_ahead(reading, request)
        if copy is None:
            reading = copy = host_copy(reading, first.dtype)
        return Parcel(reading, request, name, copy, earlier)

    def _copy_ahead(self, reading: Tensor | Chunks, request: Request) -> Tensor | None:
        try:
            with self._stream or nullcontext():
                return self._copy(reading, decide(reading, request))
        except BridgeError:
            return None  # the consumer's thread, with its own settings, has the last word

    def _copy(self, reading: Tensor | Chunks, decision: Decision) -> Tensor | None:
        request, source = decision.request, decision.source
        if not decision.reasons or request.copy is False or not is_host(source.device):
            return None
        if decision.causes & BIT["target_copies"] and not request.copy:
            return None  # the target's own copy will mend the rest
        if decision.device._pair[0] == CPU:
            return host_copy(reading, decision.dtype, decision.packed, request.dtype is None)
        if decision.device._pair[0] == CUDA_HOST:
            return to_pinned(reading, decision)
        if self._stream is None:
            return None
        # The transfer returns at once, and the consumer's stream will wait for it.
        pinned = to_pinned(reading, decision)
        ours = Request(framework_named("dlbridge"), device=self._stream.device)
        return to_device(None, pinned, decide(pinned, ours))


def log_copy(made: Tensor, path: str, target: str) -> None:
    """Tells an audit of a copy that was no part of a crossing."""
    if auditing.is_open():
        subject = f"{path} {summary(made.dtype, made.shape)}".lstrip()
        auditing.record(("requested",), made.nbytes, subject, target)


def _deliver_ragged(parcel: Parcel) -> Any:
    values, request = deliver(parcel._replace(offsets=None)), parcel.request
    with auditing.paused():  # the offsets are ours
        offsets, _ = _capsule.cross_tree(
            parcel.offsets, request._replace(copy=None, dtype=None, aliases=True)
        )
    make = getattr(parts.of(request.framework.name), "make_ragged", None)
    return make(values, offsets, lambda: parcel.offsets) if make else Ragged(values, offsets)


def _deliver_sharded(parcel: Parcel, path: str) -> Any:
    request = parcel.request
    plain = request._replace(framework=framework_named(request.framework.name))
    whole = deliver(parcel._replace(request=plain))
    copy = False if request.copy is False else None
    return _capsule.cross_tree(whole, request._replace(copy=copy), None, path)[0]


def deliver(parcel: Parcel) -> Any:
    reading, request, name, copy, earlier, offsets = parcel
    path = "" if name is None else f"[{name!r}]"
    if request.framework.sharding is not None:
        return _deliver_sharded(parcel, path)
    if offsets is not None:
        return _deliver_ragged(parcel)
    for made in earlier:
        log_copy(made, path, request.framework.name)
    if (earlier and earlier[0] is reading) or copy is reading:
        request = request._replace(aliases=True)  # nobody else has this memory
    is_simple = request.aliases or request.framework.read_only == "honoured"
    if copy is None and isinstance(reading, Tensor) and is_simple and _asks_little(request):
        with suppress(BridgeError):  # the steps below make a copy, or say what is wrong
            target = request.framework.name
            return _capsule.to_alias(reading, target, copy=False, writable=request.writable)

    def hand_over(x: Any, decision: Decision) -> Any:
        assert copy is not None
        ready = request.consumer().read(copy)  # has the consumer's stream wait for a transfer
        return cross_reading(ready, request._replace(copy=None, aliases=True), path)

    try:
        if isinstance(reading, Tensor) and not is_host(reading.device):
            reading = request.consumer().read(reading)
        decision = decide(reading, request)
        if copy is not None and (copy.dtype, copy.device) == (decision.dtype, decision.device):
            return cross_reading(reading, request, path, hand_over)
        if copy is not None and copy is parcel.reading:  # made only to outlast the source's memory
            log_copy(copy, path, request.framework.name)
        return cross_reading(reading, request, path)
    except BridgeError as error:
        raise naming(error, name) from error.__cause__
