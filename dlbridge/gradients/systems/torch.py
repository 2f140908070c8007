"""PyTorch. As the caller it gets an `autograd.Function` with jvp and vmap rules."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from dlbridge._capsule import to
from dlbridge.gradients import sharing
from dlbridge.gradients.errors import NoDerivativeError
from dlbridge.gradients.programs import (
    Call,
    Forward,
    Outputs,
    Places,
    Program,
    Replay,
    Trail,
    Vjp,
    overwritten_error,
    pick,
    place,
)
from dlbridge.gradients.systems import torch_guards, torch_private
from dlbridge.gradients.systems.base import Arrays, Callee, Function, Pullback, Recorded
from dlbridge.gradients.systems.private import alone
from dlbridge.gradients.systems.torch_private import in_forward_mode, in_transform, is_zero_tensor

if TYPE_CHECKING:
    from dlbridge.gradients.signatures import Signature

_FALSE = alone(lambda: torch.zeros((), dtype=torch.bool, device="cpu"))
_dual_level = threading.Lock()
"""PyTorch has one level of forward mode for all threads."""


def _is_inexact(x: Any) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


# As the callee.


class _Scope:
    """Gradients off, and out of inference mode, whose tensors cannot be recorded later."""

    def __enter__(self) -> None:
        self.inference = torch.inference_mode(False) if torch.is_inference_mode_enabled() else None
        self.enabled = torch.is_grad_enabled()
        if self.inference:
            self.inference.__enter__()
        torch_private.set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        if self.inference:
            self.inference.__exit__(*error)
        torch_private.set_grad_enabled(self.enabled)


def _followed(x: Any) -> Any:
    """A new node for `x`, so that its gradient is apart from that of other uses."""
    x = x.view_as(x)
    return x if x.requires_grad else x.requires_grad_()


def _check_differentiable(gradients: Arrays) -> None:
    """`autograd.grad` skips the node that would raise, and takes the derivative for zero."""
    if any(node.name() == "torch::autograd::Error" for node in torch_guards.nodes(gradients)):
        raise NoDerivativeError(
            "cannot differentiate the backward pass of a wrapped PyTorch function: it uses an "
            "autograd.Function that is once_differentiable. Write that backward in PyTorch ops."
        )


def _stance(program: Program) -> AbstractContextManager[None]:
    """Only the function itself and its first gradient may use what `torch.compile` has made."""
    first = type(program.parent) is Replay if type(program) is Vjp else type(program) is Forward
    return nullcontext() if first else torch_guards.uncompiled


class TorchCallee(Callee):
    name = "torch"
    xp = torch
    state_specs = (torch_guards.STATE_SPEC,)

    def receive(self, x: Any) -> Any:
        return to(x, "torch", writable=False)  # torch_guards holds the function to this

    def follows(self, x: Any) -> bool:
        return bool(x.requires_grad and torch.is_grad_enabled()) or in_transform()

    def adopt(self, results: list[Any]) -> list[Any]:
        for index in range(len(results)):
            if isinstance(results[index], torch.Tensor) and torch_guards.is_state(results, index):
                results[index] = torch_guards.own_copy(results[index])
        return super().adopt(results)

    def cast(self, x: Any, like: Any) -> Any:
        return x if x.dtype is like.dtype else x.to(like.dtype)

    def is_set(self, flags: Any) -> bool:
        return flags is not _FALSE and bool(flags.any())

    def flag(self) -> Any:
        return _FALSE

    def any_drifted(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        if not in_transform():
            pairs = [(new, old) for new, old in pairs if not torch.equal(new, old)]
        return super().any_drifted((new.detach(), old.detach()) for new, old in pairs)

    def scope(self, operands: Arrays) -> AbstractContextManager[Any]:
        return _Scope()

    def first_run(self, signature: Signature, constants: Arrays, operands: Arrays) -> Outputs:
        return torch_guards.first_run(signature, constants, operands)

    def rerun(
        self, signature: Signature, constants: Arrays, operands: Arrays, state: Arrays
    ) -> list[Any]:
        return torch_guards.rerun(signature, constants, operands, state[0])[0]

    def trial_run(self, signature: Signature, constants: Arrays, operands: Arrays) -> Outputs:
        return torch_guards.rerun(signature, constants, operands, None)

    def run(self, program: Program, constants: Arrays, operands: Arrays) -> Outputs:
        with _stance(program):
            outputs, structure = program.evaluate(constants, *operands)
        return [x.detach() if x.requires_grad else x for x in outputs], structure

    def keep(self, program: Program, constants: Arrays, operands: Arrays, wrt: Places) -> Recorded:
        with _stance(program):
            outputs, structure, pullback = super().keep(program, constants, operands, wrt)
        return [x.detach() for x in outputs], structure, pullback

    def record(self, function: Function, operands: Arrays, wrt: Places) -> Recorded:
        if in_transform():
            return self._record_in_transform(function, operands, wrt)
        with torch.enable_grad():
            sources = [_followed(x) for x in pick(operands, wrt)]
            outputs, structure = function(*place(sources, wrt, operands))

        def pull(of: Places, cotangents: Arrays) -> list[Any]:
            pairs = zip(pick(outputs, of), cotangents, strict=True)
            live = [(y, self.cast(cotangent, y)) for y, cotangent in pairs if y.requires_grad]
            nested = torch.is_grad_enabled()
            found = [None] * len(sources)
            if live:
                targets, seeds = zip(*live, strict=True)
                found = torch_private.grad()(targets, seeds, tuple(sources), nested)
            gradients = list(map(_dense, found, sources))
            if nested:
                _check_differentiable(gradients)
                return gradients
            return [x.detach() if x.requires_grad else x for x in gradients]

        return outputs, structure, Pullback(pull, operands)

    def _record_in_transform(self, function: Function, operands: Arrays, wrt: Places) -> Recorded:
        def restricted(*chosen: Any) -> Any:
            outputs, _ = function(*place(chosen, wrt, operands))
            return {i: x for i, x in enumerate(outputs) if _is_inexact(x)}, outputs

        inexact, pullback, outputs = torch.func.vjp(restricted, *pick(operands, wrt), has_aux=True)

        def pull(of: Places, cotangents: Arrays) -> list[Any]:
            if len(of) < len(inexact):  # zeros for the others could meet an infinite slope
                raise NotImplementedError("left to the loop")
            seeds = {i: self.cast(x, inexact[i]) for i, x in zip(of, cotangents, strict=True)}
            return list(pullback(seeds))

        return outputs, None, Pullback(pull, operands)

    def jvp(
        self, function: Function, operands: Arrays, wrt: Places, of: Places, tangents: Arrays
    ) -> list[Any]:
        if in_transform() or in_forward_mode() or not _dual_level.acquire(False):
            return super().jvp(function, operands, wrt, of, tangents)
        try:
            with forward_ad.dual_level():
                pairs = zip(pick(operands, wrt), tangents, strict=True)
                duals = [forward_ad.make_dual(x, self.cast(tangent, x)) for x, tangent in pairs]
                outputs, _ = function(*place(duals, wrt, operands))
                pushed = [forward_ad.unpack_dual(y) for y in pick(outputs, of)]
        finally:
            _dual_level.release()
        return [*[_dense(tangent, y) for y, tangent in pushed], outputs[-1]]

    def vmap(
        self, program: Program, function: Function, operands: Arrays, mapped: Places
    ) -> Outputs:
        structures = []

        def row(*rows: Any) -> list[Any]:
            outputs, structure = function(*place(rows, mapped, operands))
            structures.append(structure)
            return outputs

        # torch.vmap refuses random numbers, branches on values and writes to buffers. The loop
        # takes them all, and raises again whatever else went wrong.
        if not program.notes.get("loops"):
            try:
                with torch_guards.Buffers(program.signature) as buffers:
                    outputs = torch.vmap(row, randomness="error")(*pick(operands, mapped))
                    buffers.accept()
                return outputs, structures[0]
            except Warning:
                raise
            except Exception:
                program.notes["loops"] = True
        return super().vmap(program, function, operands, mapped)


def _dense(derivative: Any, like: Any) -> Any:
    if derivative is None or is_zero_tensor(derivative):
        return torch.zeros_like(like)
    return derivative if derivative.layout is torch.strided else derivative.to_dense()


CALLEE = TorchCallee()


# As the caller.


def apply(call: Call, operands: list[Any], trail: Trail) -> list[Any]:
    if in_transform():
        return list(_InTransform.apply(call, trail, *operands))
    if torch.is_grad_enabled() and call.program.is_forward and torch_private.COUNTS_WRITES:
        trail.wrt = tuple([index for index, x in enumerate(operands) if x.requires_grad])
    return list(_Eager.apply(call, trail, *operands))


def _is_plain(x: Any) -> bool:
    return type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _forward(call: Call, trail: Trail, operands: Arrays) -> tuple[Any, ...]:
    if not all(map(_is_plain, operands)) or _is_proxied():
        from dlbridge.gradients.systems.torch_compile import staged

        return staged(call, operands)
    tensors = [_readable(x) for x in operands]
    with torch_guards.turn_given_up():
        return tuple(sharing.unaliased(call.run(tensors, trail), tensors, "torch"))


def _is_proxied() -> bool:
    """Whether `make_fx` is tracing real tensors. It would take the results for constants."""
    return torch_private.proxy_mode() is not None


def _readable(x: Any) -> Any:
    if torch_private.is_legacy_batched(x):
        raise NoDerivativeError(
            "a wrapped function has no rule for vectorize=True or is_grads_batched=True, which use "
            "PyTorch's old vmap. Use torch.func.jacrev, jacfwd or vmap."
        )
    return torch.zeros_like(x) if is_zero_tensor(x) else x.detach() if x.requires_grad else x


def _set_up(ctx: Any, call: Call, trail: Trail, operands: Arrays, outputs: Arrays) -> None:
    ctx.call, ctx.wrt, ctx.pullback = call, trail.wrt, trail.pullback
    ctx.of = tuple([index for index, y in enumerate(outputs) if _is_inexact(y)])
    ctx.set_materialize_grads(False)
    if trail.pullback is None:
        saved = call.residuals(operands, outputs)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
    else:
        # The outputs are not saved, since writing to one is harmless unless the pullback reads
        # it. The versions are ours to check: with saved-tensor hooks, PyTorch does not.
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)
        ctx.watched = [(x.detach(), x._version) for x in (*operands, *outputs)]
    ctx.count, ctx.width = len(operands), len(outputs)


def _overwritten(ctx: Any) -> Iterator[int]:
    """The outputs that have been written to since the call."""
    for index, (x, version) in enumerate(ctx.watched):
        if x._version != version:
            if index < ctx.count:
                raise overwritten_error(ctx.call, "an argument")
            yield index - ctx.count


def _residuals(ctx: Any, saved: Arrays) -> list[Any]:
    if ctx.pullback is None:
        return [*saved[: ctx.count], *[y.detach() for y in saved[ctx.count :]]]
    if list(_overwritten(ctx)):
        raise overwritten_error(ctx.call, "a result")
    return [*saved, *[y for y, _ in ctx.watched[ctx.count :]]]


def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    if torch.compiler.is_dynamo_compiling():  # `backward` was called from compiled code
        from dlbridge.gradients.systems.torch_compile import untraced

        return untraced(_backward, ctx, *cotangents)  # type: ignore[no-any-return]
    saved = ctx.saved_tensors
    of = tuple([index for index in ctx.of if cotangents[index] is not None])
    wrt = ctx.wrt or tuple(i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed)
    nothing = [None] * ctx.count
    if not (of and wrt):
        return None, None, *nothing
    seeds = pick(cotangents, of)
    if ctx.pullback is None or _is_followed(seeds):
        gradients = apply(ctx.call.vjp(wrt, of), [*_residuals(ctx, saved), *seeds], Trail())
    else:
        if any(ctx.pullback.reads(index) for index in _overwritten(ctx)):
            raise overwritten_error(ctx.call, "a result")
        seeds = [_readable(x) for x in seeds]
        with torch_guards.turn_given_up():
            pulled = ctx.call.pull(ctx.pullback, of, seeds)
            gradients = sharing.unaliased(pulled, [*seeds, *[x for x, _ in ctx.watched]], "torch")
    if ctx.pullback is not None and not torch_private.keeps_graph():
        ctx.pullback = ctx.watched = None  # as PyTorch frees what was saved
    return None, None, *place(gradients, wrt, nothing)


def _is_followed(cotangents: Arrays) -> bool:
    """Whether something differentiates, batches or traces the backward pass itself."""
    return bool(
        torch.is_grad_enabled()
        or in_forward_mode()
        or in_transform()
        or not all(map(_is_plain, cotangents))
    )


def _jvp(ctx: Any, _call: None, _trail: None, *tangents: Any) -> tuple[Any, ...]:
    residuals = _residuals(ctx, ctx.saved_tensors)
    wrt = tuple(i for i, t in enumerate(tangents) if t is not None and _is_inexact(t))
    pushed = apply(ctx.call.jvp(wrt, ctx.of), [*residuals, *pick(tangents, wrt)], Trail())
    return tuple(place(pushed, ctx.of, [None] * ctx.width))


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    """Without `setup_context`, for which PyTorch inspects the signature at every call."""

    @staticmethod
    def forward(ctx: Any, call: Call, trail: Trail, *operands: Any) -> tuple[Any, ...]:
        outputs = _forward(call, trail, operands)
        if trail.pullback is None:
            trail.wrt = ()
        _set_up(ctx, call, trail, operands, outputs)
        return outputs

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class _InTransform(torch.autograd.Function):  # type: ignore[misc]
    """For `torch.func`."""

    @staticmethod
    def forward(call: Call, trail: Trail, *operands: Any) -> tuple[Any, ...]:
        return _forward(call, trail, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Any) -> None:
        call, trail, *operands = inputs
        _set_up(ctx, call, trail, operands, outputs)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], call: Call, trail: Trail, *operands: Any) -> Any:
        axes = axes[2:]
        shared = tuple(index for index, axis in enumerate(axes) if axis is None)
        moved = [x.movedim(axis, 0) if axis else x for x, axis in zip(operands, axes, strict=True)]
        inner = Trail()
        outputs = apply(call.batched(shared), moved, inner)
        trail.structure = inner.structure
        return tuple(outputs), (0,) * len(outputs)

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)
