"""Noticing a gradient that PyTorch would carry back from one call to the call before it.

A recurrent module may keep its hidden state, with its history, in a buffer or an attribute. The
caller's framework sees no link between the calls, so that part of the gradient is lost.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dlbridge.bridge import auditing
from dlbridge.gradients.systems.torch import watching

_RUNS_CHECKED = 8
"""Many modules keep a tensor that they never read again, and walking each graph is slow."""


def _with_history(module: Any) -> Iterator[str]:
    for name, x in [*vars(module).items(), *module.named_buffers(recurse=False)]:
        if isinstance(x, torch.Tensor) and x.grad_fn is not None:
            yield name


class Carriers:
    """The places in which one function's recorded runs have left a tensor with a history."""

    def __init__(self) -> None:
        self._places: list[tuple[weakref.ref[Any], str]] = []
        self.runs_left = _RUNS_CHECKED

    def nodes(self, holds_copies: bool) -> dict[Any, str]:
        """Before a run: what its graph would reach by reading one of them, and that one's name."""
        found = {}
        for reference, name in self._places:
            x = getattr(module := reference(), name, None)
            if module is None or not isinstance(x, torch.Tensor):
                continue
            if holds_copies and name not in vars(module) and x.is_floating_point():
                with torch.enable_grad():  # the copy of a buffer has no history of its own
                    x.mul_(x.new_ones((), requires_grad=True))
            if x.grad_fn is not None:
                found[x.grad_fn] = name
        return found

    def check(
        self, title: str, found: Sequence[Any], before: dict[Any, str], outputs: Sequence[Any]
    ) -> None:
        self._places = [(weakref.ref(x), name) for x in found for name in _with_history(x)]
        self.runs_left -= 1
        reached = watching.nodes(outputs) if before else ()
        if name := next((before[node] for node in reached if node in before), None):
            self.runs_left = 0
            auditing.warn(
                f"{title} reads the tensor {name}, which its module kept from an earlier call. No "
                "gradient flows back through it to that call. Put the loop inside forward, or make "
                "it a buffer in the state of dl.as_function(..., stateful=True). If no gradient is "
                "wanted there, keep it detached."
            )
