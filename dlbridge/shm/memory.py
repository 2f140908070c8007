"""The system's part: files in memory that have no path, so nothing is left when their users go."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import re
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Any, TypeVar

from dlbridge.errors import OutOfMemoryError

if sys.platform != "win32":
    import fcntl

_T = TypeVar("_T")
PAGE = mmap.PAGESIZE
CAN_DISCARD = hasattr(mmap, "MADV_REMOVE")
_ZEROS = 2**20
_LARGE = 2**26
# Linux's numbers. Conda's Pythons lack their names, and `os.memfd_create`.
_CLOEXEC_AND_SEALING, _F_ADD_SEALS, _SEAL_SIZE = 3, 1033, 7
_FLOCK = struct.Struct("hhqqi4x")


@cache
def _libc() -> Any:
    """Python's own mmap keeps a second descriptor, and closing that would drop our locks."""
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = address, size, number, number, number, ctypes.c_long
    libc.munmap.argtypes = address, size
    libc.madvise.argtypes = address, size, number
    return libc


@contextmanager
def room_for(size: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        advice = "Share less at once, use fewer workers, or drop arrays that you no longer need"
        if getattr(error, "errno", None) == errno.EMFILE:
            advice = "Raise `ulimit -n`"
        raise OutOfMemoryError(
            f"no room for {size:,} bytes of shared memory: {getattr(error, 'strerror', error)}. "
            f"{advice}."
        ) from error


def _acquire(owned: list[int], function: Callable[..., int], *arguments: object) -> int:
    """No Python code runs between the call and the note of its result, so Ctrl-C cannot lose it."""
    owned.extend(filter((-1).__ne__, starmap(function, [arguments])))
    if not owned:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return owned[0]


def _has_memfd() -> bool:
    return sys.platform == "linux" and hasattr(_libc(), "memfd_create")


def file_name(token: int) -> str:
    return f"dlbridge-{token:016x}"


class File:
    """A mapped file, which takes no room until it is reserved."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        """Closing any descriptor of a file drops all of the process's locks on it."""
        self._addresses: list[int] = []
        self._size = 0

    def create(self, name: str, size: int) -> None:
        if _has_memfd():
            _acquire(self.descriptors, _libc().memfd_create, name.encode(), _CLOEXEC_AND_SEALING)
        else:
            with tempfile.TemporaryFile(prefix=name) as file:
                _acquire(self.descriptors, os.dup, file.fileno())
        os.fchmod(self.descriptors[0], 0o600)
        os.ftruncate(self.descriptors[0], size)
        if _has_memfd():  # a file that shrinks would give its users SIGBUS
            fcntl.fcntl(self.descriptors[0], _F_ADD_SEALS, _SEAL_SIZE)

    def map(self) -> tuple[int, int, int]:
        """The descriptor, the address and the size."""
        descriptor, access = self.descriptors[0], mmap.PROT_READ | mmap.PROT_WRITE
        self._size = os.fstat(descriptor).st_size
        arguments = None, self._size, access, mmap.MAP_SHARED, descriptor, 0
        return descriptor, _acquire(self._addresses, _libc().mmap, *arguments), self._size

    def close(self, heir: File | None) -> None:
        """Like `_acquire`, each step is whole or not begun. An heir gets the descriptors."""
        addresses = map(list.pop, [self._addresses] * len(self._addresses))
        list(map(_libc().munmap, addresses, [self._size]))
        descriptors = map(list.pop, [self.descriptors] * len(self.descriptors))
        list(map(heir.descriptors.append if heir else os.close, descriptors))

    def discard(self, offset: int, size: int) -> bool:
        """Gives pages back, for every process. False where the system cannot, as under gVisor."""
        address = self._addresses[0] + offset
        return CAN_DISCARD and not _libc().madvise(address, size, mmap.MADV_REMOVE)

    def reserve(self, offset: int, size: int) -> None:
        """Claims pages of zeros now, when a lack is an error. At a write it would be SIGBUS."""
        if self.discard(offset, size) and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.descriptors[0], offset, size)
            return
        end = offset + size
        while offset < end:
            offset += os.pwrite(self.descriptors[0], bytes(min(_ZEROS, end - offset)), offset)


def _number(path: str, label: str = "") -> int:
    found = re.search(rf"^{label} *(\d+)", Path(path).read_text(), re.MULTILINE)
    if found is None:
        raise OSError(f"{path} has no {label}")
    return int(found[1])


def _available() -> float:
    """What the machine has free, and what a container's limit leaves."""
    limits = [float("inf")]
    with suppress(OSError):
        limits.append(_number("/proc/meminfo", "MemAvailable:") * 1024)
    with suppress(OSError):
        limit = _number("/sys/fs/cgroup/memory.max")
        used = sum(_number("/sys/fs/cgroup/memory.stat", kind) for kind in ("anon", "shmem"))
        limits.append(limit - used)
    return min(limits)


def check_available(size: int) -> None:
    """Linux would kill some process to find the pages."""
    if size >= _LARGE and size > _available():
        raise OSError(errno.ENOMEM, "that is more than the machine has free")


def lock_shared(descriptor: int, offset: int, size: int) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_SH, size, offset)


def run_alone(
    action: Callable[[], object], descriptor: int, offset: int, size: int, *, then_share: bool
) -> bool:
    """False, at once, if another process has locked any of the range. Either way, this process
    then has a shared lock on the range, or none."""
    then = fcntl.LOCK_SH if then_share else fcntl.LOCK_UN
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, size, offset)
        except (BlockingIOError, PermissionError):
            return False
        action()
    finally:
        fcntl.lockf(descriptor, then, size, offset)  # Ctrl-C could keep a helper from starting
    return True


def run_in_turn(action: Callable[[], _T], descriptor: int, offset: int) -> _T:
    """With one byte of the file as a mutex."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, offset)
        return action()
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


def locked_range(descriptor: int, offset: int, size: int) -> tuple[int, int] | None:
    """The start and end of one lock that another process has in a range."""
    if sys.platform != "linux":  # where the question has another layout, assume the worst
        return offset, offset + size
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, size, 0)
    kind, _, start, length, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, question))
    return None if kind == fcntl.F_UNLCK else (start, start + length if length else offset + size)
