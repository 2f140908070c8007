"""Tracing a function to a graph, and replaying that."""

from dlbridge.tracing.function import trace

__all__ = ["trace"]
