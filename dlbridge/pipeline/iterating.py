"""What is put around a stream of batches: a thread that runs ahead, and a progress bar."""

from __future__ import annotations

import contextvars
import queue
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, TypeVar

from dlbridge.pipeline.errors import needed

_T = TypeVar("_T")
_PATIENCE_SECONDS = 2.0


def _produce(items: Generator[Any], turns: queue.SimpleQueue[bool], ready: Any) -> None:
    try:
        with closing(items):
            while turns.get():
                ready.put((next(items), None))
    except BaseException as error:  # StopIteration too
        ready.put((None, error))


def _stop(thread: threading.Thread, turns: queue.SimpleQueue[bool]) -> None:
    while not turns.empty():
        try:
            turns.get_nowait()
        except queue.Empty:
            break
    turns.put(False)
    if thread is not threading.current_thread():
        thread.join(_PATIENCE_SECONDS)  # a source may be blocked for good


def prefetched(
    items: Generator[_T], depth: int, is_cheap: Callable[[_T], bool] | None = None
) -> Generator[_T]:
    """The same items, of which a thread makes up to `depth` ahead of time.

    While each `is_cheap`, they are made here, in less time than it takes to wake a thread.
    """
    if not depth:
        yield from items
        return
    turns: queue.SimpleQueue[bool] = queue.SimpleQueue()
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    while is_cheap is not None and ready.empty():
        try:
            item = next(items)
        except StopIteration:
            return
        if is_cheap(item):
            yield item
        else:
            ready.put((item, None))
    for _ in range(depth - ready.qsize()):
        turns.put(True)
    thread = threading.Thread(
        target=contextvars.copy_context().run,  # so that an open audit sees the source's copies
        args=(_produce, items, turns, ready),
        name="dlbridge prefetch",
        daemon=True,
    )
    thread.start()
    stop = weakref.finalize(thread, _stop, thread, turns)  # at exit, if not before
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            turns.put(True)
            yield item
    finally:
        stop()


def with_progress(batches: Generator[_T], total: int | None) -> Generator[_T]:
    bar = needed("tqdm.auto", "progress=True").tqdm

    def counted() -> Generator[_T]:
        with closing(batches), bar(total=total, unit="batch") as shown:
            for batch in batches:
                shown.update()
                yield batch

    return counted()
