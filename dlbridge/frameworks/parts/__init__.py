"""How each framework's sparse, ragged and sharded arrays are taken apart and put together.

A file here has the name of its framework, and is imported when such an array is first met. It has
`take_apart`, and `SPARSE` and `make_ragged` if the framework has such types. For `wrap`, one with
autodiff also has `build_traced`, which reads no index, or else `add_up`.
"""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from dlbridge.frameworks.base import Composite, Ragged

_NAMES = ("numpy", "torch", "jax", "tensorflow", "cupy", "pyarrow")
_OWNERS = {
    ("scipy", "_spbase"): "numpy",
    ("cupyx", "_spbase"): "cupy",
    ("cupyx", "spmatrix"): "cupy",
    ("jax", "JAXSparse"): "jax",
}
"""By package and name, the bases of the sparse types that are not among a framework's arrays."""


@cache
def of(framework: str) -> Any:
    """The file for a framework, or None."""
    return importlib.import_module(f"{__name__}.{framework}") if framework in _NAMES else None


def take_apart(framework: str, x: object) -> Composite:
    composite: Composite = of(framework).take_apart(x)
    return composite


def owner_of(kind: type) -> str | None:
    """The framework whose arrays are the parts of this sparse type."""
    for base in kind.__mro__:
        if owner := _OWNERS.get((str(base.__module__).partition(".")[0], base.__name__)):
            return owner
    return None


def take_ragged_apart(x: Ragged) -> Composite:
    from dlbridge.frameworks.parts.forms import Rows

    return Rows(None, [(x.values, x.offsets)])
