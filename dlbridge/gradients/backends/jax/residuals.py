"""Choosing what a jitted JAX function keeps for its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export

_CHEAP = (
    *("add", "sub", "mul", "neg", "integer_pow", "one_minus_square"),
    *("broadcast_in_dim", "reshape", "transpose"),
)
_CALLS = ("jit", "pjit", "custom_jvp_call")


def with_fewer_residuals(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Leaves cheap steps to the backward pass, where XLA fuses them. JAX would keep both `y` and
    `1 - y` for `tanh`, and filling a large new buffer costs more than `tanh` itself."""
    traced = jax.make_jaxpr(function)(*arguments)
    if traced.effects or not _is_straight(traced):
        return function
    return jax.checkpoint(function, prevent_cse=False, policy=_is_worth_keeping)


def _is_worth_keeping(primitive: Any, *avals: Any, **params: Any) -> bool:
    """To repeat a step on two arrays, both would have to be kept."""
    return primitive.name not in _CHEAP or sum(bool(aval.shape) for aval in avals) > 1


def _is_straight(jaxpr: Any) -> bool:
    """Whether it has no loop or the like, which `jax.checkpoint` may repeat despite its policy."""
    return all(
        equation.primitive.name in _CALLS and _is_straight(inner)
        for equation in jaxpr.eqns
        for inner in jax.tree.leaves(list(equation.params.values()))
        if hasattr(inner, "eqns")
    )
