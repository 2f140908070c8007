"""Between PyTorch's modules, which own their parameters, and functions, which are given them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlbridge.frameworks import framework_named


def as_function(module: Any, target: Any, **options: Any) -> tuple[Callable[..., Any], Any]:
    """A `torch.nn.Module` as a function of its parameters, and a copy of those in `target`.

    The function is called as `function(parameters, *args, **kwargs)`. `parameters` is a dict with
    the module's names for those that require grad; a tied one occurs once. Frozen parameters,
    buffers and the training mode stay the module's. `options` are those of `wrap`.

    >>> import jax, jax.numpy as jnp, torch
    >>> apply, parameters = dl.as_function(torch.nn.Linear(3, 1), "jax")
    >>> jax.grad(lambda p: apply(p, jnp.ones((5, 3))).sum())(parameters)["weight"]
    Array([[5., 5., 5.]], dtype=float32)
    """
    framework_named("torch")
    from dlbridge.gradients.torch_modules import module_to_function

    return module_to_function(module, target, options)


def as_module(function: Callable[..., Any], parameters: Any, framework: Any, **options: Any) -> Any:
    """`function(parameters, *args, **kwargs)`, written in `framework`, as a `torch.nn.Module`.

    The module owns a copy of each array in `parameters`, named by its path in that tree: floats
    as parameters, integers as buffers. `module.parameter_tree()` gives them back in the tree's
    shape. `options` are those of `wrap`.

    >>> import jax.numpy as jnp, torch
    >>> layer = dl.as_module(lambda p, x: x @ p["dense"]["w"], {"dense": {"w": jnp.eye(2)}}, "jax")
    >>> list(layer.state_dict())
    ['dense.w']
    >>> layer(torch.ones(2)).sum().backward()
    >>> layer.dense.w.grad
    tensor([[1., 1.],
            [1., 1.]])
    """
    framework_named("torch")
    from dlbridge.gradients.torch_modules import FunctionModule

    return FunctionModule(function, parameters, framework, options)
