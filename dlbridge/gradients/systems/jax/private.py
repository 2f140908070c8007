"""Each private entry point of JAX that is used here, with its self-test."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.export
from jax.extend.core import Primitive
from jax.interpreters import ad

from dlbridge.gradients.systems.self_tests import passes_alone


def _never_rematerialize(primitive: Any) -> None:
    """Makes `jax.checkpoint` save the outputs of a forward call instead of making it again, with
    another dropout mask. Little is lost, since its derivative replays it anyway."""
    tracing = importlib.import_module("jax._src.interpreters.partial_eval")

    def rule(policy: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any) -> Any:
        count = len(eqn.outvars)
        if not any(unknown):
            return eqn, None, [False] * count, [False] * count, []
        missing = [x for x, present in zip(eqn.invars, at_hand, strict=True) if not present]
        return None, eqn, [True] * count, [True] * count, missing

    tracing.partial_eval_jaxpr_custom_rules[primitive] = rule


def _is_saved_by_checkpoint() -> bool:
    probe = Primitive("dlbridge_probe")
    probe.def_abstract_eval(lambda x: x)

    def jvp(primals: Any, tangents: Any) -> Any:
        y = probe.bind(*primals)
        return y, jax.lax.mul(y, tangents[0])

    ad.primitive_jvps[probe] = jvp
    _never_rematerialize(probe)
    gradient = jax.grad(jax.checkpoint(lambda x: probe.bind(x)))
    return str(jax.make_jaxpr(gradient)(1.0)).count(probe.name) == 1


def save_in_checkpoints(primitive: Any) -> bool:
    """Says whether it could, since JAX's table of such rules is private."""
    works = passes_alone(_is_saved_by_checkpoint)
    if works:
        _never_rematerialize(primitive)
    return works
