"""Reverse mode."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dlbridge._capsule import Tensor, serial_of
from dlbridge.autodiff import recording
from dlbridge.autodiff.backprop import Seed, VectorSpace, backpropagate
from dlbridge.autodiff.saved import WriteLog, clock
from dlbridge.devices import Device
from dlbridge.eager import scope, trees
from dlbridge.eager.dispatch import Op, proceed
from dlbridge.eager.errors import GradientError, describe
from dlbridge.eager.specs import INEXACT, Spec, spec_of
from dlbridge.ops._derivatives import CONSTANT, UNDEFINED, zeros
from dlbridge.ops._variables import Variable

if TYPE_CHECKING:
    from typing_extensions import Self

TENSORS = VectorSpace(zeros=zeros, ones=lambda spec: zeros(spec, 1), add=operator.add)

# Dead steps are looked for once the results since the last time outweigh all the steps there are,
# with this many bytes to a step. That keeps the total work linear.
_STEP_BYTES = 4096
_FIRST_PRUNING = 256 * _STEP_BYTES


class _Step:
    """One op on a tape. Of a tensor that the derivative does not read, it keeps only the Spec."""

    __slots__ = (
        "inputs",
        "log",
        "made",
        "op",
        "operands",
        "outputs",
        "params",
        "result",
        "spaces",
        "time",
    )

    op: Op
    params: dict[str, Any]
    operands: list[Any]
    result: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    spaces: tuple[Any, ...]
    log: WriteLog
    time: int
    made: weakref.ref[Tensor] | None
    """Its result, if it has just one."""

    def release_result(self) -> bool:
        """Frees the result if nothing else holds it, and says whether that was so."""
        if self.made is None:
            return False
        if isinstance(self.result, Tensor):
            self.result = None
            self.result = self.made()
        return self.made() is None

    def pull_back(self, cotangents: list[Any], wanted: tuple[bool, ...]) -> Sequence[Any]:
        op, derivative, several = self.op, self.op._derivative, type(self.result) is tuple
        if derivative is UNDEFINED or not derivative.has_vjp:
            raise recording.no_derivative(op, "derivative" if derivative is UNDEFINED else "vjp")
        if self.log.last > self.time:
            self._check_saved(*self.operands, *(self.result if several else [self.result]))
        g = tuple(cotangents) if several else cotangents[0]
        parts = derivative.vjp(g, self.result, self.operands, self.params, wanted)
        if not derivative.trusted:
            parts = self._checked(parts, wanted)
        gradients: list[Any] = [None] * len(wanted)
        for i, part in enumerate(parts):
            if part is not None and wanted[i]:
                x = self.operands[i]
                fits = part.dtype is x.dtype and part.shape == x.shape
                gradients[i] = part if fits else recording.as_gradient(part, x)
        return gradients

    def _check_saved(self, *saved: Any) -> None:
        for x in saved:
            if self.log.changed(x, self.time):
                raise GradientError(
                    f"the gradient of {self.op.name} needs {describe(x)} as it was, and it has "
                    "been written to since. Write after taking the gradient, or to a copy."
                )

    def _checked(self, parts: Sequence[Any], wanted: tuple[bool, ...]) -> list[Any]:
        if len(parts) != len(wanted):
            raise GradientError(
                f"the vjp rule of {self.op.name} gave {len(parts)} gradients for {len(wanted)} "
                "operands. Give a tuple with one for each, and None for one that has none."
            )
        return [
            recording.checked(part, x, self.op, "vjp") if want and part is not None else None
            for part, x, want in zip(parts, self.operands, wanted, strict=True)
        ]


class _Tape(recording.Recorder):
    title = "GradientTape"
    rank = scope.REVERSE

    def __init__(self, persistent: bool, watch_variables: bool) -> None:
        self._persistent, self._watch_variables = persistent, watch_variables
        self._specs: dict[int, Spec] = {}
        self._steps: list[_Step] = []
        self._log: WriteLog | None = WriteLog()
        self._allowance = _FIRST_PRUNING
        self._lock = threading.RLock()  # asyncio.to_thread takes the scope to another thread

    def follow(self, x: Tensor) -> int:
        name = serial_of(x)
        self._specs[name] = spec_of(x)
        recording.mark(x)
        return name

    def _is_automatic(self, x: Any) -> bool:
        automatic = self._watch_variables and isinstance(x, Variable) and x.trainable
        return automatic and x.dtype.code in INEXACT

    def follows(self, x: Tensor) -> bool:
        recording = self.is_open and self._log is not None
        return recording and (serial_of(x) in self._specs or self._is_automatic(x))

    def intercept(
        self,
        op: Op,
        operands: tuple[Any, ...],
        params: dict[str, Any],
        device: Device,
        rest: scope.Chain,
    ) -> Any:
        if op._kind == "write":
            self.check_write(operands)
        result = proceed(op, operands, params, device, rest)
        if op._derivative is CONSTANT or not self.is_open or self._log is None:
            return result
        specs, inputs = self._specs, []
        for x in operands:
            name = serial_of(x)
            if name not in specs:
                name = self.follow(x) if type(x) is not Tensor and self._is_automatic(x) else 0
            inputs.append(name)
        if any(inputs):
            with self._lock:
                self._record(op, operands, params, result, tuple(inputs), self._log)
                if self._allowance < 0:
                    self._prune()
        return result

    def _prune(self) -> None:
        """Drops the steps whose results can no longer be a target, or on the way to one."""
        steps, kept, needed = self._steps, [], set[int]()
        while steps:
            step = steps.pop()
            if needed.isdisjoint(step.outputs) and step.release_result():
                del self._specs[step.outputs[0]]
            else:
                needed.update(step.inputs)
                kept.append(step)
        steps.extend(reversed(kept))
        self._allowance = _FIRST_PRUNING + len(steps) * _STEP_BYTES

    def close(self) -> None:
        super().close()
        if self._persistent:
            with self._lock:
                self._prune()

    def _record(
        self,
        op: Op,
        operands: tuple[Any, ...],
        params: dict[str, Any],
        result: Any,
        inputs: tuple[int, ...],
        log: WriteLog,
    ) -> None:
        step, specs, derivative = _Step(), self._specs, op._derivative
        outline: Any
        if type(result) is tuple:
            step.outputs = tuple(self.follow(y) if y.dtype.code in INEXACT else 0 for y in result)
            outline = step.spaces = tuple(map(spec_of, result))
            step.made = None
        else:
            outline = spec_of(result)
            if outline[1].code not in INEXACT:
                return
            name = serial_of(result)
            specs[name], step.outputs, step.spaces = outline, (name,), (outline,)
            step.made = weakref.ref(result)
            recording.mark(result)
            self._allowance -= _STEP_BYTES + (result.nbytes if type(result) is Tensor else 0)
        wanted = tuple(map(bool, inputs))
        saves = (
            (False,) * (len(wanted) + 1) if derivative is UNDEFINED else derivative.saves(wanted)
        )
        step.result = result if saves[0] else outline
        step.operands = kept = list(operands)
        for i, x in enumerate(operands):
            if not saves[i + 1] and isinstance(x, Tensor):
                kept[i] = specs[inputs[i]] if wanted[i] else spec_of(x)
        step.op, step.params, step.inputs = op, params, inputs
        step.log, step.time = log, next(clock)
        self._steps.append(step)

    def check_not_consumed(self) -> None:
        if self._log is None:
            raise GradientError(
                "this tape has given its gradient, and has freed its record. To ask more than "
                "once, make it with persistent=True."
            )

    def sweep(self, seeds: list[Seed], sources: list[Tensor]) -> list[Tensor | None]:
        names = list(map(serial_of, sources))
        pairs = zip(names, sources, strict=True)
        watched = {name for name, x in pairs if name in self._specs or self._is_automatic(x)}
        with self._lock:
            steps = self._steps.copy() if self._persistent else self._steps
            if not self._persistent:
                self._steps, self._specs, self._log = [], {}, None
        return list(map(backpropagate(steps, seeds, watched, TENSORS).get, names))


class GradientTape:
    """Records the ops of a `with` block on watched tensors, to differentiate them in reverse.

    persistent: allow more than one call of `gradient`. Otherwise the first one frees the record.
    watch_variables: watch every trainable Variable that the block uses.

    >>> x = dl.asarray([1.0, 2.0])
    >>> with dl.GradientTape() as tape:
    ...     tape.watch(x)
    ...     y = dl.ops.sum(x * x)
    >>> tape.gradient(y, x)
    Tensor([2., 4.], dtype=float64)
    """

    def __init__(self, persistent: bool = False, *, watch_variables: bool = True) -> None:
        self._recorder = _Tape(persistent, watch_variables)

    def __enter__(self) -> Self:
        self._recorder.check_not_consumed()
        self._recorder.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._recorder.close()

    def watch(self, tensors: Any) -> None:
        """Follows a tensor, or a container of them, from now on."""
        self._recorder.check_not_consumed()
        for x in trees.flatten(tensors)[0]:
            self._recorder.follow(recording.differentiable(x, "what a tape watches"))

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, *, unconnected: str = "none"
    ) -> Any:
        """The gradient of `target` by each of `sources`, nested as they are.

        target: a tensor, or a container of them. All its elements are summed.
        output_gradients: weights for that sum, nested like `target`.
        unconnected: "none" or "zero", for a source that the target does not depend on.
        """
        self._recorder.check_not_consumed()
        fills = recording.wants_zeros(unconnected)
        targets, nesting = trees.flatten(target)
        weights = trees.leaves_like(nesting, output_gradients, "output_gradients")
        seeds = [_seed(y, g) for y, g in zip(targets, weights, strict=True) if y is not None]
        leaves, structure = trees.flatten(sources)
        found = self._recorder.sweep(
            seeds, [recording.differentiable(x, "a source") for x in leaves]
        )
        gradients = recording.independent(found, [seed.cotangent for seed in seeds])
        if fills:
            gradients = [
                zeros(x) if g is None else g for g, x in zip(gradients, leaves, strict=True)
            ]
        return trees.unflatten(structure, gradients)


def _seed(y: Any, g: Any) -> Seed:
    y = recording.differentiable(y, "the target")
    cotangent = None if g is None else recording.given(g, y, "an output gradient")
    return Seed(serial_of(y), spec_of(y), cotangent)
