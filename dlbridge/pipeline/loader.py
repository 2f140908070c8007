"""`Loader`: epochs of `batches`, shuffled, sharded and resumable."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

from dlbridge.bridge.sharing.sending import torch_worker
from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type
from dlbridge.pipeline.batching import batch_count, request_for
from dlbridge.pipeline.delivery import portable_device
from dlbridge.pipeline.epochs import Epochs
from dlbridge.pipeline.errors import count
from dlbridge.pipeline.iterating import with_progress
from dlbridge.pipeline.ordering import Order
from dlbridge.pipeline.parallel import Mapper
from dlbridge.pipeline.positions import (
    LAST_EPOCH,
    Position,
    WorkerEpochs,
    from_state,
    number_in,
    to_state,
)
from dlbridge.pipeline.recipes import Recipe

_SHUFFLED_STEP = 16
"""Stands for the batch size while shuffled rows are read, so their order cannot depend on it."""


def _shard(shard: Any) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise ArgumentTypeError(f"shard must be a pair (rank, world), not {shard!r}.")
    rank, world = count("shard's rank", shard[0], 0), count("shard's world", shard[1], 1)
    if rank >= world:
        raise ArgumentError(f"shard is (rank, world), with a rank below world, not {shard!r}.")
    return rank, world


class Loader:
    """Batches for training. Each pass over a loader is the next epoch.

    The source, and the keywords that are not named here, are those of `batches`.

    shuffle, seed: mix the rows, in an order that the seed and the epoch decide.
    window: how many rows are mixed at once. By default, those that make 32 MiB.
    shard: `(rank, world)`. Each rank reads its own rows, and all get the same number.
    map: a function from a batch of NumPy arrays to the batch that you want.
    workers: how many processes run `map`. They live as long as the loader.

    >>> loader = dl.pipeline.Loader(np.arange(10), "torch", batch_size=4, shuffle=True)
    >>> len(loader), next(iter(loader))
    (3, tensor([...]))
    >>> resumed = dl.pipeline.Loader(np.arange(10), "torch", batch_size=4, shuffle=True)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> [len(batch) for batch in resumed]
    [4, 2]
    """

    def __init__(
        self,
        source: Any,
        to: Any = "numpy",
        *,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        window: int | None = None,
        shard: tuple[int, int] | None = None,
        map: Callable[[Any], Any] | None = None,
        workers: int = 0,
        columns: Iterable[Any] | None = None,
        drop_last: bool = False,
        fill_null: Any = None,
        passthrough: Iterable[Any] = (),
        stack: Mapping[Any, Iterable[Any]] | None = None,
        pad: Mapping[Any, Any] | None = None,
        categories: Mapping[Any, Iterable[Any]] | None = None,
        ragged: Iterable[Any] = (),
        dtype: Any = None,
        device: object = None,
        copy: bool | None = None,
        writable: bool | None = None,
        prefetch: int = 2,
        progress: bool = False,
    ) -> None:
        request = request_for(to, copy, device, writable)
        self._source = source
        # A name can be pickled, but only an example has a sharding.
        target = request.framework.name if request.framework.sharding is None else to
        self._crossing = target, copy, portable_device(request), writable
        self._recipe = Recipe.of(
            columns, passthrough, fill_null, dtype, stack, pad, categories, ragged
        )
        self._size, self._depth = count("batch_size", batch_size, 1), count("prefetch", prefetch, 0)
        self._shuffle, self._drop_last, self._progress = bool(shuffle), bool(drop_last), progress
        self._seed, self._shard = count("seed", seed, 0), (0, 1) if shard is None else _shard(shard)
        self._asked_window = self._window = None if window is None else count("window", window, 1)
        if map is not None and not callable(map):
            raise ArgumentTypeError(f"map must be a function of a batch, not {a_type(map)}.")
        workers = count("workers", workers, 0)
        self._mapper = None if map is None else Mapper(map, workers, max(1, self._depth))
        self._position, self._placed_by = Position(), os.getpid()
        self._worker_epochs: WorkerEpochs | None = None
        if (data := sys.modules.get("torch.utils.data")) is not None:
            data.IterableDataset.register(Loader)
            self._worker_epochs = WorkerEpochs()
        _ = self._epochs  # a bad source is reported now

    @cached_property
    def _epochs(self) -> Epochs:
        step = _SHUFFLED_STEP if self._shuffle else self._size
        return Epochs(self._source, self._recipe, step, refilled=self._crossing[1] is True)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_epochs"}

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same for every rank."""
        return batch_count(self._epochs.rows // self._shard[1], self._size, self._drop_last)

    def _window_rows(self) -> int | None:
        return (self._window or self._epochs.window) if self._shuffle else None

    def _own_workers(self) -> WorkerEpochs | None:
        epochs = self._worker_epochs
        return epochs if epochs is not None and epochs.pid == os.getpid() else None

    def _move_to(self, position: Position) -> None:
        self._position, self._placed_by = position, os.getpid()
        if workers := self._own_workers():
            workers.publish(position)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass this epoch. After `load_state_dict`, the state's own epoch still
        resumes where it stopped."""
        if (epoch := count("epoch", epoch, 0)) > LAST_EPOCH:
            raise ArgumentError(f"epoch must be at most {LAST_EPOCH}, not {epoch}.")
        upcoming = self._upcoming()
        self._move_to(upcoming if upcoming.epoch == epoch else Position(epoch))

    def _settings(self) -> dict[str, Any]:
        worker = torch_worker()
        return {
            "source": self._epochs.identity,
            "shard": list(self._shard),
            "batch_size": self._size,
            "drop_last": self._drop_last,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "window": self._window_rows(),
            "worker": worker and [worker.id, worker.num_workers],
        }

    def state_dict(self) -> dict[str, Any]:
        """JSON data that says how many batches of which `"epoch"` you have received."""
        if (workers := self._own_workers()) and workers.latest() is not None:
            raise ArgumentError(
                "a DataLoader's workers have read this loader, so it cannot know which batches "
                "you have received. Iterate over the loader itself, with map= and workers=. "
                "Between epochs, call set_epoch() first."
            )
        return to_state(self._position, self._settings())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass give the batches that had not been received."""
        settings = self._settings()
        if self._asked_window is None:  # an estimate, which another PyArrow might not repeat
            del settings["window"]
        position = from_state(state, settings, len(self))
        if self._shuffle:
            self._window = number_in(state, "window", 1, sys.maxsize)
        self._move_to(position)

    def _upcoming(self) -> Position:
        """Where the next pass would begin."""
        position, workers = self._position, self._own_workers()
        if workers and (latest := workers.latest()) is not None:
            return Position(latest + 1)
        return Position(position.epoch + 1) if position.started else position

    def _begin(self) -> tuple[Position, int]:
        """The position of a new pass, and the batch at which it ends."""
        position, worker, stop = self._upcoming(), torch_worker(), len(self)
        if worker is not None:
            epochs, parent = self._worker_epochs, multiprocessing.parent_process()
            if epochs is not None and parent is not None and epochs.pid == parent.pid:
                chosen = self._placed_by == os.getpid()
                position = epochs.begin(worker, position if chosen else None)
            start, stop = (-(-stop * n // worker.num_workers) for n in (worker.id, worker.id + 1))
            position.batches = max(position.batches, start)
        elif workers := self._own_workers():
            workers.publish(Position(position.epoch + 1))
        self._position, self._placed_by, position.started = position, 0, True
        return position, stop

    def __iter__(self) -> Generator[Any]:
        target, copy, device, writable = self._crossing
        request = request_for(target, copy, device, writable)
        epochs, size, window = self._epochs, self._size, self._window_rows()
        position, stop = self._begin()
        order = Order(epochs.layout, self._shard, self._seed, position.epoch, window)
        rows = position.batches * size, min(stop * size, epochs.rows // self._shard[1])
        if (mapper := self._mapper) is None:
            batches = inputs = epochs.batches(order, *rows, size, request, self._depth)
        else:  # the function may write to its batch, as it could in a worker
            private = request_for("numpy", copy or not mapper.workers or None, None, None)
            inputs = epochs.batches(order, *rows, size, private, self._depth)
            batches = mapper.map(inputs, request, again=True)
        counted = _counted(batches, inputs, position)
        return with_progress(counted, stop, position.batches) if self._progress else counted


def _counted(batches: Generator[Any], inputs: Generator[Any], position: Position) -> Generator[Any]:
    with closing(inputs), closing(batches):
        for batch in batches:
            position.batches += 1
            yield batch
    position.epoch, position.batches, position.started = position.epoch + 1, 0, False
