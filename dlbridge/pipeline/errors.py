"""The pipelines' own errors, and the checks that their arguments share."""

from __future__ import annotations

import importlib
import operator
import os
from collections.abc import Collection, Iterable
from typing import Any

from dlbridge.errors import (
    ArgumentError,
    ArgumentTypeError,
    BridgeError,
    MissingPackageError,
    suggestion,
)


class WorkerError(BridgeError, RuntimeError):
    """A worker process died, or raised an exception that could not be sent back as it was.

    >>> import os
    >>> try:
    ...     list(dl.pipeline.parallel_map(os._exit, [3], workers=1, to="numpy"))
    ... except dl.pipeline.WorkerError as error:
    ...     print(error)
    worker 0 exited with status 3 before it finished item 0.
    """


class MissingColumnError(ArgumentError, KeyError):
    """A name that is no column."""

    __str__ = Exception.__str__  # KeyError's would quote the message


class SourceError(BridgeError, OSError):
    """A file that cannot be read."""


class MissingFileError(SourceError, FileNotFoundError):
    """A path that leads to no data."""


class ForkError(BridgeError, RuntimeError):
    """An iterator that was started in another process."""


def refuse_after_fork(pid: int) -> None:
    if pid != os.getpid():
        raise ForkError(
            "this iterator was started before a fork, and its threads and workers stayed with the "
            "parent process. Start a new one in the child."
        )


def count(keyword: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{keyword} must be an integer, not {value!r}.")
    if value < least:
        raise ArgumentError(f"{keyword} must be at least {least}, not {value}.")
    return operator.index(value)


def check_columns(keyword: str, names: Iterable[Any], present: Collection[Any]) -> None:
    for name in names:
        if name not in present:
            raise MissingColumnError(
                f"{keyword} names {name!r}, and there is no such column."
                f"{suggestion(str(name), map(str, present))} The columns are: "
                f"{', '.join(map(repr, present))}."
            )


def needed(module: str, purpose: str) -> Any:
    """An optional package."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        package = module.partition(".")[0]
        raise MissingPackageError(
            f"{purpose} needs {package}. Install it with: pip install {package}", name=package
        ) from None
