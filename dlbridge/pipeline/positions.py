"""Where a `Loader` is: in this process, in a stored state, and in a DataLoader's workers.

Format 1 of the state is a dict of JSON values. Beside `version`, it has the position (`epoch`, and
`batches` received) and all that the order depends on: `source` (a digest), `shard`, `batch_size`,
`drop_last`, `shuffle`, `seed`, `window`, and `worker`, which is null outside a DataLoader's worker.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.context
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type

VERSION = 1
LAST_EPOCH = 2**31 - 1
_MOST_WORKERS = 1022
_TAGS = 2**30


@dataclass
class Position:
    epoch: int = 0
    batches: int = 0
    started: bool = False
    """Whether a pass has begun here, so that the next is of another epoch."""


def to_state(position: Position, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": VERSION, "epoch": position.epoch, "batches": position.batches, **settings}


def _damaged(what: str) -> ArgumentError:
    return ArgumentError(f"this is no state of a Loader: {what}. Pass what state_dict() gave.")


def _field(state: Mapping[str, Any], name: str) -> Any:
    if name not in state:
        raise _damaged(f"it has no {name!r}")
    value = state[name]
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float | str | None) for item in items):
        raise _damaged(f"its {name!r} is {value!r}")
    return list(value) if isinstance(value, tuple) else value


def number_in(state: Mapping[str, Any], name: str, least: int, most: int) -> int:
    value = _field(state, name)
    if type(value) is not int or not least <= value <= most:
        raise _damaged(f"its {name!r} is {value!r}, and must be from {least} to {most}")
    return value


def from_state(state: Any, settings: Mapping[str, Any], batches: int) -> Position:
    """The position in a state, which must have these `settings`."""
    if not isinstance(state, Mapping):
        raise ArgumentTypeError(f"a state is the dict that state_dict() gave, not {a_type(state)}.")
    if (version := _field(state, "version")) != VERSION:
        raise ArgumentError(
            f"this state is of version {version!r}, and this release reads version {VERSION}. "
            "Upgrade dlbridge."
        )
    differences = [
        "another source"
        if name == "source"
        else f"{name}={state[name]!r}, where this loader has {name}={value!r}"
        for name, value in settings.items()
        if _field(state, name) != value and (name, state[name]) != ("worker", None)
    ]
    if differences:
        raise ArgumentError(
            f"this state was saved with {', and with '.join(differences)}. It would resume at "
            "other rows. Make the loader as it was, with each rank's own state, or begin a whole "
            "epoch with set_epoch()."
        )
    epoch = number_in(state, "epoch", 0, LAST_EPOCH)
    return Position(epoch, number_in(state, "batches", 0, batches))


class WorkerEpochs:
    """Lets a DataLoader's workers agree on the epoch. Each has only a copy of the loader, and by
    default each pass has new workers, which would all take the same epoch.

    In shared memory lie the position that the loader's own process gave, and one number for each
    worker: the last epoch that it began, and a tag of that pass. A worker joins the latest epoch if
    that is of its pass and it has not read it, and else begins the next. This needs no lock.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._shared: Any = multiprocessing.RawArray("q", 2 + _MOST_WORKERS)

    def __reduce__(self) -> Any:
        spawning = multiprocessing.context.get_spawning_popen() is not None
        return (object.__new__, (WorkerEpochs,), vars(self)) if spawning else (type(None), ())

    def publish(self, position: Position) -> None:
        self._shared[:] = [position.epoch, position.batches, *[0] * _MOST_WORKERS]

    def latest(self) -> int | None:
        """The last epoch that workers began since `publish`."""
        entry: int = max(self._shared[2:])
        return entry // _TAGS - 1 if entry else None

    def begin(self, worker: Any, chosen: Position | None) -> Position:
        """Where a worker begins a pass, unless it has `chosen` for itself."""
        epoch, batches, *entries = self._shared[:]
        tag = (worker.seed - worker.id + worker.num_workers) % _TAGS
        latest = max(entries)
        joins = latest % _TAGS == tag and latest // _TAGS > entries[worker.id] // _TAGS
        begun = latest // _TAGS - joins if latest else epoch
        position = chosen or Position(begun, batches if begun == epoch else 0)
        self._shared[2 + worker.id] = (position.epoch + 1) * _TAGS + tag
        return position
