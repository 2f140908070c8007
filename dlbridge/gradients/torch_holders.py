"""The submodules of a module from `as_module`. They only hold tensors: the function runs as a
whole, so no layer's input or output passes through them.

Pickles name this module and `Weights`.
"""

from __future__ import annotations

from typing import Any

import torch

from dlbridge.bridge import auditing


class Weights(torch.nn.Module):  # type: ignore[misc]
    is_reparametrized = False
    """Whether a hook computes one of its tensors from others, as `prune` and `weight_norm` do."""

    def forward(self) -> None:
        """Nothing is left to do once the hooks have run."""

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        if any(kind.__module__.startswith("torch.nn.utils.") for kind in type(hook).__mro__):
            self.is_reparametrized = True
        else:
            _warn_of_hook()
        return super().register_forward_pre_hook(hook, **options)

    def register_forward_hook(self, hook: Any, **options: Any) -> Any:
        _warn_of_hook()
        return super().register_forward_hook(hook, **options)


def _warn_of_hook() -> None:
    auditing.warn(
        "a submodule of a module from as_module only holds weights, so a hook on it sees no "
        "input or output. Register the hook on the whole module."
    )
