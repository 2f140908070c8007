"""Crossings. The loop is the core's, and these modules install the steps that it asks for."""

from dlbridge._capsule import asarray
from dlbridge.bridge import delivery, exporting, literals, reading
from dlbridge.bridge.auditing import audit
from dlbridge.bridge.overlap import shares_memory
from dlbridge.bridge.planning import explain
from dlbridge.bridge.writing import copy_into

__all__ = [
    "asarray",
    "audit",
    "copy_into",
    "delivery",
    "explain",
    "exporting",
    "literals",
    "reading",
    "shares_memory",
]
