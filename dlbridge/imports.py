"""Asking whether a framework is in use, from code that torch.compile traces."""

import sys


def is_imported(name: str) -> bool:
    return sys.modules.get(name) is not None


# What `torch.compiler.assume_constant_result` does, without importing PyTorch. Dynamo then calls
# this instead of tracing it. To trace it, it would walk `sys.modules`, and fail if that changed.
is_imported._dynamo_marked_constant = True  # type: ignore[attr-defined]
