"""CUDA streams and events, and how other libraries' stream objects give their handles."""

from __future__ import annotations

import atexit
from contextvars import ContextVar
from typing import Any, NamedTuple

from dlbridge import _capsule
from dlbridge.devices import CUDA, CUDA_MANAGED, ROCM, Device, parse_device
from dlbridge.errors import ArgumentError, ArgumentTypeError

LEGACY_DEFAULT, PER_THREAD_DEFAULT = 1, 2

_entered: ContextVar[tuple[Stream, ...]] = ContextVar("dlbridge_streams", default=())


class Event:
    """A point in a stream's work, from `Stream.record`."""

    def __init__(self, device: int, stream: int) -> None:
        self._event = _capsule.cuda_record(device, stream)

    @property
    def done(self) -> bool:
        """Whether the work before it has finished."""
        return _capsule.cuda_is_done(self._event, False)

    def synchronize(self) -> None:
        """Block until the work before it has finished."""
        _capsule.cuda_is_done(self._event, True)
        _capsule.cuda_collect(False)


class Stream:
    """A new CUDA stream, which does not wait for the default one.

    Inside `with stream:` it is dlbridge's current stream on its device, for this thread or task.
    It can also be passed as `stream=`, and to libraries that know `__cuda_stream__`::

        with dl.Stream("cuda:0") as side:
            t = dl.asarray(pinned, device="cuda")  # returns at once
        y = dl.to(t, "torch")  # PyTorch's stream waits for the copy; the host does not

    >>> try:
    ...     dl.Stream("cpu")
    ... except ValueError as error:
    ...     print(error)
    dlbridge makes streams only on CUDA devices, not on cpu.
    """

    def __init__(self, device: object = "cuda") -> None:
        place = parse_device(device, current_device())
        if place._pair[0] != CUDA:
            raise ArgumentError(f"dlbridge makes streams only on CUDA devices, not on {place}.")
        self._device = place
        self._owner, self._handle = _capsule.cuda_stream(place.index)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def handle(self) -> int:
        """The `CUstream`. It is valid as long as this object lives."""
        return self._handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle

    def record(self) -> Event:
        """An event after all that is queued so far."""
        return Event(self._device.index, self._handle)

    def wait(self, other: Any) -> None:
        """Hold later work back until an event, or what is queued on any stream, has finished."""
        if not isinstance(other, Event):
            index = self._device.index
            if isinstance(other, int) and not isinstance(other, bool) and other > 0:
                other = Event(index, other)
            else:
                handle, index, _ = _handle_of(other, CUDA, index)
                other = Event(index, handle)
        _capsule.cuda_hold_back(other._event, self._device.index, self._handle)

    def synchronize(self) -> None:
        """Block until all that is queued has finished."""
        self.record().synchronize()

    def __enter__(self) -> Stream:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __repr__(self) -> str:
        return f"Stream({str(self._device)!r}, handle={self._handle:#x})"


class NumberedStream(NamedTuple):
    """A bare handle whose device is known."""

    cuda_stream: int
    device_index: int


def current_stream(code: int, index: int) -> Stream | None:
    """The innermost stream entered for a device. None stands for its default stream."""
    if code in (CUDA, CUDA_MANAGED):
        for stream in reversed(_entered.get()):
            if stream._device.index == index:
                return stream
    return None


def current_device() -> Device:
    """What "cuda" means: the device of the innermost stream, else the frameworks' current one."""
    entered = _entered.get()
    return entered[-1]._device if entered else Device(CUDA, _capsule.cuda_current_device())


def _handle_of(stream: Any, code: int, index: int) -> tuple[int, int, bool]:
    """A stream's number, its device, and whether holding the object keeps the stream alive."""
    if isinstance(stream, Stream):
        return stream._handle, stream._device.index, True
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
    if not isinstance(handle, int):
        raise ArgumentTypeError(
            f"a stream is a dl.Stream, a framework's stream or the number of one, not {stream!r}."
        )
    kind = type(stream)
    owns = kind.__name__ == "Stream" and kind.__module__.startswith("cupy.")
    owns = owns and handle != PER_THREAD_DEFAULT  # which is another stream on another thread
    own_index = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    default = 0 if code == ROCM else LEGACY_DEFAULT
    return handle or default, own_index if own_index >= 0 else index, owns


_capsule.install(current_stream=current_stream, stream_handle=_handle_of)
atexit.register(_capsule.cuda_collect, True)
