"""Crossings. The loop is the core's, and these modules install the steps that it asks for."""

from typing import Any

from dlbridge._capsule import asarray, install
from dlbridge.bridge import delivery, exporting, literals, reading
from dlbridge.bridge.aliasing import shares_memory
from dlbridge.bridge.auditing import audit
from dlbridge.bridge.decisions import Request
from dlbridge.bridge.native import get_include
from dlbridge.bridge.planning import explain
from dlbridge.bridge.writing import copy_into

__all__ = [
    "asarray",
    "audit",
    "copy_into",
    "delivery",
    "explain",
    "exporting",
    "get_include",
    "literals",
    "reading",
    "shares_memory",
]


def _cross_composite(
    x: Any, reading: object, request: Request, observer: Any, path: str, one_array: bool
) -> Any:
    """Loads the code for composite arrays, which puts its own function in this one's place."""
    from dlbridge.bridge.composite import cross

    return cross(x, reading, request, observer, path, one_array)


install(cross_composite=_cross_composite)
