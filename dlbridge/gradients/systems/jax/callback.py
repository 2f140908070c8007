"""Calling a wrapped function from a program that XLA has compiled."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from dlbridge import _capsule
from dlbridge._capsule import Tensor
from dlbridge._capsule import to_alias as to
from dlbridge.bridge import auditing, copy_into
from dlbridge.gradients import shapes, sharing
from dlbridge.gradients.calls import Call, RunInfo
from dlbridge.gradients.programs import Places, Vjp
from dlbridge.gradients.shapes import Spec
from dlbridge.gradients.systems.base import Pullback
from dlbridge.streams import Event


class _Owner:
    """Owns the views of one call's operands, so it outlives the call only if one of them does."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors


class _Loan:
    """XLA reuses its buffers after a call, whoever still points to them. So a function is lent
    them only once it has shown, on copies, that it keeps none of its arguments.

    It shows that anew for each way of running it. A tensor that it keeps, as the old spectral norm
    keeps its weight, holds the arguments only if a graph was being recorded.
    """

    def __init__(self, call: Call, records: bool = False) -> None:
        self.signature, self._way = call.program.signature, (call.program, records)
        notes = self.signature.notes
        self.lends = self._way in notes and "keeps operands" not in notes

    def views(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        owner = _Owner([x if self.lends else to(x, "dlbridge", copy=True) for x in buffers])
        self._owner, self._on_host = weakref.ref(owner), buffers[0].device.type == "cpu"
        immutable = _capsule.TRAIT_PROMISED
        return [
            _capsule.describe(
                x.data_ptr, x.shape, None, x.dtype._key, x.device._pair, immutable, owner
            )
            for x in owner.tensors
        ]

    def close(self) -> None:
        if self._owner() is not None and not self._on_host:
            _capsule.cuda_collect(True)  # a release that waits for a stream is not a kept argument
        if self._owner() is None:
            self.signature.notes[self._way] = "keeps none"
            return
        self.signature.notes["keeps operands"] = True
        if self.lends:
            warnings.warn(
                f"{self.signature.title} kept an argument whose memory jax.jit takes back. Do not "
                "read it: keep a copy instead. Later calls are given copies.",
                RuntimeWarning,
                stacklevel=1,
            )


class _Graph(NamedTuple):
    pullback: Pullback
    loan: _Loan
    state: bytes
    """The last output of its run, which is unlike that of any other."""
    addresses: list[int]


class GraphSlot:
    """Carries the callee's graph from one forward callback to the backward callback for it.

    The graph points into XLA's buffers, which are valid only during a callback. So it is used only
    if the backward callback is for that very run, and has been given the same addresses again.
    Otherwise it is dropped unread, and the function is replayed.

    A slot holds one graph at most. Once a graph has gone unused, as in a loop, it holds no more.
    """

    def __init__(self, wrt: Places) -> None:
        self.wrt = wrt
        self.has_backward = False
        self.is_closed = False
        self._graphs: list[_Graph] = []

    def is_open(self) -> bool:
        if self._graphs:
            self.is_closed = True
            self._graphs.clear()
        return self.has_backward and not self.is_closed

    def put(self, graph: _Graph) -> None:
        self._graphs[:] = [graph]

    def take(self, operands: Sequence[Tensor], state: Tensor) -> _Graph | None:
        try:
            graph = self._graphs.pop()
        except IndexError:
            return None
        is_valid = not graph.loan.lends or graph.addresses == _addresses(operands)
        if is_valid and graph.state == _bytes(state):
            return graph
        self.is_closed = True
        return None


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return [x.data_ptr for x in tensors]


def _bytes(x: Tensor) -> bytes:
    with auditing.paused() if x.device.type != "cpu" else nullcontext():
        return bytes(to(x, "numpy").tobytes())


def _evaluate(
    call: Call,
    slot: GraphSlot | None,
    expected: Sequence[Spec],
    buffers: Sequence[Tensor],
    deliver: Callable[[list[Any]], None],
) -> None:
    program = call.program
    if slot is not None and isinstance(program, Vjp):
        residuals, cotangents = buffers[: -len(program.of)], buffers[-len(program.of) :]
        if graph := slot.take(residuals[: program.signature.operand_count], residuals[-1]):
            loan = _Loan(call)
            gradients = call.pull(graph.pullback, program.of, loan.views(cotangents))
            gradients = [gradients[slot.wrt.index(index)] for index in program.wrt]
            first_loan = graph.loan
            del graph
            deliver(gradients)
            first_loan.close()
            loan.close()
            return
    run_info = RunInfo(slot.wrt if slot and program.is_forward and slot.is_open() else ())
    loan = _Loan(call, records=isinstance(program, Vjp) or bool(run_info.wrt))
    outputs = call.run_traced(loan.views(buffers), expected, run_info)
    if slot is not None and run_info.pullback is not None:
        slot.put(_Graph(run_info.pullback, loan, _bytes(outputs[-1]), _addresses(buffers)))
        deliver(outputs)
    else:
        deliver(outputs)
        loan.close()


def on_each_device(
    call: Call, slot: GraphSlot | None, avals: Sequence[Any], on_gpu: bool
) -> Callable[..., Any]:
    """A traceable function that runs `call` on XLA's own buffers."""
    expected = [shapes.spec_of(aval) for aval in avals]

    def run(context: Any, destinations: list[Any], *buffers: Any) -> None:
        device = sharing.device_of(destinations[0]) if on_gpu else None
        if device is not None:  # XLA's buffers name no stream, so the host waits on both sides
            Event(device.index, context.stream or 1).synchronize()

        def deliver(outputs: list[Any]) -> None:
            for destination in destinations:
                _fill(destination, outputs.pop(0))
            for spec in expected[: call.result_count(expected)]:
                sharing.note_copy("target_copies", spec, "jax")
            if device is not None:
                Event(device.index, 1).synchronize()

        _evaluate(call, slot, expected, [to(x, "dlbridge") for x in buffers], deliver)

    # Without a side effect, XLA would move a random call out of a loop that repeats its operands.
    staged: Callable[..., Any] = buffer_callback(run, list(avals), has_side_effect=call.may_draw)
    return staged


def on_one_device(call: Call, avals: Sequence[Any], on_gpu: bool) -> Callable[..., Any]:
    """For a program that XLA spreads over several devices. It gathers the operands, and each
    device would then make the whole call, with random numbers and buffer updates of its own.
    JAX's host callbacks are placed on the first device alone."""
    expected = [shapes.spec_of(aval) for aval in avals]

    def run(*arrays: Any) -> list[Any]:
        operands = [
            to(x, "dlbridge", device="cuda" if on_gpu else "cpu", copy=True) for x in arrays
        ]
        pairs = zip(call.run_traced(operands, expected), expected, strict=True)
        return [to(y, "numpy", dtype=spec.dtype) for y, spec in pairs]

    results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    return partial(io_callback if call.may_draw else jax.pure_callback, run, results)


def _fill(buffer: Any, tensor: Tensor) -> None:
    destination = to(buffer, "dlbridge")
    on_host = destination.device.type == tensor.device.type == "cpu"
    if on_host and destination.dtype is tensor.dtype:
        _capsule.copy(destination, tensor)
    else:
        copy_into(destination, tensor)
