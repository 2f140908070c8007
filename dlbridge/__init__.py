"""Move tensors and gradients between array frameworks, without copies.

The public names are those in `__all__`. Every other module of the package is private.
"""

import importlib as _importlib
import os as _os
from typing import TYPE_CHECKING as _TYPE_CHECKING

if not any(
    name.startswith("_capsule.") and name.endswith((".so", ".pyd"))
    for name in _os.listdir(__path__[0])
):
    # A source checkout hides the installed package, which holds what was compiled.
    import pkgutil as _pkgutil

    __path__ = _pkgutil.extend_path(__path__, __name__)

from dlbridge import pickling as pickling
from dlbridge._capsule import Tensor, from_dlpack, to
from dlbridge.bridge import asarray, audit, copy_into, explain, shares_memory
from dlbridge.errors import BridgeError, CopyRequiredError, PrecisionWarning
from dlbridge.frameworks import register_framework
from dlbridge.streams import Stream
from dlbridge.tensors import from_pointer, memory_stats

if _TYPE_CHECKING:
    pass

_LAZY: dict[str, str] = {}
"""The public names of the later floors, and their modules, which are imported at first use."""

__version__ = "0.1.0"

__all__ = [
    "BridgeError",
    "CopyRequiredError",
    "PrecisionWarning",
    "Stream",
    "Tensor",
    "asarray",
    "audit",
    "copy_into",
    "explain",
    "from_dlpack",
    "from_pointer",
    "memory_stats",
    "register_framework",
    "shares_memory",
    "to",
]


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'dlbridge' has no attribute {name!r}")
    module = _importlib.import_module(_LAZY[name])
    globals()[name] = module if _LAZY[name] == f"dlbridge.{name}" else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY, "__version__"})
