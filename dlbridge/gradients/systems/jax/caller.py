"""JAX as the caller: a primitive with jvp, transpose and batching rules."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dlbridge._capsule import to_alias as to
from dlbridge.bridge import auditing
from dlbridge.errors import BridgeError, PrecisionWarning
from dlbridge.gradients import shapes
from dlbridge.gradients.calls import Call, RunInfo
from dlbridge.gradients.errors import GradientError
from dlbridge.gradients.programs import Forward, Jvp, pick, place
from dlbridge.gradients.shapes import Spec
from dlbridge.gradients.systems import self_tests
from dlbridge.gradients.systems.base import Arrays, Pullback
from dlbridge.gradients.systems.jax import callback, meshes, private
from dlbridge.gradients.systems.jax.callback import GraphSlot
from dlbridge.gradients.systems.jax.callee import conjugated, held_as, is_inexact

_call_p = Primitive("dlbridge_call")
_call_p.multiple_results = True


class _Link:
    """Joins a binding of the primitive to its evaluation, if that happens before `bind` returns.

    An equation that was staged may be evaluated later, many times, and must not use it then.

    JAX caches the parameters of thousands of bindings, and holds weakly only those that can be
    called. Were this not one, each eager `jax.grad` would leave its activations in that cache.
    """

    def __init__(
        self, run_info: RunInfo, pullback: Pullback | None, slot: GraphSlot | None
    ) -> None:
        self.run_info: RunInfo | None = run_info
        self.pullback, self.slot = pullback, slot

    def __call__(self, call: Call, operands: Arrays) -> list[Any]:
        if self.run_info is None and call.program.is_forward:  # staged, and evaluated without XLA
            return call.run_traced(operands, _described(call, operands))
        return call.run(operands, self.run_info or RunInfo())

    def __repr__(self) -> str:
        return "..."


def _bind(
    call: Call,
    operands: Arrays,
    run_info: RunInfo,
    pullback: Pullback | None = None,
    slot: GraphSlot | None = None,
) -> list[Any]:
    link = _Link(run_info, pullback, slot)
    operands = meshes.aligned(operands, lambda: _draws(call, operands))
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


def _described(call: Call, avals: Arrays) -> list[Spec]:
    """A traced array has no device. Where JAX would choose a GPU, the function is tried there, and
    then on the host."""
    specs = [shapes.spec_of(aval) for aval in avals]
    chosen = jax.config.jax_default_device or jax.default_backend()
    with jax.core.eval_context():  # the callee may use JAX in turn, and must then compute
        if getattr(chosen, "platform", chosen) != "cpu":
            with suppress(BridgeError):
                return call.specs([spec._replace(device="cuda") for spec in specs])
        return call.specs(specs)


def _draws(call: Call, operands: Arrays) -> bool:
    return (
        call.program.is_forward
        and bool(_described(call, operands))
        and call.program.signature.draws
    )


def _run(*operands: Any, call: Call, link: _Link) -> list[Any]:
    arrays, put_back = meshes.gathered(_as_arrays(operands))
    return list(map(put_back, link(call, arrays)))


def _as_arrays(operands: Arrays) -> list[Any]:
    return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in operands]


def _abstract(*avals: Any, call: Call, link: _Link) -> list[Any]:
    specs = _described(call, avals)
    for spec in specs:
        if shapes.is_inexact(spec.dtype) and spec.dtype != held_as(spec):
            auditing.warn(
                f"{call.program.signature.title} returns {spec}, which is rounded to "
                f"{held_as(spec)} because jax_enable_x64 is off. Cast it, or turn x64 on.",
                PrecisionWarning,
            )
    return [meshes.result_type(avals, spec.shape, held_as(spec)) for spec in specs]


def _lower(context: Any, *operands: Any, call: Call, link: _Link) -> Any:
    call.check()
    signature = call.program.signature
    if signature.draws and meshes.is_repeated_by_xla(context):
        raise GradientError(
            f"{signature.title} draws random numbers, and this shard_map leaves some axes of its "
            "mesh to XLA, whose copies of one shard would then differ. Map over all axes, or pass "
            "keys, as with dl.as_function(..., stateful=True)."
        )
    on_gpu = "cuda" in context.module_context.platforms
    if meshes.is_partitioned_by_xla(context):
        staged = callback.on_one_device(call, context.avals_out, on_gpu)
    else:
        staged = callback.on_each_device(call, link.slot, context.avals_out, on_gpu)
    return mlir.lower_fun(staged, multiple_results=True)(context, *operands)


def _jvp(primals: Arrays, tangents: Arrays, *, call: Call, link: _Link) -> Any:
    wrt = tuple(i for i, t in enumerate(tangents) if type(t) is not ad.Zero and is_inexact(t))
    run_info = RunInfo(wrt)
    is_traced, signature = _is_traced(primals), call.program.signature
    # A slot needs the callee's state to tell runs apart, and must hear of jax.checkpoint.
    carries = (
        type(call.program) is Forward and signature.callee.state_specs and _SAVED_IN_CHECKPOINTS
    )
    slot = GraphSlot(wrt) if is_traced and wrt and carries else None
    outputs = _bind(call, primals, run_info, slot=slot)
    if link.run_info is not None:
        link.run_info.structure = run_info.structure
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    of = tuple(index for index, x in enumerate(outputs) if is_inexact(x))
    if not (wrt and of):
        return outputs, zeros
    if not _SAVED_IN_CHECKPOINTS and is_traced:
        # This may be jax.checkpoint, which would make the call again and replay that one's state.
        feature = f"differentiate {signature.title}, which draws random numbers, under a trace"
        signature.state_refusal = partial(
            self_tests.missing, feature, jax, "partial_eval_jaxpr_custom_rules"
        )
    if not _KEPT_IN_LOOPS and is_traced and signature.draws:
        auditing.warn(
            f"{signature.title} draws random numbers. In a scan that repeats its arguments, this "
            "release of JAX may call it only once. Pass keys, as with dl.as_function(..., "
            "stateful=True)."
        )
    residuals = call.residuals(primals, jax.lax.stop_gradient(outputs))
    # A pullback is for these very operands, so it is of no use where an outer transform has them.
    pullback = None if is_traced else run_info.pullback
    pushed = _bind(call.jvp(wrt, of), [*residuals, *pick(tangents, wrt)], RunInfo(), pullback, slot)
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
            arrays, put_back = meshes.gathered([*cotangents, *_as_arrays(operands[:count])])
            pulled = call.pull(link.pullback, of, arrays[: len(cotangents)])
            gradients = list(map(put_back, pick(pulled, chosen)))
        else:
            vjp = Call(program.parent, call.constants).vjp(tuple(pick(program.wrt, chosen)), of)
            if link.slot is not None:
                link.slot.has_backward = True
            gradients = _bind(vjp, [*operands[:count], *cotangents], RunInfo(), slot=link.slot)
    else:  # the transpose of a linear function is its vjp at any point
        zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in pick(operands, linear)]
        point = place(zeros, linear, operands)
        gradients = _bind(call.vjp(linear, of), [*point, *cotangents], RunInfo())
    return place(conjugated(gradients), linear, nothing)


def _is_traced(arrays: Arrays) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def _batch(
    batch: Any, operands: Arrays, axes: Sequence[int | None], *, call: Call, link: _Link
) -> Any:
    if all(axis is None for axis in axes):
        if call.program.is_forward:
            call = Call(call.program, call.constants, call.settings)
            call.is_shared = True
        outputs = _call_p.bind(*operands, call=call, link=link)
        call.warn_if_shared()
        return outputs, [None] * len(outputs)
    shared = tuple(index for index, axis in enumerate(axes) if axis is None)
    moved = [
        jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(operands, axes, strict=True)
    ]
    run_info = RunInfo()
    outputs = _bind(call.batched(shared), moved, run_info)
    if link.run_info is not None:
        link.run_info.structure = run_info.structure
    return outputs, [0] * len(outputs)


def _close_slot(*, call: Call, link: _Link) -> None:
    """A checkpoint is there to save memory."""
    if link.slot is not None:
        link.slot.is_closed = True


_call_p.def_impl(_run)
_call_p.def_abstract_eval(_abstract)
if "cacheable" in inspect.signature(mlir.register_lowering).parameters:
    mlir.register_lowering(_call_p, _lower, cacheable=False)
else:  # a release that caches no lowerings
    mlir.register_lowering(_call_p, _lower)
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose_call
batching.fancy_primitive_batchers[_call_p] = _batch
_SAVED_IN_CHECKPOINTS = private.save_in_checkpoints(_call_p, _close_slot)
_KEPT_IN_LOOPS = private.keep_in_loops(_call_p, lambda call, link: call.may_draw)
