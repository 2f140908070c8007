"""What JAX needs only while it traces or compiles: the callback from XLA, the choice of
residuals, and symbolic sizes."""

from __future__ import annotations

import importlib
import operator
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad

from dlbridge import _capsule
from dlbridge._capsule import Tensor, to
from dlbridge.bridge import copy_into
from dlbridge.gradients import shapes, sharing
from dlbridge.gradients.programs import Call
from dlbridge.gradients.shapes import Spec
from dlbridge.gradients.systems.private import passes_alone
from dlbridge.streams import Event


class _Loan:
    """Owns the views of one call's operands, so it outlives the call only if one of them does."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors

    def views(self) -> list[Tensor]:
        return [
            _capsule.describe(
                x.data_ptr,
                x.shape,
                None,
                x.dtype._key,
                x.device._pair,
                _capsule.TRAIT_IMMUTABLE,
                self,
            )
            for x in self.tensors
        ]


def callback(call: Call, avals: Sequence[Any], on_gpu: bool) -> Callable[..., Any]:
    """A traceable function that runs `call` on XLA's own buffers."""
    expected = [shapes.spec_of(aval) for aval in avals]
    notes = call.program.signature.notes

    def run(context: Any, destinations: list[Any], *buffers: Any) -> None:
        device = to(destinations[0], "dlbridge").device if on_gpu else None
        if device is not None:  # XLA's buffers name no stream, so the host waits on both sides
            Event(device.index, context.stream or 1).synchronize()
        # XLA reuses its buffers after the call, whoever still points to them. So a function is
        # lent them only once it has shown, on copies, that it keeps none of its arguments.
        lends = notes.get("keeps operands") is False
        loan = _Loan([to(x, "dlbridge", copy=None if lends else True) for x in buffers])
        outputs, returned = call.run_traced(loan.views(), expected), weakref.ref(loan)
        for destination, spec in zip(destinations, expected, strict=True):
            _fill(destination, outputs.pop(0))
            sharing.note_copy("target_copies", spec, "jax")
        if device is not None:
            Event(device.index, 1).synchronize()
        del loan
        if returned() is None:
            notes.setdefault("keeps operands", False)
            return
        notes["keeps operands"] = True
        if lends:
            warnings.warn(
                f"{call.program.signature.title} kept an argument whose memory jax.jit takes "
                "back. Do not read it: keep a copy instead. Later calls are given copies.",
                RuntimeWarning,
                stacklevel=1,
            )

    staged: Callable[..., Any] = buffer_callback(run, list(avals))
    return staged


def _fill(buffer: Any, source: Any) -> None:
    destination, tensor = to(buffer, "dlbridge"), to(source, "dlbridge")
    on_host = destination.device.type == tensor.device.type == "cpu"
    if on_host and destination.dtype is tensor.dtype:
        _capsule.copy(destination, tensor)
    else:
        copy_into(destination, tensor)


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


class Symbols:
    """Translates a caller's symbolic sizes to JAX's and back, so one trace serves all shapes."""

    def __init__(self) -> None:
        self._scope = jax.export.SymbolicScope()
        self._names: dict[str, str] = {}
        self._sizes: dict[str, Any] = {}

    def encode(self, specs: Sequence[Spec]) -> list[Spec]:
        return [spec._replace(shape=tuple(map(self._encode, spec.shape))) for spec in specs]

    def decode(self, specs: Sequence[Spec]) -> list[Spec]:
        return [spec._replace(shape=tuple(map(self._decode, spec.shape))) for spec in specs]

    def _encode(self, size: Any) -> Any:
        if type(size) is int:
            return size
        name = self._names.setdefault(str(size), f"n{len(self._names)}")
        self._sizes[name] = size
        return jax.export.symbolic_shape(name, scope=self._scope)[0]

    def _decode(self, size: Any) -> Any:
        if isinstance(size, int):
            return size
        if any(known is None for known in self._sizes.values()):
            return None
        # Printing is the only public view of such a size: arithmetic on the names given above.
        functions = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}
        return eval(str(size).replace("^", "**"), {"__builtins__": functions}, self._sizes)
