"""Each private entry point of JAX that is used here, with its self-test."""

from __future__ import annotations

import importlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
from jax.extend.core import Primitive
from jax.interpreters import ad

from dlbridge.gradients.systems.self_tests import passes_alone


def _never_rematerialize(primitive: Any, notify: Callable[..., None]) -> None:
    """Makes `jax.checkpoint` save the outputs of a forward call instead of making it again, with
    another dropout mask. Little is lost, since its derivative replays it anyway."""
    tracing = importlib.import_module("jax._src.interpreters.partial_eval")

    def rule(policy: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any) -> Any:
        count = len(eqn.outvars)
        notify(**eqn.params)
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
    _never_rematerialize(probe, lambda: None)
    gradient = jax.grad(jax.checkpoint(lambda x: probe.bind(x)))
    return str(jax.make_jaxpr(gradient)(1.0)).count(probe.name) == 1


def save_in_checkpoints(primitive: Any, notify: Callable[..., None]) -> bool:
    """Says whether it could, since JAX's table of such rules is private. `notify` is given the
    parameters of each binding that a checkpoint holds."""
    works = passes_alone(_is_saved_by_checkpoint)
    if works:
        _never_rematerialize(primitive, notify)
    return works


_HOISTING = ("_scan_known_hoisting", "_scan_partial_eval_custom")
"""Where JAX, as it differentiates a scan, moves what does not change out of the loop."""


def _never_hoist(primitive: Any, must_stay: Callable[..., bool]) -> None:
    def rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        frames = traceback.walk_stack(None) if must_stay(**params) else ()
        if any(frame.f_code.co_name in _HOISTING for frame, _ in frames):
            tracers = tuple(map(trace.instantiate_const, tracers))
        return trace.default_process_primitive(primitive, tracers, params)

    importlib.import_module("jax.interpreters.partial_eval").custom_partial_eval_rules[
        primitive
    ] = rule


def _stays_in_scan() -> bool:
    probe = Primitive("dlbridge_probe")
    probe.def_abstract_eval(lambda x: x)
    _never_hoist(probe, lambda: True)

    def total(x: Any, constant: Any) -> Any:
        return jax.lax.scan(lambda c, _: (c * probe.bind(constant), None), x, length=2)[0]

    traced = jax.make_jaxpr(jax.grad(total))(1.0, 1.0)
    return probe.name in str(traced) and all(eqn.primitive is not probe for eqn in traced.eqns)


def keep_in_loops(primitive: Any, must_stay: Callable[..., bool]) -> bool:
    """Says whether it could. `must_stay` is given the parameters of a binding."""
    works = passes_alone(_stays_in_scan)
    if works:
        _never_hoist(primitive, must_stay)
    return works
