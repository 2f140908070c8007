"""The way into each wrapped call once PyTorch has been imported, whoever the caller is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from dlbridge.gradients.dispatching import Dispatcher


def enter(dispatcher: Dispatcher, args: Any, kwargs: Any) -> Any:
    """Dynamo passes over a frame in which it sees no tensor, and traces the frames below instead.
    It never passes over one that names the global `torch`."""
    if torch.compiler.is_dynamo_compiling():
        from dlbridge.gradients.systems.torch.dynamo import call_while_compiling

        return call_while_compiling(dispatcher, args, kwargs)
    return dispatcher(args, kwargs)
