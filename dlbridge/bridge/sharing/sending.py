"""Shared tensors in the pickles of `multiprocessing`, which hold an address and no data.

While a message is on its way, nobody else can keep its blocks, so the sender does. The receiver
takes its own hold, and then writes the message's number to a pipe of the sender's. A child process
that exits first leaves its blocks and that pipe to a keeper.
"""

from __future__ import annotations

import _thread
import itertools
import multiprocessing
import multiprocessing.util
import os
import pickle
import queue
import select
import struct
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

from dlbridge._capsule import Tensor
from dlbridge.bridge.sharing import arenas
from dlbridge.bridge.sharing.arenas import Block, View
from dlbridge.bridge.sharing.opening import IS_BUILT, Address, GoneError, open_theirs

_RECEIPT = struct.Struct("=Q")
_STOP = 0
_AFTER_QUEUES = -10  # at exit, a queue is flushed with priority -5
_LINGER_SECONDS = 0.5
_KEEP_SECONDS = 60
_LOOK_MILLISECONDS = 100
_LOKY = ("loky.backend.reduction", "joblib.externals.loky.backend.reduction")
_KEEPER = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import keep; keep()"


def torch_worker() -> Any:
    """The `WorkerInfo`, if this process is a worker of PyTorch's DataLoader."""
    data = sys.modules.get("torch.utils.data")
    return None if data is None else data.get_worker_info()


def _is_running(pid: int | None) -> bool:
    return os.path.exists(f"/proc/{pid}/cwd")  # which a zombie lacks


def _read_receipts(pipe: int, blocks: dict[int, Any]) -> bool:
    """False if it was told to stop."""
    numbers = [number for (number,) in _RECEIPT.iter_unpack(os.read(pipe, select.PIPE_BUF))]
    for number in numbers:
        blocks.pop(number, None)
    return _STOP not in numbers


class _Outbox:
    """The blocks that this process has sent, and that have not yet arrived."""

    def __init__(self) -> None:
        self.pipe = os.pipe()
        self.name = os.readlink(f"/proc/self/fd/{self.pipe[0]}")
        self.blocks: dict[int, Block] = {}
        self.numbers = itertools.count(1)
        self._stopped: queue.SimpleQueue[None] = queue.SimpleQueue()
        with suppress(RuntimeError):  # no thread can start at exit
            _thread.start_new_thread(self._serve, ())

    def _serve(self) -> None:
        while _read_receipts(self.pipe[0], self.blocks):
            pass
        self._stopped.put(None)

    def hand_over(self) -> None:
        parent = multiprocessing.parent_process()
        if parent is None or torch_worker():  # these exit only once nobody will read
            return
        deadline = time.monotonic() + _LINGER_SECONDS
        while self.blocks and time.monotonic() < deadline:
            time.sleep(0.002)
        if self.blocks and _is_running(parent.pid):
            os.write(self.pipe[1], _RECEIPT.pack(_STOP))
            with suppress(queue.Empty):
                self._stopped.get(timeout=_LINGER_SECONDS)
            self._start_keeper(parent.pid)
            self.blocks.clear()

    def _start_keeper(self, parent: int | None) -> None:
        addresses = {number: Address.of(block) for number, block in self.blocks.items()}
        kept = {address.descriptor for address in addresses.values()}
        keeper = subprocess.Popen(
            [sys.executable, "-c", _KEEPER, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[*self.pipe, *kept],  # they keep their numbers
        )
        assert keeper.stdin is not None and keeper.stdout is not None
        with keeper.stdin, keeper.stdout:
            pickle.dump((self.pipe[0], parent, addresses), keeper.stdin)
            keeper.stdin.flush()
            keeper.stdout.read()
        keeper.returncode = 0  # it is meant to outlive this process


def keep() -> None:
    """A keeper's whole life. It ends when all has arrived, with the sender's parent, or in time."""
    pipe, parent, addresses = pickle.load(sys.stdin.buffer)
    places = {address.token: address.descriptor for address in addresses.values()}
    opened = [arenas.adopt(token, descriptor) for token, descriptor in places.items()]
    blocks = {number: address.hold() for number, address in addresses.items()}
    opened.clear()
    os.close(sys.stdout.fileno())  # the sender may go
    poller, deadline = select.poll(), time.monotonic() + _KEEP_SECONDS
    poller.register(pipe, select.POLLIN)
    while blocks and _is_running(parent) and time.monotonic() < deadline:
        if poller.poll(_LOOK_MILLISECONDS):
            _read_receipts(pipe, blocks)
    blocks.clear()
    os._exit(0)


_outbox: _Outbox | None = None


def _forget_outbox() -> None:
    global _outbox
    if _outbox is not None:
        list(map(os.close, _outbox.pipe))
        _outbox.blocks.clear()
    _outbox = None


def _at_exit() -> None:
    if _outbox is not None:
        _outbox.hand_over()


def _prepare_exit(_: object = None) -> None:
    """Ahead of any message, since a queue's thread may pickle the first one during the exit."""
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=_AFTER_QUEUES)


def _send_block(block: Block) -> tuple[Any, ...]:
    """Once for each message, however many of its tensors lie in the block."""
    global _outbox
    with arenas.lock:
        outbox = _outbox = _outbox or _Outbox()
    number = next(outbox.numbers)
    outbox.blocks[number] = block
    return _receive_block, (tuple(Address.of(block)), outbox.pipe[0], outbox.name, number)


def _keepers(pipe: int, name: str) -> list[int]:
    """The processes that have a sender's pipe."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            found += [int(pid)] * (os.readlink(f"/proc/{pid}/fd/{pipe}") == name)
    return found


def _send_receipt(pid: int, pipe: int, name: str, number: int) -> bool:
    with suppress(OSError):
        if (ours := open_theirs(pid, pipe, name, os.O_RDWR | os.O_NONBLOCK)) is not None:
            with open(ours, "wb", buffering=0) as file:
                file.write(_RECEIPT.pack(number))
            return True
    return False


def _receive_block(place: tuple[int, ...], pipe: int, name: str, number: int) -> Block:
    address, block = Address(*place), None
    with suppress(PermissionError):  # which is also what a process that has just exited gives
        block = address.hold()
    if block is None or not _send_receipt(address.pid, pipe, name, number):
        for pid in _keepers(pipe, name):
            block = block or address._replace(pid=pid).hold()
            if block is not None and _send_receipt(pid, pipe, name, number):
                break
    if block is None:
        raise GoneError(
            f"a shared tensor cannot be received: its sender, process {address.pid}, has ended, or "
            "belongs to another user, container or machine. Keep the sender alive until the "
            "message is read, or send the data itself with pickle.dumps(t)."
        )
    return block


def _receive_tensor(block: Block, *view: Any) -> Tensor:
    return View(*view).on(block)


def _send_tensor(tensor: Tensor) -> Any:
    block = arenas.block_under(tensor)
    if block is None:
        return tensor.__reduce_ex__(4)
    if tensor._guard is not None:
        tensor._guard(tensor, "export")
    return _receive_tensor, (block, *View.of(tensor, block))


def teach_picklers() -> None:
    """loky, which runs joblib's workers, has its own table. It is not imported for this."""
    picklers: list[Any] = [ForkingPickler, *filter(None, map(sys.modules.get, _LOKY))]
    for pickler in picklers:
        pickler.register(Tensor, _send_tensor)
        pickler.register(Block, _send_block)


if IS_BUILT:
    teach_picklers()
    os.register_at_fork(after_in_child=_forget_outbox)
    multiprocessing.util.register_after_fork(_Outbox, _prepare_exit)
    _prepare_exit()
