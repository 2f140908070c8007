"""One call's crossings: each array is read, held against the target, then shared or copied."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.bridge import auditing
from dlbridge.bridge.containers import Columns, map_leaves
from dlbridge.bridge.copying import may_overflow
from dlbridge.bridge.decisions import BIT, Decision, Request, decide
from dlbridge.bridge.delivery import make_copy
from dlbridge.bridge.reading import is_capsule, not_an_array, read
from dlbridge.errors import PrecisionWarning
from dlbridge.frameworks import Chunks, Framework

Step = Callable[[Any, "Tensor | Chunks", Decision, str], Any]
"""What is done with an array, given its reading, the decision and its place in the container."""


def is_at_home(x: object, framework: Framework) -> bool:
    return _capsule.home_of(x) is framework.core


def _is_in_graph(x: object, framework: Framework) -> bool:
    return framework.detached is not None and framework.detached(x) is not None


def _asks_nothing(request: Request) -> bool:
    changes = request.copy or request.contiguous or request.writable
    return not changes and request.device is request.dtype is request.stream is None


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two arrays that are one view of one memory, as a state_dict's tied weights are."""
    return (
        tensor.data_ptr,
        tensor._first_bit,
        tensor.shape,
        tensor.strides,
        tensor.dtype,
        tensor.device,
        tensor._traits,
    )


class Walk:
    """Takes the arrays of one call through a step."""

    def __init__(self, request: Request, step: Step, consume: bool = True) -> None:
        self.request, self.step = request, step
        self.consumer = request.consumer(consume)
        self.arrays = 0
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Any]] = {}

    def tree(self, x: Any, function: str) -> Any:
        result = map_leaves(self.leaf, x)
        if not self.arrays:
            raise not_an_array(function, x)
        return result

    def leaf(self, x: Any, path: str = "") -> Any:
        """The step's result, or `x` itself if it is no array."""
        request = self.request
        at_home = is_at_home(x, request.framework)
        if at_home and _asks_nothing(request):
            self.arrays += 1
            return x
        if is_capsule(x) and self.consumer.consume:  # a refusal must not use it up
            decision = decide(_capsule.read_capsule(x, False), request)
            if decision.reasons:
                auditing.permit(decision)
        detached = request.framework.detached if at_home else None
        plain = detached(x) if detached else None
        reading = read(x if plain is None else plain, self.consumer)
        if reading is None:
            return x
        if isinstance(reading, dict):
            if at_home and _asks_nothing(request._replace(device=None)):
                self.arrays += 1
                return x
            return Columns(reading)
        return self.array(x, reading, path, at_home)

    def array(self, x: Any, reading: Tensor | Chunks, path: str = "", at_home: bool = False) -> Any:
        self.arrays += 1
        decision = decide(reading, self.request, at_home)
        in_graph = at_home and _is_in_graph(x, self.request.framework)
        if in_graph or not (path and decision.reasons and isinstance(reading, Tensor)):
            return self.step(x, reading, decision, path)
        key = _identity(reading)
        if key not in self._copies:
            self._copies[key] = reading, self.step(x, reading, decision, path)
        return self._copies[key][1]


def _warn_of_narrowing(decision: Decision) -> None:
    if decision.dtype.code in (dtypes.FLOAT, dtypes.COMPLEX):
        warnings.warn(
            f"{decision.subject} was rounded to {decision.dtype}, because jax_enable_x64 is off. "
            f"Pass dtype='{decision.dtype}' to accept that, or turn x64 on.",
            PrecisionWarning,
            stacklevel=auditing.caller()[2],
        )


def carry_out(
    x: Any,
    reading: Tensor | Chunks,
    decision: Decision,
    path: str,
    copier: Callable[[Any, Tensor | Chunks, Decision], Any] = make_copy,
) -> Any:
    """The step of `to`. A caller that has made the copy ahead of time passes its own `copier`."""
    request, source = decision.request, decision.source
    framework = request.framework
    at_home = is_at_home(x, framework)
    if not decision.causes:
        if at_home and (request.device is None or decision.device == source.device):
            return x
        return _capsule.deliver(source, framework.core, decision.device._pair, request.writable)
    if 0 in decision.shape:
        return make_copy(x, reading, decision)

    auditing.permit(decision)
    if decision.causes & ~decision.asked & BIT["dtype"]:
        _warn_of_narrowing(decision)
    carries_gradient = decision.dtype.code not in (dtypes.INT, dtypes.UINT, dtypes.BOOL)
    if at_home and carries_gradient and framework.convert and _is_in_graph(x, framework):
        if may_overflow(source.dtype, decision.dtype):  # which the framework would not report
            copier(x, reading, decision)
        result = framework.convert(x, decision.dtype, decision.device)  # stays in its graph
    else:
        result = copier(x, reading, decision)
    if auditing.is_open():
        subject = f"{path} {decision.subject}".lstrip()
        auditing.record(decision.reasons, decision.nbytes, subject, framework.name)
    return result
