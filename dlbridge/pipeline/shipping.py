"""How the user's function reaches a worker.

cloudpickle sends what is defined in a script or a notebook by value, so a worker need not run the
script again. Without it, or if it fails, a worker imports the script as `multiprocessing` would.
"""

from __future__ import annotations

import multiprocessing.spawn
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from dlbridge.bridge.sharing.arenas import Block
from dlbridge.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from dlbridge.pipeline.packing import Packed, Packer, unpack
from dlbridge.pipeline.pool import Loan, Pool

_importing_script: list[bool] = []


class Function(NamedTuple):
    """The first message to a worker."""

    by_value: bool
    packed: Packed
    argv: list[str]
    script: dict[str, Any]
    """How `multiprocessing` finds the main module, if a worker has to import it."""

    def load(self, loans: list[Loan]) -> Callable[[Any], Any]:
        sys.argv = self.argv
        _importing_script.append(True)
        try:
            multiprocessing.spawn.prepare(self.script)
            function: Callable[[Any], Any] = unpack(self.packed, loans)
        finally:
            _importing_script.clear()
        return function


def _script() -> dict[str, Any]:
    main = sys.modules["__main__"]
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        return {"init_main_from_name": name}
    return {"init_main_from_path": main.__file__} if getattr(main, "__file__", None) else {}


class Shipment(NamedTuple):
    function: Function
    lent: list[Loan | Block]
    """The shared memory that the function captured."""

    @staticmethod
    def of(function: Callable[[Any], Any]) -> Shipment:
        if _importing_script:
            raise ArgumentError(
                "a worker imported the main script, which then started workers again. Put that "
                "call under `if __name__ == '__main__':`, or install cloudpickle."
            )
        failures = []
        for by_value in (True, False):
            packer = Packer(None, by_value)
            try:
                packed, lent = packer.finish(packer.dumps(function))
            except Exception as error:
                failures.append(error)
            else:
                script = {} if by_value else _script()
                return Shipment(Function(by_value, packed, sys.argv, script), lent)
        absent = isinstance(failures[0], ModuleNotFoundError) and failures[0].name == "cloudpickle"
        advice = "Install cloudpickle" if absent else "Open such things inside it"
        raise ArgumentTypeError(
            f"cannot send {function!r} to a worker: {failures[absent]}. {advice}, or define the "
            "function at the top level of a module."
        ) from failures[absent]

    def pack_item(self, position: int, item: Any, pool: Pool) -> tuple[Packed, list[Loan | Block]]:
        packer = Packer(pool, self.function.by_value)
        try:
            return packer.finish(packer.dumps(item))
        except OutOfMemoryError:
            raise
        except Exception as error:
            raise ArgumentTypeError(
                f"cannot send item {position} to a worker: {error}. Pass something that can be "
                "pickled, such as a path or an index, and open it inside the function."
            ) from error
