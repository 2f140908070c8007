"""A worker thread that runs jobs in the order in which they came."""

from __future__ import annotations

import atexit
import contextvars
import os
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from dlbridge._capsule import Tensor
from dlbridge.bridge.overlap import overlaps
from dlbridge.eager import scope, writes
from dlbridge.eager.specs import ABSENT, alias
from dlbridge.errors import BridgeError

_EXIT_SECONDS = 2.0
"""How long the interpreter's exit waits for kernels that are running."""


class CancelledError(BridgeError, RuntimeError):
    """A job was dropped before it ran."""


class Job:
    """One call on a worker thread. `finish(result, error)` is called once, whatever happens."""

    __slots__ = ("_running", "context", "finish", "function", "keeps", "reads")

    def __init__(
        self,
        function: Callable[[], Any],
        reads: tuple[Any, ...],
        finish: Callable[[Any, BaseException | None], None],
    ) -> None:
        self.function: Any = function
        self.finish: Any = finish
        self.reads = reads
        self.keeps: list[Tensor] = []
        """Memory that was written while it waited. A tape knows writes by their address, and so
        must not find a result that it saved before them in the same place."""
        self.context: Any = contextvars.copy_context()  # np.errstate, the stream, open audits
        self._running = threading.Lock()
        self._running.acquire()

    def wait(self) -> None:
        with self._running:  # which Ctrl-C interrupts
            pass

    def _call(self) -> Any:
        scope.current.set(scope.PLAIN)
        return self.function()

    def run(self) -> None:
        try:
            result = self.context.run(self._call)
        except BaseException as error:
            _drop_locals(error)
            self.end(None, error)
        else:
            self.end(result, None)

    def end(self, result: Any, error: BaseException | None) -> None:
        finish, self.function, self.finish, self.context = self.finish, None, None, None
        finish(result, error)
        # Only now: until its results are there, they cannot be seen to be views of what it reads.
        self.reads, self.keeps = (), []

    def release(self) -> None:
        self.keeps.clear()
        self._running.release()


def _drop_locals(error: BaseException | None) -> None:
    """An error that is kept must not keep the operands."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _reads_from(job: Job, target: Tensor) -> bool:
    in_memory = (x for x in job.reads if isinstance(x, Tensor) and not x._traits & ABSENT)
    return any(overlaps(alias(x), target) for x in in_memory)


class Executor:
    """The thread lives while the executor is held, or has work."""

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit, self._holders = name, limit, 0
        self._jobs: deque[Job] = deque()
        """The first one is running, if `_busy`."""
        self._busy = False
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition()
        _executors.add(self)
        writes.watch(self)

    def hold(self) -> None:
        with self._changed:
            self._holders += 1

    def release(self) -> None:
        with self._changed:
            self._holders -= 1
            self._changed.notify_all()

    def submit(self, job: Job) -> None:
        with self._changed:
            while len(self._jobs) >= self._limit:
                self._changed.wait()
            if self._thread is None:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._thread = thread
            self._jobs.append(job)
            self._changed.notify_all()

    def _next(self) -> Job | None:
        with self._changed:
            while not self._jobs and self._holders:
                self._changed.wait()
            if self._jobs and self._thread is threading.current_thread():
                self._busy = True
                return self._jobs[0]
            if self._thread is threading.current_thread():
                self._thread = None
            return None

    def _work(self) -> None:
        while job := self._next():
            job.run()
            with self._changed:
                self._jobs.popleft()
                self._busy = False
                self._changed.notify_all()
            job.release()

    def _snapshot(self) -> list[Job]:
        """The jobs to wait for. There are none for the worker itself."""
        with self._changed:
            return [] if self._thread is threading.current_thread() else list(self._jobs)

    def drain(self) -> None:
        """Waits for the jobs that have been submitted so far."""
        for job in self._snapshot():
            job.wait()

    def before_write(self, target: Tensor) -> None:
        # Oldest first: a job that has ended by now has given the later ones their operands. What
        # follows a reader may read a view that the reader is yet to make, so all are waited for.
        if any(_reads_from(job, target) for job in self._snapshot()):
            self.drain()
            return
        with self._changed:
            if self._jobs:
                self._jobs[-1].keeps.append(target)

    def cancel(self, reason: str, only: Job | None = None) -> None:
        """Drops the jobs that have not started."""
        with self._changed:
            waiting = list(self._jobs)[self._busy :]
            dropped = [job for job in waiting if only is None or job is only]
            for job in dropped:
                self._jobs.remove(job)
            self._changed.notify_all()
        for job in dropped:
            job.end(None, CancelledError(reason))
            job.release()

    def _after_fork(self) -> None:
        self._changed, self._thread, self._busy = threading.Condition(), None, False
        if self._jobs and self._jobs[0].finish is None:
            self._jobs.popleft().release()
        self.cancel("the process was forked before it ran")


_executors: weakref.WeakSet[Executor] = weakref.WeakSet()


def _at_exit() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    executors = list(_executors)
    for executor in executors:
        executor.cancel("the interpreter is exiting")
    for executor in executors:
        with executor._changed:
            while executor._busy and executor._changed.wait(deadline - time.monotonic()):
                pass


def _after_fork() -> None:
    for executor in list(_executors):
        executor._after_fork()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
