"""The submodules of a module from `as_module`. They only hold tensors: the function runs as a
whole, so no layer's input or output passes through them.

Pickles name this module and `Weights`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from dlbridge.bridge import auditing


class Holder(torch.nn.Module):  # type: ignore[misc]
    """Its tensors are also read outside its own calls, so it has to know the hooks with which
    `prune` and `weight_norm` compute one tensor from others."""

    _pre_hooks: dict[int, Any] | None = None
    """PyTorch's own dict, from which `prune.remove` deletes."""

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        handle = super().register_forward_pre_hook(hook, **options)
        self._pre_hooks = handle.hooks_dict_ref()
        return handle

    def _recompute(self) -> None:
        for hook in self._pre_hooks.values() if self._pre_hooks else ():
            if _computes_weight(hook):
                hook(self, ())


class Weights(Holder):
    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        if not _computes_weight(hook):
            _warn_of_hook()
        return super().register_forward_pre_hook(hook, **options)

    def register_forward_hook(self, hook: Any, **options: Any) -> Any:
        _warn_of_hook()
        return super().register_forward_hook(hook, **options)


def _computes_weight(hook: Any) -> bool:
    return isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm)


def _warn_of_hook() -> None:
    auditing.warn(
        "a submodule of a module from as_module only holds weights, so a hook on it sees no "
        "input or output. Register the hook on the whole module."
    )
