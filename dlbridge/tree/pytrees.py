"""Classes that were registered as pytree nodes, with JAX or with PyTorch."""

from __future__ import annotations

import warnings
from typing import Any

from dlbridge.imports import is_imported
from dlbridge.tree.inspection import Kept, Node


def torch_nodes() -> Any:
    """PyTorch's pytree registry has no public name."""
    try:
        from torch.utils._pytree import SUPPORTED_NODES
    except ImportError:
        warnings.warn(
            "dlbridge cannot find this PyTorch's pytree registry, so the classes that are "
            "registered there are not taken for containers. Upgrade dlbridge.",
            RuntimeWarning,
            stacklevel=1,
        )
        return {}
    return SUPPORTED_NODES


def registered(x: Any) -> Node | None:
    """`x` as its registered rules take it apart."""
    if is_imported("jax"):
        import jax

        children, definition = jax.tree_util.tree_flatten(x, lambda node: node is not x)
        if definition.node_data() is not None:
            return "pytree", definition, children
    if is_imported("torch") and (rules := torch_nodes().get(type(x))):
        children, context = rules.flatten_fn(x)
        return "torch pytree", (type(x), Kept({"context": context})), children
    return None


def also_registered(x: Any) -> Node | None:
    """For a container that can be taken apart without those rules. torch.compile cannot trace
    JAX's, and need not: any array but a tensor takes the call out of its graph."""
    if is_imported("torch"):
        import torch

        if torch.compiler.is_dynamo_compiling():
            return None
    return registered(x)
