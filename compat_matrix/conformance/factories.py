"""Telling a fault of the user's factory from a fault of the library's export."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from ..cases import CASES
from ..errors import in_words
from .rules import DTYPES, LAYOUTS, NotRun, Subject, sample

_FEW = 64


def _own(x: Any, name: str) -> Any:
    found = getattr(x, name)
    return found() if callable(found) else found


def dtype_name(x: Any) -> str:
    """The dtype that an array says it has, in NumPy's spelling if the library's is like it."""
    own = getattr(x, "dtype", None)
    return str(getattr(own, "name", own)).rpartition(".")[2].lower()


def _change(factory: Subject, array: Any, x: Any) -> str:
    """How `x` differs from the array that it was made of, as far as can be seen without DLPack."""
    with suppress(Exception):
        if (shape := tuple(_own(x, "shape"))) != array.shape:
            return f"the factory changed the shape {array.shape} to {shape}"
    if (dtype := dtype_name(x)) in CASES and dtype not in DTYPES:  # narrowing is allowed
        return f"the factory changed {array.dtype} to {dtype}"
    if array.size <= _FEW and array.dtype.kind in "biufc":
        with suppress(Exception):
            twin = factory(array)  # reading an array can change how it is exported
            values = np.array(_own(twin, "numpy" if hasattr(twin, "numpy") else "tolist"))
            if values.size and not np.array_equal(values, array):
                return f"the factory changed the values of a {array.dtype} array"
    return ""


def vetted(factory: Subject) -> Subject:
    """`factory`, raising NotRun wherever it fails to make the array that it was asked for."""

    def make(array: Any) -> Any:
        try:
            x = factory(array)
        except Exception as error:
            raise NotRun(f"the factory raised {in_words(error)}") from None
        if change := _change(factory, array, x):
            raise NotRun(change)
        return x

    return make


def try_every_case(factory: Subject) -> None:
    """Exports nothing, so a crash in here is the factory's."""
    for name in (*DTYPES, *LAYOUTS, "big-endian", "read-only"):
        with suppress(Exception):
            factory(sample(name))
