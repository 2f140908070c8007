"""A worker process of `parallel_map`.

It is sent a `Shipment`, then `(pickled item, numbers of the slots that were let go)` again and
again. To each it answers `(sizes of new segments, slots, pickled batch or exception, traceback)`.
"""

from __future__ import annotations

import fcntl
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.bridge.containers import Columns, map_leaves
from dlbridge.bridge.copying import fill
from dlbridge.devices import is_host
from dlbridge.frameworks import Chunks
from dlbridge.pipeline.channel import Channel, Placed
from dlbridge.pipeline.pool import Pool, Slot, pools
from dlbridge.pipeline.reading import read_here
from dlbridge.pipeline.shipping import unpack

_F_SETSIG = 10
_NOT_PLAIN = _capsule.TRAITS_RAW | _capsule.TRAIT_PACKED


def _die_with_parent() -> None:
    """Standard input is a pipe that the parent never writes to, and that closes when it dies."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":  # the kernel sends the signal, even if the GIL is never released
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
            fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)  # the group is this worker, and whatever it started

    threading.Thread(target=watch, daemon=True).start()


class _Packer:
    """Moves the arrays of one batch into the pool, unless they were built there."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.slots: dict[Slot, int] = {}

    def leaf(self, x: Any, path: str) -> Any:
        reading = read_here(x)
        if reading is None:
            return x
        if isinstance(reading, dict):
            return Columns(reading)
        tensor, slot = self._pooled(reading)
        self.pool.will_send(slot)
        index = self.slots.setdefault(slot, len(self.slots))
        offset, traits = tensor.data_ptr - slot.address, tensor._traits & _capsule.TRAITS_READ_ONLY
        return Placed(index, offset, tensor.shape, tensor.strides, tensor.dtype._key, traits)

    def _pooled(self, reading: Tensor | Chunks) -> tuple[Tensor, Slot]:
        if isinstance(reading, Tensor):
            if not is_host(reading.device):
                reading = _capsule.from_dlpack(reading, device="cpu")
            plain = reading.size and not reading._traits & _NOT_PLAIN
            if plain and (slot := self.pool.slot_under(reading)):
                return reading, slot
        dtype = reading.dtype if isinstance(reading, Tensor) else reading.parts[0].dtype
        tensor, slot = self.pool.empty(reading.shape, dtype)
        fill(tensor, reading)
        return tensor, slot


def _portable(error: BaseException, dumps: Callable[[Any], bytes]) -> bytes | None:
    """The pickled exception, if it survives the way and would not end the consumer's process."""
    with suppress(Exception):
        data = dumps(error)
        if isinstance(error, Exception) and str(pickle.loads(data)) == str(error):
            return data
    return None


def _messages(channel: Channel) -> Iterator[Any]:
    while channel.receive():
        while channel.messages:
            yield channel.messages.popleft()


def main(descriptor: int) -> None:
    _die_with_parent()
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor))
    messages = _messages(channel)
    shipment = next(messages, None)
    if shipment is None:
        return
    pool = pools[os.getpid()] = Pool()
    function, dumps, announced = None, shipment.dumps, 0
    for item, released in messages:
        pool.take_back(released)
        packer = _Packer(pool)
        data: bytes | None
        try:
            function = unpack(shipment) if function is None else function
            data, trace = dumps(map_leaves(packer.leaf, function(pickle.loads(item)))), None
            slots = [pool.hand_over(slot) for slot in packer.slots]
        except BaseException as error:
            data, trace, slots = _portable(error, dumps), traceback.format_exc(), []
        pool.end_batch(slots)
        with suppress(OSError, ValueError):
            sys.stdout.flush()  # a worker may be killed at any time
        new, announced = pool.segments[announced:], len(pool.segments)
        places = [(slot.number, slot.segment, slot.offset, slot.size) for slot in slots]
        sizes = [segment.size for _, segment in new]
        channel.send((sizes, places, data, trace), [descriptor for descriptor, _ in new])
