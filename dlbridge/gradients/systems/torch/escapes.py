"""Tensors that reach another framework's function without being its arguments: from a closure, or
inside an object that is no container.

PyTorch refuses to hand such a tensor to NumPy if it requires grad, but only while gradients are on,
and inside an `autograd.Function` they are off.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from dlbridge.gradients.signatures import Signature

_EXITS = torch.Tensor.__array__, torch.Tensor.numpy


class _Escapes(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _EXITS and args[0].requires_grad and not kwargs.get("force"):
            self.tensors[id(args[0])] = args[0]
        return func(*args, **kwargs)


@contextmanager
def reported(signature: Signature) -> Iterator[None]:
    """Too slow for more than the first call."""
    with _Escapes() as escapes:
        yield
    signature.notes["escapes reported"] = True
    advice = "Pass them as arguments, also in a dict or a dataclass, or .detach() them"
    signature.warn_of_captured(list(escapes.tensors.values()), advice)
