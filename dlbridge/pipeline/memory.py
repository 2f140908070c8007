"""Shared memory that has no name, so that nothing is left of it when its processes are gone."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from dlbridge.errors import OutOfMemoryError

PAGE = mmap.PAGESIZE
_ZEROS = 2**20
_MFD_CLOEXEC = 1
_LARGE = 2**26


@cache
def _libc() -> Any:
    """Python's own mmap keeps a descriptor open for each mapping."""
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = address, size, number, number, number, ctypes.c_long
    libc.munmap.argtypes = address, size
    libc.madvise.argtypes = address, size, number
    return libc


@contextmanager
def _room_for(size: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(
            f"no room for {size:,} bytes of shared memory: {getattr(error, 'strerror', error)}. "
            "Use smaller batches or fewer workers, or keep fewer batches."
        ) from error


def _memfd() -> int:
    """-1 where there is none. From the C library, since conda's Pythons lack `os.memfd_create`."""
    create = getattr(_libc(), "memfd_create", None)
    return -1 if create is None else int(create(b"dlbridge", _MFD_CLOEXEC))


def _create() -> int:
    if (descriptor := _memfd()) >= 0:
        return descriptor
    with tempfile.TemporaryFile(prefix="dlbridge") as file:
        return os.dup(file.fileno())


def open_memory(size: int) -> int:
    """A descriptor of memory that takes no room until it is reserved."""
    with _room_for(size):
        descriptor = _create()
        try:
            os.ftruncate(descriptor, size)
        except BaseException:
            os.close(descriptor)
            raise
    return descriptor


def _available() -> float:
    with suppress(OSError):
        if found := re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text()):
            return int(found[1]) * 1024
    return float("inf")


def reserve(descriptor: int, offset: int, size: int) -> None:
    """Claims pages now, when a lack of them is an error. At the first write it would be SIGBUS."""
    with _room_for(size):
        if size >= _LARGE and size > _available():  # Linux would kill some process to find them
            raise OSError(errno.ENOMEM, "that is more than the machine has free")
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, offset, size)
            return
        end = offset + size
        while offset < end:
            offset += os.pwrite(descriptor, bytes(min(_ZEROS, end - offset)), offset)


class Segment:
    """A mapping. It needs no descriptor, and lasts as long as this object."""

    address = 0

    def __init__(self, descriptor: int, size: int) -> None:
        self.size, self._libc = size, _libc()
        access = mmap.PROT_READ | mmap.PROT_WRITE
        with _room_for(size):
            address = self._libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
            if address == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.address = address

    def discard(self, start: int, end: int) -> None:
        """Gives back the whole pages in a range, where the system can."""
        start, end = start + -start % PAGE, end - end % PAGE
        if start < end and hasattr(mmap, "MADV_REMOVE"):
            self._libc.madvise(self.address + start, end - start, mmap.MADV_REMOVE)

    def __del__(self) -> None:
        if self.address:
            self._libc.munmap(self.address, self.size)
