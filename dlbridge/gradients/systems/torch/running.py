"""Running a PyTorch function, which may write to its arguments, draw random numbers, update
buffers and use parameters of its own, as if it did none of that twice or to the caller's memory."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from dlbridge.gradients import shapes, sharing
from dlbridge.gradients.errors import GradientError
from dlbridge.gradients.programs import Outputs
from dlbridge.gradients.systems.torch import (
    generator,
    modules,
    private,
    recomputing,
    turns,
    watching,
)
from dlbridge.gradients.systems.torch.carrying import Carriers
from dlbridge.gradients.systems.torch.private import in_transform
from dlbridge.gradients.systems.torch.state import History, Moment
from dlbridge.gradients.systems.torch.undoing import Undo, Written

if TYPE_CHECKING:
    from dlbridge.gradients.signatures import Signature

Arrays = Sequence[Any]


class _Thread(threading.local):
    is_running = False
    written: Written | None = None
    originals: dict[int, Any] | None = None


_thread = _Thread()


def is_running() -> bool:
    """Whether this thread is in a PyTorch function that another framework has called."""
    return _thread.is_running


def written() -> Written | None:
    """What the running function has written to. None unless this run is watched."""
    return _thread.written


def originals() -> dict[int, Any] | None:
    """The caller's tensor for each copy that the running function was given, by the copy's id.
    None outside a wrapped call, and in a run that is a repeat or has made-up values."""
    return _thread.originals


def history_of(signature: Signature) -> History:
    if "history" not in signature.notes:
        signature.notes.setdefault("history", History(signature.options.function))
    history: History = signature.notes["history"]
    return history


def first_run(signature: Signature, constants: Arrays, operands: Arrays) -> Outputs:
    """The results, and then the state to run it again from."""
    history = history_of(signature)
    with turns.taken(), _pinned(signature):
        moment = history.now()
        before = None if in_transform() else generator.get_state()  # our vmap refuses to draw
        try:
            outputs, structure = _Run(signature, constants, operands, moment, lasts=True)()
        except GradientError:  # the call is refused, so no flag may say that it has been made
            moment.return_to()
            raise
        draws = None if before is None else generator.Draws.since(before)
        signature.draws = signature.draws or draws is not None
        return [*outputs, history.save(moment, draws)], structure


def rerun(signature: Signature, constants: Arrays, operands: Arrays, state: Any) -> Outputs:
    """A run from an earlier state, which leaves the present one as it is."""
    with turns.taken(), _pinned(signature):
        moment, draws = history_of(signature).load(state)
        if draws and signature.state_refusal:
            raise signature.state_refusal()
        with moment.settings.applied(), draws.repeated(signature.title) if draws else nullcontext():
            return _without_trace(signature, constants, operands, moment)


def trial_run(signature: Signature, constants: Arrays, operands: Arrays) -> Outputs:
    """A run from the present state, which leaves it as it is."""
    history = history_of(signature)
    with turns.taken(), _pinned(signature), history.written.undone():
        before = generator.get_state()
        try:
            return _without_trace(signature, constants, operands, history.now())
        finally:
            if generator.get_state() != before:
                signature.draws = True
                generator.set_state(before)


def _pinned(signature: Signature) -> AbstractContextManager[None]:
    training = signature.options.training
    if training is None:
        return nullcontext()
    return modules.pinned(history_of(signature).called, training)


def _without_trace(
    signature: Signature, constants: Arrays, operands: Arrays, moment: Moment
) -> Outputs:
    run = _Run(signature, constants, operands, moment, lasts=False)
    with (
        moment.modules_restored() if moment.modules else nullcontext(),
        Undo(moment.modules, hold_copies=True),
    ):
        for change in moment.changes:
            change.bind(change.old)
        return run()


class _Run:
    """One call of the function. `lasts` says whether its updates of buffers are to stay."""

    def __init__(
        self, signature: Signature, constants: Arrays, operands: Arrays, moment: Moment, lasts: bool
    ) -> None:
        self.signature, self.constants, self.operands = signature, constants, operands
        self.notes, self.moment, self.lasts = signature.notes, moment, lasts

    def __call__(self) -> Outputs:
        """With gradients on if the caller has any: the function may take some of its own, such as
        the forces from an energy."""
        signature, enabled = self.signature, torch.is_grad_enabled()
        private.set_grad_enabled(enabled or signature.differentiable)
        carriers = self._carriers()
        carried = carriers.nodes(holds_copies=not self.lasts) if carriers else {}
        outer = _thread.is_running, _thread.written, _thread.originals
        _thread.is_running, _thread.written = True, None
        _thread.originals = {} if self.lasts else None
        try:
            with recomputing.Intercepted(history_of(signature).at_checkpoint):
                outputs, structure = self._invoke()
        finally:
            private.set_grad_enabled(enabled)
            _thread.is_running, _thread.written, _thread.originals = outer
        if self.moment.modules:
            recomputing.register(self.moment.around, outermost=True)
        if carriers:
            carriers.check(signature.title, self.moment.modules, carried, outputs)
        for index in self.notes.get("older", ()):
            if index < len(outputs):
                outputs[index] = watching.own_copy(outputs[index])
        return outputs, structure

    def _carriers(self) -> Carriers | None:
        """Only while there is something to learn from this run's graph."""
        carriers = history_of(self.signature).carriers
        is_open = carriers.runs_left > 0 and not in_transform()
        return carriers if is_open and any(x.requires_grad for x in self.operands) else None

    def _invoke(self) -> Outputs:
        """Gives the function the caller's own memory, unless it is known to write to it."""
        signature, operands = self.signature, self.operands
        key = "writes", self.moment.modes
        writes = self.notes.get(key)
        if writes is None:
            return self._invoke_watched(writes=False)
        if writes:
            return signature.invoke(self.constants, self._copies())
        versions = [x._version for x in operands]
        try:
            outputs = signature.invoke(self.constants, operands)
        except RuntimeError as error:
            if not watching.is_refused_write(error):
                raise
            self.notes[key] = True
            return self._invoke()
        if versions == [x._version for x in operands]:
            return outputs
        self.notes[key] = True
        raise GradientError(
            f"{signature.title} wrote to an argument, which it did not do in its first call, so "
            "the caller's array has been changed. Clone the argument before writing to it."
        )

    def _copies(self) -> list[Any]:
        for x in self.operands:
            sharing.note_copy("read_only", shapes.spec_of(x), "torch")
        copies = [x.clone() for x in self.operands]
        if _thread.originals is not None:
            _thread.originals.update(zip(map(id, copies), self.operands, strict=True))
        return copies

    def _invoke_watched(self, writes: bool) -> Outputs:
        """The first run in each mode. It finds the modules, and stops before a write."""
        private.require_watching()
        signature, modes = self.signature, self.moment.modes
        before = None if in_transform() else generator.get_state()
        history = history_of(signature)
        _thread.written = history.written
        undo = Undo(self.moment.modules, hold_copies=not self.lasts)
        try:
            with (
                turns.uncompiled,
                modules.on_entry(partial(history.meet, self.moment)),
                history.written.undone() as earlier,
                undo,
                watching.Watch(self.operands, undo, history.written) as watch,
            ):
                outputs = signature.invoke(
                    self.constants, self._copies() if writes else self.operands
                )
                earlier.clear()  # those of a replay stay until its backward pass is over
                if self.lasts:
                    undo.accept()
        except BaseException as error:
            if before is not None:
                generator.set_state(before)
            if writes or not watching.is_refused_write(error):
                raise
        else:
            for _, _, buffer in modules.buffers_of(self.moment.modules):
                history.written.discard(buffer)  # later runs that do not last are given copies
            if signature.warns and not self.notes.get("checked"):
                signature.warn_of_captured(
                    watch.captured_parameters(self.operands, outputs[0]),
                    "To train a module, use dl.as_function. To keep it fixed, call "
                    ".requires_grad_(False)",
                )
                self.notes["checked"] = True
            self.notes["older"] = watch.older(outputs[0])
            self.notes["writes", modes] = self.notes["writes", self.moment.modes] = writes
            return outputs
        return self._invoke_watched(writes=True)
