"""What a framework must provide to be called, and the parts that follow from the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import numpy as np

from dlbridge._capsule import to
from dlbridge.dtypes import DType
from dlbridge.gradients import shapes
from dlbridge.gradients.errors import NoDerivativeError, OutputError
from dlbridge.gradients.programs import Derivative, Outputs, Places, Program, Vjp, pick, place
from dlbridge.gradients.shapes import Description, Spec
from dlbridge.gradients.systems import array_framework

if TYPE_CHECKING:
    from dlbridge.gradients.signatures import Signature

Arrays = Sequence[Any]
Function = Callable[..., Outputs]

_UNKNOWN_SIZES = (2, 3)
"""Tried in turn for a size that the caller does not know."""


class Pullback(NamedTuple):
    """The backward pass of one run. It can be applied any number of times."""

    apply: Callable[[Places, Arrays], list[Any]]
    """From the cotangents of some outputs to a gradient for each operand that was followed."""
    operands: Arrays
    reads: Callable[[int], bool] = lambda index: True
    """Whether it may read the memory of this output."""


Recorded = tuple[list[Any], Any, Pullback]


@cache
def _tolerances(dtype: DType) -> tuple[float, float]:
    """How far a replay may stray, as a share of the largest value and absolutely."""
    eps = float(ml_dtypes.finfo(dtype.dtype).eps)
    return min(max(1000 * eps, 1e-9), max(4 * eps, 0.01)), min(10 * eps, 1e-5)


class Callee:
    """Runs programs in one framework. Arrays here are that framework's own."""

    name: str
    xp: Any
    """Its namespace, for `stack` and `zeros_like`."""
    state_specs: tuple[Spec, ...] = ()
    """The arrays that `first_run` adds to the results and `rerun` is given."""

    # Arrays.

    def receive(self, x: Any) -> Any:
        return to(x, self.name)

    def constant(self, x: Any) -> Any:
        """An argument that is not the caller's. Nothing would notice a later write, so copy it."""
        if array_framework(x) == self.name or isinstance(x, np.generic):
            return x
        return to(x, self.name, copy=True)

    def follows(self, x: Any) -> bool:
        """Whether its autodiff or its tracing is following this array."""
        raise NotImplementedError

    def is_result(self, x: Any) -> object:
        return array_framework(x)

    def adopt(self, results: list[Any]) -> list[Any]:
        """A function's results as plain arrays of this framework. It may reuse the list."""
        return [x if array_framework(x) == self.name else to(x, self.name) for x in results]

    def cast(self, x: Any, like: Any) -> Any:
        raise NotImplementedError

    def peak(self, x: Any) -> Any:
        """The largest magnitude, as a scalar array."""
        return self.xp.max(abs(x))

    def flag(self) -> Any:
        """A boolean scalar that is false."""
        return self.xp.asarray(False)

    def is_set(self, flags: Any) -> bool:
        return bool(self.xp.any(flags))

    def any_drifted(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        """A flag for whether any new result differs from its old one by more than rounding."""
        flag = self.flag()
        for new, old in pairs:
            spec = shapes.spec_of(old)
            if shapes.is_inexact(spec.dtype) and 0 not in spec.shape:
                relative, absolute = _tolerances(spec.dtype)
                new, old = self.finite(self.cast(new, old)), self.finite(old)
                flag = flag | (self.peak(new - old) > relative * self.peak(old) + absolute)
        return flag

    def finite(self, x: Any) -> Any:
        """With zeros for infinities and NaNs, one of which would hide every other difference."""
        return self.xp.where(abs(x) < float("inf"), x, self.xp.zeros_like(x))

    # Running.

    def scope(self, operands: Arrays) -> AbstractContextManager[Any]:
        """Around all work on these operands, which may still be another framework's."""
        return nullcontext()

    def first_run(self, signature: Signature, constants: Arrays, operands: Arrays) -> Outputs:
        return signature.invoke(constants, operands)

    def rerun(
        self, signature: Signature, constants: Arrays, operands: Arrays, state: Arrays
    ) -> list[Any]:
        """The results of `first_run` again, leaving no trace in the framework's own state."""
        return signature.invoke(constants, operands)[0]

    def run(self, program: Program, constants: Arrays, operands: Arrays) -> Outputs:
        return program.evaluate(constants, *operands)

    def keep(self, program: Program, constants: Arrays, operands: Arrays, wrt: Places) -> Recorded:
        """As `run`, with a pullback."""
        return self.record(partial(program.evaluate, constants), operands, wrt)

    # Transforms. Each must work inside any other.

    def obstacle(self, derivative: Derivative, parent: Program) -> str | None:
        """Why it has no such derivative."""
        return None

    def record(self, function: Function, operands: Arrays, wrt: Places) -> Recorded:
        raise NotImplementedError

    def vjp(
        self, program: Vjp, constants: Arrays, operands: Arrays, cotangents: Arrays
    ) -> list[Any]:
        """The gradients, and then the replay's flag."""
        function = partial(program.parent.evaluate, constants)
        outputs, _, pullback = self.record(function, operands, program.wrt)
        return [*pullback.apply(program.of, cotangents), outputs[-1]]

    def jvp(
        self, function: Function, operands: Arrays, wrt: Places, of: Places, tangents: Arrays
    ) -> list[Any]:
        """The tangents, and then the replay's flag. A pullback is linear, so its own pullback
        is the pushforward."""
        outputs, _, pullback = self.record(function, operands, wrt)
        zeros = [self.xp.zeros_like(x) for x in pick(outputs, of)]
        _, _, pushforward = self.record(
            lambda *cotangents: (pullback.apply(of, cotangents), None), zeros, tuple(range(len(of)))
        )
        return [*pushforward.apply(tuple(range(len(wrt))), tangents), outputs[-1]]

    def vmap(
        self, program: Program, function: Function, operands: Arrays, mapped: Places
    ) -> Outputs:
        batches = pick(operands, mapped)
        rows = [
            function(*place([x[index, ...] for x in batches], mapped, operands))
            for index in range(batches[0].shape[0])
        ]
        title = program.signature.title
        if not rows:
            raise NoDerivativeError(
                f"cannot map {title} over an empty batch: {self.name} runs it row by row. Leave "
                "out the call when there are no rows."
            )
        forms = [(structure, [tuple(x.shape) for x in arrays]) for arrays, structure in rows]
        if any(form != forms[0] for form in forms):
            raise OutputError(
                f"cannot map {title} over a batch: its results differ from row to row in a shape, "
                "or in a value that is no array. Return arrays of a fixed shape."
            )
        columns = zip(*[arrays for arrays, _ in rows], strict=True)
        return [self.xp.stack(list(column)) for column in columns], rows[0][1]

    # Shapes.

    def describe(
        self, signature: Signature, constants: Arrays, operands: Sequence[Spec]
    ) -> Description:
        """The results for operands whose sizes may be unknown or symbolic."""
        specs, structure = self.probe(
            signature, constants, shapes.fixed(operands, _UNKNOWN_SIZES[0])
        )
        if any(size is None for spec in operands for size in spec.shape):
            others, _ = self.probe(signature, constants, shapes.fixed(operands, _UNKNOWN_SIZES[1]))
            specs = list(map(shapes.common, specs, others))
        return specs, structure

    def probe(
        self, signature: Signature, constants: Arrays, operands: Sequence[Spec]
    ) -> Description:
        """The results for operands of known sizes, by a run on made-up values."""
        with self.scope(operands), np.errstate(all="ignore"):
            examples = [shapes.example(spec, self.name) for spec in operands]
            results, structure = self.trial_run(signature, constants, examples)
        return [shapes.spec_of(x) for x in results], structure

    def trial_run(self, signature: Signature, constants: Arrays, operands: Arrays) -> Outputs:
        """A run that leaves no trace in the framework's own state."""
        return signature.invoke(constants, operands)
