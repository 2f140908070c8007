"""`parallel_map`: the consumer's side of the worker processes."""

from __future__ import annotations

import gc
import itertools
import operator
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge.bridge.containers import map_leaves
from dlbridge.bridge.crossing import Walk, carry_out
from dlbridge.bridge.decisions import Request, make_request
from dlbridge.devices import CPU
from dlbridge.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, a_type
from dlbridge.pipeline.channel import Channel, load_batch
from dlbridge.pipeline.errors import WorkerError, count
from dlbridge.pipeline.iterating import with_progress
from dlbridge.pipeline.memory import Segment
from dlbridge.pipeline.shipping import Shipment, pack

# A new interpreter, never a fork: JAX and CUDA do not survive one.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from dlbridge.pipeline.worker import main; main(int(sys.argv[1]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_LOOK_MILLISECONDS = 500
_EXIT_SECONDS = 2


class _RemoteTraceback(Exception):
    """The cause of an exception that was raised in a worker."""


class _Lease:
    """The owner of the consumer's arrays on a slot. It goes when the last framework lets go."""

    __slots__ = ("address", "memory", "number", "segment")

    def __init__(self, memory: _Memory, number: int, segment: int, offset: int, size: int) -> None:
        self.memory, self.number, self.segment = memory, number, memory.segments[segment]
        self.address = self.segment.address + offset
        memory.lent[number] = self.segment, offset, offset + size

    def __del__(self) -> None:
        self.memory.release(self.number)


class _Memory:
    """The consumer's view of one worker's pool."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.lent: dict[int, tuple[Segment, int, int]] = {}
        self.released: deque[int] = deque()
        self._closed_by: int | None = None
        self._forks = len(_forks)

    def release(self, number: int) -> None:
        """Called from any thread at any time, so each step is atomic."""
        segment, start, end = self.lent.pop(number)
        if self._closed_by is None:
            self.released.append(number)
        elif self._is_private():
            segment.discard(start, end)

    def _is_private(self) -> bool:
        """False if a forked child may have arrays here that this process knows nothing of."""
        return self._closed_by == os.getpid() and self._forks == len(_forks)

    def close(self) -> None:
        """Gives back all but the slots that are still in use. The worker must be gone."""
        self._closed_by = os.getpid()
        lent, segments, self.segments = list(self.lent.values()), self.segments, []
        for segment in segments if self._is_private() else ():
            kept = sorted((start, end) for owner, start, end in lent if owner is segment)
            for (_, start), (end, _) in itertools.pairwise([(0, 0), *kept, (segment.size, 0)]):
                segment.discard(start, end)


_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _forks.append(None))


class _Worker:
    def __init__(self, number: int, shipment: Shipment) -> None:
        self.number, self.memory = number, _Memory()
        self.items: deque[int] = deque()
        """The positions of those that it was given, and that the consumer has yet to take."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        theirs.setblocking(True)
        self.channel = Channel(ours)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=_ONE_THREAD | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the consumer
            )
        self.channel.send(shipment)

    def give(self, position: int, item: bytes) -> None:
        released = self.memory.released
        self.items.append(position)
        self.channel.send((item, [released.popleft() for _ in range(len(released))]))

    def death(self) -> WorkerError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        status, advice = self.process.returncode, ""
        how = "closed its connection" if status is None else f"exited with status {status}"
        with suppress(TypeError, ValueError):
            how = f"was killed by {signal.Signals(-status).name}"
        if status == -signal.SIGKILL:
            advice = " If the system ran out of memory, use smaller batches or fewer workers."
        waiting = list(self.items)[len(self.channel.messages) :]
        when = f" before it finished item {waiting[0]}" if waiting else ""
        return WorkerError(f"worker {self.number} {how}{when}.{advice}")

    def _map(self, sizes: list[int]) -> None:
        for size in sizes:
            if not self.channel.descriptors:
                raise OutOfMemoryError(
                    "no file descriptor is left for the pool. Raise `ulimit -n`."
                )
            with open(self.channel.descriptors.popleft(), "rb", buffering=0) as file:
                self.memory.segments.append(Segment(file.fileno(), size))
        gc.collect(0)  # the pool grew. JAX lets go of some memory only at a collection.

    def take(self, convert: Callable[[Tensor], Any]) -> Any:
        sizes, places, data, trace = self.channel.messages.popleft()
        position = self.items.popleft()
        if trace is not None:
            where = f"worker {self.number} failed on item {position}"
            error = (
                pickle.loads(data) if data else WorkerError(f"{where}: {trace.splitlines()[-1]}")
            )
            raise error from _RemoteTraceback(f"{where}\n{trace.rstrip()}")
        if sizes:
            self._map(sizes)
        leases = [_Lease(self.memory, *place) for place in places]

        def arrive(index: int, offset: int, shape: Any, strides: Any, key: int, traits: int) -> Any:
            lease = leases[index]
            address = lease.address + offset
            return convert(_capsule.describe(address, shape, strides, key, (CPU, 0), traits, lease))

        return load_batch(data, arrive)

    def close(self, patient: bool) -> None:
        self.channel.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS if patient else 0)
        if self.process.returncode is None:
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        self.memory.close()


def _close(crew: list[_Worker], pid: int, patient: bool = False) -> None:
    if os.getpid() == pid:  # and not a forked child's copy of the iterator
        for worker in crew:
            worker.channel.close()
        while crew:
            crew.pop().close(patient)


def _wait_for(wanted: _Worker, crew: list[_Worker]) -> None:
    """Serves every worker meanwhile, so that none is blocked and no death goes unnoticed."""
    while not wanted.channel.messages:
        poller = select.poll()
        for worker in crew:
            writing = select.POLLOUT if worker.channel.unsent else 0
            poller.register(worker.channel.socket, select.POLLIN | writing)
        events = dict(poller.poll(_LOOK_MILLISECONDS))
        for worker in crew:
            if worker.channel.socket.fileno() in events:
                worker.channel.flush()
                alive = worker.channel.receive()
            else:  # a process that it started may be holding its socket open
                alive = bool(events) or worker.process.poll() is None
            if not alive and not wanted.channel.messages:
                raise worker.death()


def _convert(to: Any, device: object, tensor: Tensor) -> Any:
    return _capsule.to(tensor, to, device=device)


def _in_workers(
    shipment: Shipment, items: Iterator[Any], workers: int, depth: int, convert: Any
) -> Generator[Any]:
    crew: list[_Worker] = []
    turns: deque[_Worker] = deque()
    failures: list[Exception] = []
    numbered = enumerate(items)

    def give_one() -> None:
        """An error of `items` waits for its turn, after the batches before it."""
        try:
            position, item = next(numbered)
            data = shipment.dump_item(position, item)
        except Exception as error:  # StopIteration too
            failures.append(error)
            return
        if position < workers:
            crew.append(_Worker(position, shipment))
        turns.append(crew[position % workers])
        turns[-1].give(position, data)

    at_exit = weakref.finalize(give_one, _close, crew, os.getpid())
    try:
        while not failures and len(turns) < workers * depth:
            give_one()
        while turns:
            worker = turns.popleft()
            _wait_for(worker, crew)
            if not failures:
                give_one()
            yield worker.take(convert)
        if not isinstance(failures[0], StopIteration):
            raise failures.pop()
        _close(crew, os.getpid(), patient=True)
    finally:
        at_exit()


def _in_this_process(
    fn: Callable[[Any], Any], items: Iterator[Any], request: Request
) -> Generator[Any]:
    for item in items:
        yield map_leaves(Walk(request, carry_out).leaf, fn(item))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    fn: Callable[[Any], Any],
    items: Iterable[Any],
    *,
    workers: int | None = None,
    to: Any = "numpy",
    device: object = None,
    prefetch: int = 2,
    progress: bool = False,
) -> Generator[Any]:
    """Call `fn` on each item in worker processes, and give the results in order.

    A result is any nesting of arrays and other values. Its arrays come as the target's views of
    shared memory, and can be kept for as long as you like. An array that `fn` makes with
    `dl.pipeline.empty` is never copied, and any other is copied once.

    workers: how many processes. None is one for each core, and 0 calls `fn` in this process.
    prefetch: how many items each worker is given ahead.

    >>> list(dl.pipeline.parallel_map(np.arange, [2, 3], workers=1, to="torch"))
    [tensor([0, 1]), tensor([0, 1, 2])]
    """
    workers = _cores() if workers is None else count("workers", workers, 0)
    depth = count("prefetch", prefetch, 1)
    if not callable(fn):
        raise ArgumentTypeError(f"fn must be a function, not {a_type(fn)}. It comes first.")
    if workers and os.name != "posix":
        raise ArgumentError("worker processes need Linux, macOS or another Unix. Pass workers=0.")
    request = make_request(to, None, device, None, False, None, None)
    try:
        iterator = iter(items)
    except TypeError:
        raise ArgumentTypeError(f"items must be iterable, not {a_type(items)}.") from None
    if workers:
        convert = partial(_convert, to, request.device)
        result = _in_workers(pack(fn), iterator, workers, depth, convert)
    else:
        result = _in_this_process(fn, iterator, request)
    return with_progress(result, operator.length_hint(items) or None) if progress else result
