"""What passes between the consumer and a worker: messages on a socket, some with descriptors."""

from __future__ import annotations

import io
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

_HEADER = struct.Struct("=Q")
_READ_BYTES = 2**16
_MOST_DESCRIPTORS = 64  # a worker's segments double in size, so it never has as many


class Placed:
    """Stands for an array in a batch that is on its way. `load_batch` puts the array there."""

    def __init__(self, *place: Any) -> None:
        self.place = place
        """The index of its slot among the message's, then its offset in that slot, shape, strides,
        dtype key and traits."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Placed, self.place


class _BatchUnpickler(pickle.Unpickler):
    arrive: Callable[..., Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.arrive if module == __name__ else super().find_class(module, name)


def load_batch(data: bytes, arrive: Callable[..., Any]) -> Any:
    """Unpickles a batch, with `arrive(*place)` for each array."""
    unpickler = _BatchUnpickler(io.BytesIO(data))
    unpickler.arrive = arrive
    return unpickler.load()


class Channel:
    """One end. If its socket does not block, neither does any method."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.messages: deque[Any] = deque()
        self.descriptors: deque[int] = deque()
        self.unsent = bytearray()
        self._unread = bytearray()

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.unsent += _HEADER.pack(len(data))
        self.unsent += data
        if descriptors:
            del self.unsent[: socket.send_fds(self.socket, [self.unsent[:1]], descriptors)]
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # reading will tell
            self.unsent.clear()

    def receive(self) -> bool:
        """Adds to `messages` and `descriptors`. False once the other end is closed."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, _READ_BYTES, _MOST_DESCRIPTORS)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        self.descriptors.extend(descriptors)
        unread = self._unread
        unread += data
        while len(unread) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(unread)[0]
            if len(unread) < end:
                break
            self.messages.append(pickle.loads(unread[_HEADER.size : end]))
            del unread[:end]
        return bool(data)

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())
