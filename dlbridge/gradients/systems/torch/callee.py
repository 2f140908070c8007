"""PyTorch as the callee: running and transforming programs."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from dlbridge._capsule import to_alias as to
from dlbridge.bridge import auditing
from dlbridge.devices import Device
from dlbridge.dtypes import DType
from dlbridge.gradients.errors import FallBackToLoop, GradientError, NoDerivativeError
from dlbridge.gradients.programs import (
    Forward,
    Outputs,
    Places,
    Program,
    Replay,
    Vjp,
    pick,
    place,
)
from dlbridge.gradients.systems.base import Arrays, Callee, Function, Pullback, Recorded
from dlbridge.gradients.systems.self_tests import alone
from dlbridge.gradients.systems.torch import modules, private, recomputing, running, turns, watching
from dlbridge.gradients.systems.torch.private import in_forward_mode, in_transform, is_zero_tensor
from dlbridge.gradients.systems.torch.state import STATE_SPEC, Configuration, History
from dlbridge.gradients.systems.torch.undoing import Undo

if TYPE_CHECKING:
    from dlbridge.gradients.signatures import Options, Signature

_FALSE = alone(lambda: torch.zeros((), dtype=torch.bool, device="cpu"))
_dual_level = threading.Lock()
"""PyTorch has one level of forward mode for all threads. Nothing waits for it: whoever finds it
taken uses reverse mode twice."""


def is_inexact(x: Any) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


class _Scope(recomputing.Recording):
    """Gradients off, and out of inference mode, whose tensors cannot be recorded later. A graph
    that is being recorded further up the stack has no part in this call."""

    def __enter__(self) -> Any:
        super().__enter__()
        self.inference = torch.inference_mode(False) if torch.is_inference_mode_enabled() else None
        self.enabled = torch.is_grad_enabled()
        if self.inference:
            self.inference.__enter__()
        private.set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        if self.inference:
            self.inference.__exit__(*error)
        private.set_grad_enabled(self.enabled)
        super().__exit__()


def _followed(x: Any) -> Any:
    """A new node for `x`, so that its gradient is apart from that of other uses."""
    x = x.view_as(x)
    return x if x.requires_grad else x.requires_grad_()


def _check_differentiable(gradients: Arrays) -> None:
    """`autograd.grad` skips the node that would raise, and takes the derivative for zero."""
    if any(map(private.error_node_test(), watching.nodes(gradients))):
        raise NoDerivativeError(
            "cannot differentiate the backward pass of a wrapped PyTorch function: it uses an "
            "autograd.Function that is once_differentiable. Write that backward in PyTorch ops."
        )


def _stance(program: Program) -> AbstractContextManager[None]:
    """Only the function itself and its first gradient may use what `torch.compile` has made."""
    first = type(program.parent) is Replay if type(program) is Vjp else type(program) is Forward
    return nullcontext() if first else turns.uncompiled


class TorchCallee(Callee):
    name = "torch"
    xp = torch
    state_specs = (STATE_SPEC,)

    def receive(self, x: Any) -> Any:
        return to(x, "torch", writable=False)  # `running` holds the function to this

    def follows(self, x: Any) -> bool:
        if in_forward_mode() and forward_ad.unpack_dual(x).tangent is not None:
            return True
        return bool(x.requires_grad and torch.is_grad_enabled()) or in_transform()

    def adopt(self, results: list[Any]) -> list[Any]:
        for index in range(len(results)):
            if isinstance(results[index], torch.Tensor) and watching.is_state(results, index):
                results[index] = watching.own_copy(results[index])
        return super().adopt(results)

    def cast(self, x: Any, like: Any) -> Any:
        return x if x.dtype is like.dtype else x.to(like.dtype)

    def astype(self, x: Any, dtype: DType) -> Any:
        return x.to(getattr(torch, dtype.name))

    def is_set(self, flags: Any) -> bool:
        return flags is not _FALSE and bool(flags.any())

    def flag(self) -> Any:
        return _FALSE

    def any_drifted(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        if not in_transform():
            pairs = [(new, old) for new, old in pairs if not torch.equal(new, old)]
        return super().any_drifted((new.detach(), old.detach()) for new, old in pairs)

    def scope(self, operands: Arrays) -> AbstractContextManager[Any]:
        return _Scope(nested=False)

    def on_device(self, device: Device) -> AbstractContextManager[Any]:
        stack = ExitStack()
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device.index))
        # PyTorch's own backward thread would see neither this call's turn nor an open audit.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        return stack

    def settings(self, signature: Signature) -> Configuration:
        with turns.taken():  # another thread may be running a module in a pinned mode
            return running.history_of(signature).present()

    def as_traced(self, settings: Configuration) -> AbstractContextManager[Any]:
        return settings.settings.applied()

    def check_settings(self, signature: Signature, settings: Configuration) -> None:
        if not settings.modules:
            return
        with turns.taken():
            same = signature.options.training is not None or settings.has_same_modes()
            changed = settings.traced and settings.traced.first_changed()
        if not same:
            auditing.warn(
                f"{signature.title} was traced in another mode than it is in now. Compiled code "
                "runs a module in the mode that it has at that time, whatever train() or eval() "
                "said during the trace. Pin the mode with training=True or training=False."
            )
        elif changed:
            auditing.warn(
                f"when {signature.title} was traced, {changed}. Compiled code runs a module with "
                "the attributes that it has at that time, whatever was set during the trace. Set "
                "the attribute inside the PyTorch function, or inside a module's forward."
            )

    def call_directly(self, options: Options, args: Any, kwargs: Any) -> Any:
        if options.training is None:
            return options.function(*args, **kwargs)
        history = History(options.function)
        with (
            turns.taken(),
            modules.pinned(history.called, options.training),
            recomputing.Intercepted(history.at_checkpoint),
        ):
            return options.function(*args, **kwargs)

    def first_run(self, signature: Signature, constants: Arrays, operands: Arrays) -> Outputs:
        return running.first_run(signature, constants, operands)

    def rerun(
        self, signature: Signature, constants: Arrays, operands: Arrays, state: Arrays
    ) -> list[Any]:
        return running.rerun(signature, constants, operands, state[0])[0]

    def trial_run(self, signature: Signature, constants: Arrays, operands: Arrays) -> Outputs:
        return running.trial_run(signature, constants, operands)

    def run(self, program: Program, constants: Arrays, operands: Arrays) -> Outputs:
        history = running.history_of(program.signature)
        undone = nullcontext() if program.is_forward else history.written.undone()
        with turns.given_up(), history.lock, _stance(program), undone:
            outputs, structure = program.evaluate(constants, *operands)
        return [x.detach() if x.requires_grad else x for x in outputs], structure

    def keep(self, program: Program, constants: Arrays, operands: Arrays, wrt: Places) -> Recorded:
        history = running.history_of(program.signature)
        with turns.given_up(), history.lock, _stance(program):
            outputs, structure, pullback = super().keep(program, constants, operands, wrt)
        outputs = [x.detach() for x in outputs]
        pull = pullback.apply
        if history.has_buffers:
            residuals = [*operands, *outputs]
            pull = partial(self._pull_or_replay, program, constants, residuals, wrt, pullback)

        def pull_alone(of: Places, cotangents: Arrays) -> list[Any]:
            with turns.given_up(), history.lock:
                return pull(of, cotangents)

        return list(outputs), structure, pullback._replace(apply=pull_alone)

    def _pull_or_replay(
        self,
        program: Program,
        constants: Arrays,
        residuals: Arrays,
        wrt: Places,
        pullback: Pullback,
        of: Places,
        cotangents: Arrays,
    ) -> list[Any]:
        """A graph reads the modules' own buffers, which a later call may have updated."""
        if not running.history_of(program.signature).is_stale(residuals[-1]):
            try:
                return pullback.apply(of, cotangents)
            except RuntimeError as error:
                if "inplace operation" not in str(error):
                    raise
        vjp = program.replay.derive(Vjp, wrt, of)
        *gradients, flag = self.run(vjp, constants, [*residuals, *cotangents])[0]
        if self.is_set(flag):
            raise program.signature.drift_error()
        return gradients

    def record(self, function: Function, operands: Arrays, wrt: Places) -> Recorded:
        if in_transform():
            return self._record_in_transform(function, operands, wrt)
        with torch.enable_grad(), recomputing.Recording() as recording:
            sources = [_followed(x) for x in pick(operands, wrt)]
            outputs, structure = function(*place(sources, wrt, operands))

        def pull(of: Places, cotangents: Arrays) -> list[Any]:
            pairs = zip(pick(outputs, of), cotangents, strict=True)
            live = [(y, self.cast(cotangent, y)) for y, cotangent in pairs if y.requires_grad]
            nested = torch.is_grad_enabled()
            found: Arrays = [None] * len(sources)
            if live:
                targets, seeds = zip(*live, strict=True)
                backward = partial(_backward, targets, seeds, tuple(sources), nested)
                setups = recording.setups
                found = recomputing.run_backward(setups, backward) if setups else backward()
            gradients = list(map(_dense, found, sources))
            if nested:
                _check_differentiable(gradients)
                return gradients
            return [x.detach() if x.requires_grad else x for x in gradients]

        return outputs, structure, Pullback(pull, operands)

    def _record_in_transform(self, function: Function, operands: Arrays, wrt: Places) -> Recorded:
        def restricted(*chosen: Any) -> Any:
            outputs, _ = function(*place(chosen, wrt, operands))
            return {i: x for i, x in enumerate(outputs) if is_inexact(x)}, outputs

        inexact, pullback, outputs = torch.func.vjp(restricted, *pick(operands, wrt), has_aux=True)

        def pull(of: Places, cotangents: Arrays) -> list[Any]:
            if len(of) < len(inexact):
                raise FallBackToLoop("unused outputs could give NaN gradients")
            seeds = {i: self.cast(x, inexact[i]) for i, x in zip(of, cotangents, strict=True)}
            return list(pullback(seeds))

        return outputs, None, Pullback(pull, operands)

    def jvp(
        self, function: Function, operands: Arrays, wrt: Places, of: Places, tangents: Arrays
    ) -> list[Any]:
        if in_transform() or in_forward_mode() or not _dual_level.acquire(False):
            return super().jvp(function, operands, wrt, of, tangents)
        try:
            # With gradients on, PyTorch refuses `.numpy()`, which would drop a tangent unnoticed.
            with forward_ad.dual_level(), torch.enable_grad():
                pairs = zip(pick(operands, wrt), tangents, strict=True)
                duals = [forward_ad.make_dual(_followed(x), self.cast(t, x)) for x, t in pairs]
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
            history = running.history_of(program.signature)
            try:
                with (
                    turns.taken(),
                    history.written.undone() as earlier,
                    Undo(history.called.all()) as undo,
                ):
                    outputs = torch.vmap(row, randomness="error")(*pick(operands, mapped))
                    for _, name, x in modules.buffers_of(undo.modules.values()):
                        if private.unwrap(x) is not x:
                            raise FallBackToLoop(f"the buffer {name} was set to a whole batch")
                    earlier.clear()
                    undo.accept()
                return outputs, structures[0]
            except Warning:
                raise
            except Exception:
                program.notes["loops"] = True
        return super().vmap(program, function, operands, mapped)


def _backward(targets: Arrays, seeds: Arrays, sources: Arrays, nested: bool) -> list[Any]:
    """A backward pass that calls `backward` itself, as reversible layers do, leaves its share of
    the gradients in `.grad`."""
    if not all(x.requires_grad for x in sources):
        raise GradientError(
            "a wrapped PyTorch function calls requires_grad_(False) on a tensor that is being "
            "differentiated, as PEFT does with an adapter that it switches off. Leave that tensor "
            "out of the parameters, or call requires_grad_(True) on it after the switch."
        )
    found = list(private.grad()(targets, seeds, sources, nested))
    for index, x in enumerate(sources):
        if x.is_leaf and x.grad is not None:
            found[index], x.grad = _dense(found[index], x) + x.grad, None
    return found


def _dense(derivative: Any, like: Any) -> Any:
    if derivative is None or is_zero_tensor(derivative):
        return torch.zeros_like(like)
    return derivative if derivative.layout is torch.strided else derivative.to_dense()


CALLEE = TorchCallee()
