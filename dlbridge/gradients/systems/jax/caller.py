"""JAX as the caller: a primitive with jvp, transpose and batching rules."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dlbridge._capsule import to
from dlbridge.bridge import auditing
from dlbridge.errors import PrecisionWarning
from dlbridge.gradients import shapes
from dlbridge.gradients.programs import (
    Call,
    Jvp,
    RunInfo,
    pick,
    place,
)
from dlbridge.gradients.shapes import Spec
from dlbridge.gradients.systems import self_tests
from dlbridge.gradients.systems.base import Arrays, Pullback
from dlbridge.gradients.systems.jax import private
from dlbridge.gradients.systems.jax.callback import callback
from dlbridge.gradients.systems.jax.callee import conjugated, held_as, is_inexact

if TYPE_CHECKING:
    pass

_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # it has moved

_call_p = Primitive("dlbridge_call")
_call_p.multiple_results = True


class _Link:
    """Joins a binding of the primitive to its evaluation, if that happens before `bind` returns.

    An equation that was staged may be evaluated later, many times, and must not use it then.

    JAX caches the parameters of thousands of bindings, and holds weakly only those that can be
    called. Were this not one, each eager `jax.grad` would leave its activations in that cache.
    """

    def __init__(self, run_info: RunInfo | None = None, pullback: Pullback | None = None) -> None:
        self.run_info, self.pullback = run_info, pullback

    def __call__(self, call: Call, operands: Arrays) -> list[Any]:
        if self.run_info is None and call.program.is_forward:  # staged, and evaluated without XLA
            return call.run_traced(operands, call.specs(_specs(operands)))
        return call.run(operands, self.run_info or RunInfo())

    def __repr__(self) -> str:
        return "..."


def _bind(
    call: Call, operands: Arrays, run_info: RunInfo, pullback: Pullback | None = None
) -> list[Any]:
    link = _Link(run_info, pullback)
    try:
        return list(_call_p.bind(*operands, call=call, link=link))
    finally:
        link.run_info = None


def apply(call: Call, operands: list[Any], run_info: RunInfo) -> list[Any]:
    for x in operands:
        if not isinstance(x.dtype, np.dtype):
            to(jnp.zeros((), x.dtype), "dlbridge")  # raises, and says what to do with a key
    call.program.signature.forget_shapes()
    return _bind(call, operands, run_info)


def _specs(avals: Arrays) -> list[Spec]:
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    return [shapes.spec_of(aval)._replace(device=device) for aval in avals]


def _run(*operands: Any, call: Call, link: _Link) -> list[Any]:
    operands = tuple(x if isinstance(x, jax.Array) else jnp.asarray(x) for x in operands)
    return [to(x, "jax") for x in link(call, operands)]


def _abstract(*avals: Any, call: Call, link: _Link) -> list[Any]:
    with jax.core.eval_context():  # the callee may use JAX in turn, and must then compute
        specs = call.specs(_specs(avals))
    for spec in specs:
        if shapes.is_inexact(spec.dtype) and spec.dtype != held_as(spec):
            warnings.warn(
                f"{call.program.signature.title} returns {spec}, which is rounded to "
                f"{held_as(spec)} because jax_enable_x64 is off. Cast it, or turn x64 on.",
                PrecisionWarning,
                stacklevel=auditing.caller()[2],
            )
    return [jax.core.ShapedArray(spec.shape, held_as(spec)) for spec in specs]


def _lower(context: Any, *operands: Any, call: Call, link: _Link) -> Any:
    call.check()
    staged = callback(call, context.avals_out, "cuda" in context.module_context.platforms)
    return mlir.lower_fun(staged, multiple_results=True)(context, *operands)


def _jvp(primals: Arrays, tangents: Arrays, *, call: Call, link: _Link) -> Any:
    wrt = tuple(i for i, t in enumerate(tangents) if type(t) is not ad.Zero and is_inexact(t))
    run_info = RunInfo(wrt)
    outputs = _bind(call, primals, run_info)
    if link.run_info is not None:
        link.run_info.structure = run_info.structure
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    of = tuple(index for index, x in enumerate(outputs) if is_inexact(x))
    if not (wrt and of):
        return outputs, zeros
    if not _SAVED_IN_CHECKPOINTS and _is_traced(primals):
        # This may be jax.checkpoint, which would make the call again and replay that one's state.
        signature = call.program.signature
        feature = f"differentiate {signature.title}, which draws random numbers, under a trace"
        signature.state_refusal = partial(
            self_tests.missing, feature, jax, "partial_eval_jaxpr_custom_rules"
        )
    residuals = call.residuals(primals, jax.lax.stop_gradient(outputs))
    # A pullback is for these very operands, so it is of no use where an outer transform has them.
    pullback = None if _is_traced(primals) else run_info.pullback
    pushed = _bind(call.jvp(wrt, of), [*residuals, *pick(tangents, wrt)], RunInfo(), pullback)
    return outputs, place(pushed, of, zeros)


def _transpose_call(cotangents: Arrays, *operands: Any, call: Call, link: _Link) -> list[Any]:
    linear = tuple(index for index, x in enumerate(operands) if ad.is_undefined_primal(x))
    of = tuple(index for index, x in enumerate(cotangents) if type(x) is not ad.Zero)
    nothing = [None] * len(operands)
    if not of:
        return nothing
    cotangents = conjugated([jnp.asarray(x) for x in pick(cotangents, of)])
    program = call.program
    if isinstance(program, Jvp) and linear[0] >= (count := len(operands) - len(program.wrt)):
        chosen, of = [index - count for index in linear], tuple(pick(program.of, of))
        if link.pullback and not _is_traced(cotangents):
            pulled = pick(call.pull(link.pullback, of, cotangents), chosen)
            gradients = [to(x, "jax") for x in pulled]
        else:
            vjp = Call(program.parent, call.constants).vjp(tuple(pick(program.wrt, chosen)), of)
            gradients = _bind(vjp, [*operands[:count], *cotangents], RunInfo())
    else:  # the transpose of a linear function is its vjp at any point
        zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in pick(operands, linear)]
        point = place(zeros, linear, operands)
        gradients = _bind(call.vjp(linear, of), [*point, *cotangents], RunInfo())
    return place(conjugated(gradients), linear, nothing)


def _is_traced(arrays: Arrays) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def _batch(operands: Arrays, axes: Sequence[int | None], *, call: Call, link: _Link) -> Any:
    shared = tuple(index for index, axis in enumerate(axes) if axis is None)
    moved = [
        jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(operands, axes, strict=True)
    ]
    run_info = RunInfo()
    outputs = _bind(call.batched(shared), moved, run_info)
    if link.run_info is not None:
        link.run_info.structure = run_info.structure
    return outputs, [0] * len(outputs)


_call_p.def_impl(_run)
_call_p.def_abstract_eval(_abstract)
if "cacheable" in inspect.signature(mlir.register_lowering).parameters:
    mlir.register_lowering(_call_p, _lower, cacheable=False)
else:  # a release that caches no lowerings
    mlir.register_lowering(_call_p, _lower)
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose_call
batching.primitive_batchers[_call_p] = _batch
_SAVED_IN_CHECKPOINTS = private.save_in_checkpoints(_call_p)
