"""`parallel_map`, and the `Mapper` under it, which `Loader` uses too."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from dlbridge import _capsule
from dlbridge import tree as trees
from dlbridge._capsule import Tensor
from dlbridge.bridge.decisions import Request, make_request
from dlbridge.bridge.sharing import arenas
from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type
from dlbridge.pipeline.crews import Crew
from dlbridge.pipeline.errors import count
from dlbridge.pipeline.iterating import with_progress
from dlbridge.pipeline.passing import mark_passed, passes_through
from dlbridge.pipeline.reading import is_array, is_only_whole, is_table, read_here
from dlbridge.pipeline.shipping import Shipment
from dlbridge.tree import Columns, map_leaves


def _convert(request: Request, x: Any, copy: bool | None = None) -> Any:
    return _capsule.cross_tree(x, request._replace(copy=copy))[0]


def _with_own_types(request: Request, result: Any) -> Any:
    """A `Ragged` or a `BCOO` travels as a container, so its parts were converted one by one."""
    found: list[Any] = []
    structure = trees.flatten(result, is_only_whole, found)
    return trees.unflatten(structure, map(partial(_convert, request), found)) if found else result


def _detached(request: Request, x: Any, path: str) -> Any:
    """What a worker would have sent for a leaf: memory that the function cannot fill again."""
    if passes_through(x):
        return mark_passed(copy.copy(x)) if isinstance(x, np.ndarray) else x
    if not is_array(x):
        return x
    if is_table(x) and isinstance(columns := read_here(x), dict):
        return Columns(columns)
    block = arenas.block_under(x) if type(x) is Tensor else None
    return _convert(request, x, None if block and block.published else True)


class Mapper:
    """A function, with the workers that run it. They wait from one pass to the next."""

    def __init__(self, function: Callable[[Any], Any], workers: int, depth: int) -> None:
        if workers and os.name != "posix":
            raise ArgumentError(
                "worker processes need Linux, macOS or another Unix. Pass workers=0."
            )
        self._function, self.workers, self._depth = function, workers, depth
        self._shipment = Shipment.of(function) if workers else None
        self._idle: list[Crew] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapper, (self._function, self.workers, self._depth)

    def map(self, items: Iterator[Any], request: Request, again: bool) -> Generator[Any]:
        """With `again`, the workers are kept for another pass."""
        if self._shipment is None:
            for item in items:
                result = map_leaves(partial(_detached, request), self._function(item))
                yield _with_own_types(request, result)
            return
        idle, self._idle = self._idle, []  # a second pass at the same time gets its own workers
        crew = (
            idle[0] if idle and idle[0].pid == os.getpid() else Crew(self._shipment, self.workers)
        )
        try:
            with closing(crew.run(items, self._depth, partial(_convert, request))) as results:
                yield from map(partial(_with_own_types, request), results)
        except BaseException as error:
            if again and isinstance(error, GeneratorExit):
                self._idle = [crew]
            else:
                crew.close()
            raise
        if again:
            self._idle = [crew]
        else:
            crew.close(patient=True)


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
    `dl.pipeline.empty` in a worker is not copied, and any other is copied once.

    workers: how many processes. None is one for each core, and 0 calls `fn` in this process.
    prefetch: how many items each worker is given ahead.

    >>> list(dl.pipeline.parallel_map(np.arange, [2, 3], workers=1, to="torch"))
    [tensor([0, 1]), tensor([0, 1, 2])]
    """
    workers = _cores() if workers is None else count("workers", workers, 0)
    depth = count("prefetch", prefetch, 1)
    if not callable(fn):
        raise ArgumentTypeError(f"fn must be a function, not {a_type(fn)}. It comes first.")
    request = make_request(to, None, device, None, False, None, None)
    try:
        iterator = iter(items)
    except TypeError:
        raise ArgumentTypeError(f"items must be iterable, not {a_type(items)}.") from None
    result = Mapper(fn, workers, depth).map(iterator, request, again=False)
    return with_progress(result, operator.length_hint(items) or None) if progress else result
