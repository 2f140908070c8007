"""What Linux tells of processes and of their shared memory."""

import contextlib
import os
import time
from pathlib import Path


def open_files(pid="self"):
    """What each descriptor of a process refers to, by its path."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):  # the listing's own
            found[path] = os.readlink(path)
    return found


def arena_files(pid="self"):
    return [path for path, name in open_files(pid).items() if "memfd:dlbridge" in name]


def shared_bytes(pid="self"):
    """The pages in the shared memory that a process has open, whoever uses them."""
    total = 0
    for path in arena_files(pid):
        with contextlib.suppress(OSError):  # it has just been closed
            total += path.stat().st_blocks * 512
    return total


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def eventually(holds):
    deadline = time.monotonic() + 30
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()
