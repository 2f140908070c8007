"""Calling a wrapped function from a program that XLA has compiled."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental.buffer_callback import buffer_callback

from dlbridge import _capsule
from dlbridge._capsule import Tensor, to
from dlbridge.bridge import copy_into
from dlbridge.gradients import shapes, sharing
from dlbridge.gradients.programs import Call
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
