"""Crossings. The core shares what it can by itself, and leaves the rest to this package."""

from dlbridge.bridge.auditing import audit
from dlbridge.bridge.entries import asarray
from dlbridge.bridge.overlap import shares_memory
from dlbridge.bridge.planning import explain
from dlbridge.bridge.writing import copy_into

__all__ = ["asarray", "audit", "copy_into", "explain", "shares_memory"]
