"""How the user's function, items and results are pickled.

cloudpickle sends what is defined in a script or a notebook by value, so a worker need not run the
script again. Without it, or if it fails, a worker imports the script as `multiprocessing` would.
"""

from __future__ import annotations

import importlib
import io
import marshal
import multiprocessing.spawn
import pickle
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from dlbridge.errors import ArgumentError, ArgumentTypeError
from dlbridge.pipeline.channel import Placed

_importing_script: list[bool] = []


@cache
def _by_value() -> Any:
    class Pickler(importlib.import_module("cloudpickle").Pickler):  # type: ignore[misc]
        def reducer_override(self, x: Any) -> Any:
            if x is Placed or type(x) is Placed:  # in every batch, so spared the search below
                return NotImplemented
            if isinstance(x, CodeType):  # cloudpickle drops the file name, which tracebacks need
                return marshal.loads, (marshal.dumps(x),)
            return super().reducer_override(x)

    return Pickler


def _dumps(x: Any, by_value: bool) -> bytes:
    file = io.BytesIO()
    (_by_value() if by_value else pickle.Pickler)(file, pickle.HIGHEST_PROTOCOL).dump(x)
    return file.getvalue()


class Shipment(NamedTuple):
    by_value: bool
    function: bytes
    argv: list[str]
    script: dict[str, Any]
    """How `multiprocessing` finds the main module, if a worker has to import it."""

    def dumps(self, x: Any) -> bytes:
        return _dumps(x, self.by_value)

    def dump_item(self, position: int, item: Any) -> bytes:
        try:
            return self.dumps(item)
        except Exception as error:
            raise ArgumentTypeError(
                f"cannot send item {position} to a worker: {error}. Pass something that can be "
                "pickled, such as a path or an index, and open it inside the function."
            ) from error


def _script() -> dict[str, Any]:
    main = sys.modules["__main__"]
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        return {"init_main_from_name": name}
    return {"init_main_from_path": main.__file__} if getattr(main, "__file__", None) else {}


def pack(function: Callable[[Any], Any]) -> Shipment:
    if _importing_script:
        raise ArgumentError(
            "a worker imported the main script, which then called parallel_map again. Put that "
            "call under `if __name__ == '__main__':`, or install cloudpickle."
        )
    failures = []
    for by_value in (True, False):
        try:
            data = _dumps(function, by_value)
        except Exception as error:
            failures.append(error)
        else:
            return Shipment(by_value, data, sys.argv, {} if by_value else _script())
    absent = isinstance(failures[0], ModuleNotFoundError) and failures[0].name == "cloudpickle"
    advice = "Install cloudpickle, or define" if absent else "Open such things inside it, or define"
    raise ArgumentTypeError(
        f"cannot send {function!r} to a worker: {failures[absent]}. {advice} the function at the "
        "top level of a module."
    ) from failures[absent]


def unpack(shipment: Shipment) -> Callable[[Any], Any]:
    sys.argv = shipment.argv
    _importing_script.append(True)
    try:
        multiprocessing.spawn.prepare(shipment.script)
        function: Callable[[Any], Any] = pickle.loads(shipment.function)
    finally:
        _importing_script.clear()
    return function
