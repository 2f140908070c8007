"""How the user's function and its items reach a worker.

cloudpickle sends what is defined in a script or a notebook by value, so a worker need not run the
script again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from dlbridge.errors import ArgumentTypeError, OutOfMemoryError
from dlbridge.pipeline.errors import needed
from dlbridge.pipeline.workers.memory import Loan, Pool
from dlbridge.pipeline.workers.messages import Packed, Packer
from dlbridge.shm.arenas import Block

Message = tuple[Any, list[Loan | Block]]
"""A body, and the shared memory that goes with it."""


class Function(NamedTuple):
    """The first message of each pass."""

    packed: Packed
    argv: list[str]


def pack_function(function: Callable[[Any], Any]) -> Message:
    needed("cloudpickle", "running a function in worker processes")
    packer = Packer(None)
    try:
        packed, lent = packer.finish(packer.dumps(function))
    except Exception as error:
        raise ArgumentTypeError(
            f"cannot send {function!r} to a worker: {error}. Open such things inside it, or "
            "define the function in a module that a worker can import."
        ) from error
    return Function(packed, sys.argv), lent


def pack_item(position: int, item: Any, pool: Pool) -> Message:
    packer = Packer(pool)
    try:
        packed, lent = packer.finish(packer.dumps(item))
    except OutOfMemoryError:
        raise
    except Exception as error:
        raise ArgumentTypeError(
            f"cannot send item {position} to a worker: {error}. Pass something that can be "
            "pickled, such as a path or an index, and open it inside the function."
        ) from error
    return tuple(packed), lent
