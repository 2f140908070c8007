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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from dlbridge.errors import OutOfMemoryError

if sys.platform != "win32":
    import fcntl

PAGE = mmap.PAGESIZE
CAN_DISCARD = hasattr(mmap, "MADV_REMOVE")
_ZEROS = 2**20
_LARGE = 2**26
# Linux's numbers. Conda's Pythons lack their names, and `os.memfd_create`.
_MFD_CLOEXEC_AND_SEALING, _F_ADD_SEALS, _SEAL_SIZE = 3, 1033, 7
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


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _has_memfd() -> bool:
    return sys.platform == "linux" and hasattr(_libc(), "memfd_create")


def create(name: str, size: int) -> int:
    """A descriptor of memory that takes no room until it is reserved."""
    if _has_memfd():
        descriptor = _checked(_libc().memfd_create(name.encode(), _MFD_CLOEXEC_AND_SEALING))
    else:
        with tempfile.TemporaryFile(prefix=name) as file:
            descriptor = os.dup(file.fileno())
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        if _has_memfd():  # a file that shrinks would give its users SIGBUS
            fcntl.fcntl(descriptor, _F_ADD_SEALS, _SEAL_SIZE)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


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


def reserve(descriptor: int, offset: int, size: int) -> None:
    """Claims pages now, when a lack of them is an error. At the first write it would be SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, offset, size)
        return
    end = offset + size
    while offset < end:
        offset += os.pwrite(descriptor, bytes(min(_ZEROS, end - offset)), offset)


def map_whole(descriptor: int, size: int) -> int:
    access = mmap.PROT_READ | mmap.PROT_WRITE
    return _checked(_libc().mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0))


def unmap(address: int, size: int) -> None:
    _libc().munmap(address, size)


def discard(address: int, size: int) -> None:
    """Gives pages back, for every process, where the system can."""
    if CAN_DISCARD:
        _libc().madvise(address, size, mmap.MADV_REMOVE)


def lock_shared(descriptor: int, offset: int, size: int) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_SH, size, offset)


def lock_alone(descriptor: int, offset: int, size: int) -> bool:
    """False, at once, if another process has locked any of the range."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, size, offset)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(descriptor: int, offset: int, size: int) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_UN, size, offset)


def locked_range(descriptor: int, offset: int, size: int) -> tuple[int, int] | None:
    """The start and end of one lock that another process has in a range. Linux only."""
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, size, 0)
    kind, _, start, length, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, question))
    return None if kind == fcntl.F_UNLCK else (start, start + length if length else offset + size)
