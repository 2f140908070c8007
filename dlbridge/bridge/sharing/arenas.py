"""Blocks of shared memory, each of which lives for as long as any process uses it.

An arena is one large, sparse file, so thousands of blocks need one descriptor. Only its maker adds
blocks, each at a new offset. A process that uses a block has a shared POSIX lock on its range,
which the kernel drops however that process ends. Whoever can lock a range alone gives its pages
back: the last user as it lets go, or a sweep if that user was killed.

A block starts with its size and a random key, which tell it from whatever was there before.
"""

from __future__ import annotations

import _thread
import bisect
import itertools
import os
import select
import struct
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.bridge.sharing import memory
from dlbridge.devices import CPU
from dlbridge.tensors import extent

ALIGNMENT = 64
"""Of every array, which is enough for any framework. A block's header takes as many bytes."""
_HEADER = struct.Struct("=QQ")
_FIRST_ARENA, _LARGEST_ARENA = 2**26, 2**34
_SWEEP_SECONDS = 0.5
_FORK_MILLISECONDS = 10_000

lock = threading.RLock()
"""Reentrant, because the garbage collector may release a block between any two steps."""
_arenas: dict[int, weakref.ref[Arena]] = {}
"""By token."""


class _Process:
    """What a forked child does not take over."""

    def __init__(self) -> None:
        self.growing: Arena | None = None
        self.used = 0
        self.sweeping = False


_process = _Process()


def _random() -> int:
    return int.from_bytes(os.urandom(8), "little")


def file_name(token: int) -> str:
    return f"dlbridge-{token:016x}"


class Block:
    """This process's hold on a block. There is one such object for each."""

    __slots__ = ("__weakref__", "address", "arena", "key", "offset", "published", "size")

    def __init__(self, arena: Arena, offset: int, size: int, key: int) -> None:
        self.arena, self.offset, self.size, self.key = arena, offset, size, key
        self.address = arena.address + offset
        self.published = False
        """Whether the user knows it as shared memory. Until then, a pool may use it again."""

    def write_header(self) -> None:
        os.pwrite(self.arena.descriptor, _HEADER.pack(self.size, self.key), self.offset)

    def renew(self) -> bool:
        """Makes it a new block, unless another process uses it."""
        place = self.arena.descriptor, self.offset, self.size
        with lock:
            try:
                if not memory.lock_alone(*place):
                    return False
                self.key = (self.key + 1) % 2**64
                self.write_header()
            finally:
                memory.lock_shared(*place)
        return True


class View(NamedTuple):
    """A tensor's place in a block."""

    offset: int
    shape: Sequence[int]
    strides: Sequence[int] | None
    dtype: int
    traits: int = 0
    first_bit: int = 0

    @staticmethod
    def of(tensor: Tensor, block: Block) -> View:
        offset, key = tensor.data_ptr - block.address, tensor.dtype._key
        return View(offset, tensor.shape, tensor.strides, key, tensor._traits, tensor._first_bit)

    def on(self, block: Block, owner: object = None) -> Tensor:
        offset, shape, strides, key, traits, bit = self
        address = block.address + offset
        return _capsule.describe(
            address, shape, strides, key, (CPU, 0), traits, owner or block, bit
        )


class Arena:
    """It takes over `descriptor`. Make one only under the lock, if none has its token."""

    def __init__(self, token: int, descriptor: int) -> None:
        self.token, self.descriptor = token, descriptor
        self.descriptors = [descriptor]
        """Closing any descriptor of a file drops all of the process's locks on it."""
        self._blocks: dict[int, tuple[weakref.ref[Block], int]] = {}
        self._offsets: list[int] = []
        self.maker: _Process | None = None
        try:
            self.size = os.fstat(descriptor).st_size
            self.address = memory.map_whole(descriptor, self.size)
        except BaseException:
            os.close(descriptor)
            raise
        close = weakref.finalize(self, _close, token, self.descriptors, self.address, self.size)
        close.atexit = False
        _arenas[token] = weakref.ref(self)

    def add(self, offset: int, size: int, key: int) -> Block:
        block = Block(self, offset, size, key)
        if offset not in self._blocks:  # or else its last holder is dying, on another thread
            bisect.insort(self._offsets, offset)
        self._blocks[offset] = weakref.ref(block, partial(self._release, offset, size)), size
        memory.lock_shared(self.descriptor, offset, size)
        return block

    def _held(self, offset: int) -> Block | None:
        known = self._blocks.get(offset)
        return None if known is None else known[0]()

    def hold(self, offset: int, key: int) -> Block | None:
        """The block at an offset, or None if that is no longer the one with this key."""

        def header() -> tuple[int, ...]:
            return _HEADER.unpack(os.pread(self.descriptor, _HEADER.size, offset))

        if offset % memory.PAGE or not 0 <= offset < self.size:
            return None
        with lock:
            size, found = header()
            if found != key or not 0 < size <= self.size - offset:
                return None
            block = self._held(offset) or self.add(offset, size, key)
            return block if header() == (size, key) else None  # it may have gone before the lock

    def _release(self, offset: int, size: int, dead: weakref.ref[Block]) -> None:
        if sys.is_finalizing():  # a frozen thread may have the lock
            return
        with lock:
            if self._blocks.get(offset, (None,))[0] is not dead:
                return
            del self._blocks[offset], self._offsets[bisect.bisect_left(self._offsets, offset)]
            # In this order, so that of two users who let go at once, one finds itself alone.
            memory.unlock(self.descriptor, offset, size)
            if not self._discard(offset, size) and self.maker is _process:
                start_sweeping()
            self._retire()

    def _discard(self, offset: int, size: int) -> bool:
        try:
            if not memory.lock_alone(self.descriptor, offset, size):
                return False
            memory.discard(self.address + offset, size)
        finally:
            memory.unlock(self.descriptor, offset, size)
        return True

    def _retire(self) -> None:
        """Its maker keeps an arena while others use it, or they would need a descriptor for each
        new block."""
        if self is _process.growing and not self._blocks and self._discard(0, self.size):
            _process.growing = None

    def sweep(self) -> None:
        """Gives back the pages that no process uses."""
        with lock:
            ours = sorted((start, start + size) for start, (_, size) in self._blocks.copy().items())
            pairs = itertools.pairwise([(0, 0), *ours, (self.size, 0)])
            gaps = [(start, end) for (_, start), (end, _) in pairs] if memory.CAN_DISCARD else []
            while gaps:
                start, end = gaps.pop()
                if start >= end or self._discard(start, end - start):
                    continue
                if theirs := memory.locked_range(self.descriptor, start, end - start):
                    gaps += [(start, theirs[0]), (theirs[1], end)]
            self._retire()

    def blocks(self) -> list[Block]:
        return [block for ref, _ in list(self._blocks.values()) if (block := ref())]

    def block_under(self, first: int, end: int) -> Block | None:
        with lock:
            place = bisect.bisect_right(self._offsets, first - self.address)
            block = self._held(self._offsets[place - 1]) if place else None
        return block if block is not None and end <= block.address + block.size else None


def _close(token: int, descriptors: list[int], address: int, size: int) -> None:
    memory.unmap(address, size)
    with lock:
        if successor := known_arena(token):  # another thread has opened the file again
            successor.descriptors += descriptors
            return
        _arenas.pop(token, None)
        for descriptor in descriptors:
            os.close(descriptor)


def known_arena(token: int) -> Arena | None:
    ref = _arenas.get(token)
    return None if ref is None else ref()


def _open_arenas() -> list[Arena]:
    return [arena for ref in list(_arenas.values()) if (arena := ref())]


def adopt(token: int, descriptor: int) -> Arena:
    """Another process's arena. This takes over the descriptor."""
    with lock, memory.room_for(_FIRST_ARENA):
        if (arena := known_arena(token)) is None:
            return Arena(token, descriptor)
        arena.descriptors.append(descriptor)
        return arena


def abandon(descriptor: int) -> None:
    """Closes a descriptor that another process sent, unless it is of an open arena."""
    with lock:
        for arena in _open_arenas():
            if os.path.sameopenfile(arena.descriptor, descriptor):
                return arena.descriptors.append(descriptor)
        return os.close(descriptor)


def allocate(nbytes: int) -> Block:
    """A block with room for `nbytes` after its header."""
    size = ALIGNMENT + nbytes + -(ALIGNMENT + nbytes) % memory.PAGE
    with memory.room_for(nbytes):
        memory.check_available(size)
        with lock:
            arena, offset = _process.growing, _process.used
            if arena is None or offset + size > arena.size:
                usual = _FIRST_ARENA if arena is None else min(4 * arena.size, _LARGEST_ARENA)
                token, offset = _random(), 0
                arena = Arena(token, memory.create(file_name(token), max(size, usual)))
                arena.maker = _process
            _process.growing, _process.used = arena, offset + size
            block = arena.add(offset, size, _random())
        memory.reserve(arena.descriptor, offset, size)
        block.write_header()
    return block


def block_under(tensor: Tensor) -> Block | None:
    """The block that all of a host tensor's elements lie in."""
    address = tensor.data_ptr
    for arena in _open_arenas():
        if arena.address <= address < arena.address + arena.size and tensor.size:
            return arena.block_under(*extent(tensor))
    return None


def _sweep_while_open(process: _Process) -> None:
    pause = _SWEEP_SECONDS
    while process.sweeping:
        time.sleep(pause)
        start = time.thread_time()
        with lock:
            list(map(Arena.sweep, _open_arenas()))
            process.sweeping = bool(_open_arenas())
        pause = max(_SWEEP_SECONDS, 100 * (time.thread_time() - start))


def start_sweeping() -> None:
    """Nothing tells of a user that was killed, so a thread looks now and then."""
    with lock, suppress(RuntimeError):  # no thread can start at exit
        if not _process.sweeping:
            _process.sweeping = True
            _thread.start_new_thread(_sweep_while_open, (_process,))


# A forked child has the parent's arrays, but none of its locks. So the parent keeps every block
# until the child has locked them, and has said so by closing a pipe.
_inherited: list[Block] = []
_pipe: list[int] = []


def _before_fork() -> None:
    _inherited[:] = [block for arena in _open_arenas() for block in arena.blocks()]
    _pipe[:] = os.pipe() if _inherited else ()


def _end_fork() -> None:
    while _pipe:
        os.close(_pipe.pop())
    _inherited.clear()


def _after_fork_in_parent() -> None:
    try:
        if _pipe:
            os.close(_pipe.pop())
            poller = select.poll()
            poller.register(_pipe[0])
            poller.poll(_FORK_MILLISECONDS)
    finally:
        _end_fork()


def _after_fork_in_child() -> None:
    global _process
    _process = _Process()
    for block in _inherited:
        memory.lock_shared(block.arena.descriptor, block.offset, block.size)
    _end_fork()


if hasattr(os, "register_at_fork"):
    # The lock's own methods are the hooks, since Ctrl-C cannot cut one of those short.
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release)
