"""A wrapped function as a flat program over arrays, and the programs derived from it.

A caller never differentiates the callee's code. Its rule for a program is a call of another
program, that program's vjp, jvp or batched form, so derivatives of any order come by recursion.

A *forward* program runs the user's function for the first time. It gives the results, and then
the callee's random state if it has one. Every derivative is a *replay*: it runs the function
again from that state. A replay takes the forward program's operands and all its outputs, and
gives as its last output whether the results came out differently this time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from dlbridge.gradients import sharing
from dlbridge.gradients.errors import GradientError, NoDerivativeError
from dlbridge.gradients.shapes import Spec
from dlbridge.gradients.trees import Structure

if TYPE_CHECKING:
    from dlbridge.gradients.signatures import Signature
    from dlbridge.gradients.systems.base import Pullback

Places = tuple[int, ...]
"""Positions among a program's operands (`wrt`) or its outputs (`of`)."""

Outputs = tuple[list[Any], Any]
"""Arrays, and from a forward program the structure of the results."""


def pick(values: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [values[place] for place in places]


def place(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """`others`, with `values` put at `places`."""
    merged = list(others)
    for index, value in zip(places, values, strict=True):
        merged[index] = value
    return merged


class Program:
    """A function of the callee's arrays. What is derived from it is kept, and compiled once."""

    is_forward = False

    def __init__(self, signature: Signature, obstacle: str | None = None) -> None:
        self.signature, self.callee = signature, signature.callee
        self.obstacle = obstacle
        """Why it cannot be run, if so. Some programs are made only to be transposed."""
        self.notes: dict[Any, Any] = {}
        """For the callee: what it has compiled or learnt."""
        self._derived: dict[Any, Program] = {}

    def evaluate(self, constants: Sequence[Any], *operands: Any) -> Outputs:
        raise NotImplementedError

    def specs(self, constants: Sequence[Any], operands: Sequence[Spec]) -> list[Spec]:
        """Of the outputs that a caller gets."""
        raise NotImplementedError

    @property
    def replay(self) -> Program:
        return self

    def derive(self, kind: Callable[..., Program], *arguments: Any) -> Program:
        key = kind, arguments
        return self._derived.get(key) or self._derived.setdefault(key, kind(self, *arguments))


class Forward(Program):
    is_forward = True

    def evaluate(self, constants: Sequence[Any], *operands: Any) -> Outputs:
        return self.callee.first_run(self.signature, constants, operands)

    def specs(self, constants: Sequence[Any], operands: Sequence[Spec]) -> list[Spec]:
        return [*self.signature.describe(constants, operands)[0], *self.callee.state_specs]

    @cached_property
    def replay(self) -> Program:
        return Replay(self.signature)


class Replay(Program):
    def evaluate(self, constants: Sequence[Any], *operands: Any) -> Outputs:
        signature, callee = self.signature, self.callee
        count, end = signature.operand_count, len(operands) - len(callee.state_specs)
        results = callee.rerun(signature, constants, operands[:count], operands[end:])
        earlier = operands[count:end]
        if [tuple(x.shape) for x in results] != [tuple(x.shape) for x in earlier]:
            raise signature.drift_error()
        pairs = zip(results, earlier, strict=True) if signature.options.verify else ()
        return [*results, callee.any_drifted(pairs)], None

    def specs(self, constants: Sequence[Any], operands: Sequence[Spec]) -> list[Spec]:
        end = len(operands) - len(self.callee.state_specs)
        return list(operands[self.signature.operand_count : end])


class Derivative(Program):
    """Takes its parent's operands, and then one array for each of `wrt` or of `of`."""

    def __init__(self, parent: Program, wrt: Places, of: Places) -> None:
        super().__init__(parent.signature, parent.obstacle or parent.callee.obstacle(self, parent))
        self.parent, self.wrt, self.of = parent, wrt, of


class Vjp(Derivative):
    """From cotangents of the outputs `of` to those of the operands `wrt`.

    For complex numbers it is the adjoint, as in PyTorch and TensorFlow.
    """

    def evaluate(self, constants: Sequence[Any], *operands: Any) -> Outputs:
        count = len(operands) - len(self.of)
        return self.callee.vjp(self, constants, operands[:count], operands[count:]), None

    def specs(self, constants: Sequence[Any], operands: Sequence[Spec]) -> list[Spec]:
        return pick(operands, self.wrt)


class Jvp(Derivative):
    """From tangents of the operands `wrt` to those of the outputs `of`."""

    def evaluate(self, constants: Sequence[Any], *operands: Any) -> Outputs:
        count = len(operands) - len(self.wrt)
        function = partial(self.parent.evaluate, constants)
        return self.callee.jvp(
            function, operands[:count], self.wrt, self.of, operands[count:]
        ), None

    def specs(self, constants: Sequence[Any], operands: Sequence[Spec]) -> list[Spec]:
        return pick(self.parent.specs(constants, operands[: -len(self.wrt)]), self.of)


class Batched(Program):
    """Maps over the first axis of every operand but those in `shared`, and of every output."""

    def __init__(self, parent: Program, shared: Places) -> None:
        super().__init__(parent.signature, parent.obstacle)
        self.parent, self.shared, self.is_forward = parent, shared, parent.is_forward

    def mapped(self, operands: Sequence[Any]) -> Places:
        return tuple(index for index in range(len(operands)) if index not in self.shared)

    def evaluate(self, constants: Sequence[Any], *operands: Any) -> Outputs:
        function = partial(self.parent.evaluate, constants)
        return self.callee.vmap(self, function, operands, self.mapped(operands))

    def specs(self, constants: Sequence[Any], operands: Sequence[Spec]) -> list[Spec]:
        mapped = self.mapped(operands)
        size = operands[mapped[0]].shape[0]
        rows = [spec._replace(shape=spec.shape[1:]) for spec in pick(operands, mapped)]
        specs = self.parent.specs(constants, place(rows, mapped, operands))
        return [spec._replace(shape=(size, *spec.shape)) for spec in specs]

    @property
    def replay(self) -> Program:
        return self.parent.replay.derive(Batched, self.shared)


class RunInfo:
    """The output structure and the saved backward function. Empty while tracing."""

    __slots__ = ("pullback", "structure", "wrt")

    def __init__(self, wrt: Places = ()) -> None:
        self.wrt = wrt
        """The operands for which to keep a pullback, which spares the first gradient a replay."""
        self.structure: Structure | None = None
        self.pullback: Pullback | None = None


class Call:
    """A program with the arrays that reach the callee without passing through the caller."""

    __slots__ = ("__weakref__", "constants", "program")

    def __init__(self, program: Program, constants: Sequence[Any]) -> None:
        self.program, self.constants = program, constants

    def __repr__(self) -> str:
        return f"{type(self.program).__name__}({self.program.signature.title})"

    def residuals(self, operands: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The first operands of a derivative. No gradient is to flow through `outputs`."""
        return [*operands, *outputs] if self.program.is_forward else list(operands)

    def vjp(self, wrt: Places, of: Places) -> Call:
        return Call(self.program.replay.derive(Vjp, wrt, of), self.constants)

    def jvp(self, wrt: Places, of: Places) -> Call:
        return Call(self.program.replay.derive(Jvp, wrt, of), self.constants)

    def batched(self, shared: Places) -> Call:
        return Call(self.program.derive(Batched, shared), self.constants)

    def specs(self, operands: Sequence[Spec]) -> list[Spec]:
        return self.program.specs(self.constants, operands)

    def check(self) -> None:
        if self.program.obstacle:
            raise NoDerivativeError(
                f"cannot differentiate {self.program.signature.title}: {self.program.obstacle}."
            )

    def run(self, operands: Sequence[Any], run_info: RunInfo) -> list[Any]:
        """The callee's outputs, for operands of any framework that no autodiff is following."""
        self.check()
        program, callee = self.program, self.program.callee
        with callee.scope(operands):
            received = [callee.receive(x) for x in operands]
            if run_info.wrt and program.is_forward:
                outputs, run_info.structure, run_info.pullback = callee.keep(
                    program, self.constants, received, run_info.wrt
                )
            else:
                outputs, run_info.structure = callee.run(program, self.constants, received)
                if not program.is_forward and callee.is_set(outputs.pop()):
                    raise program.signature.drift_error()
            return sharing.sent_home(outputs, operands[0], received[0])

    def run_traced(self, operands: Sequence[Any], expected: Sequence[Spec]) -> list[Any]:
        """As `run`, for a caller that has been told what the outputs will be."""
        run_info = RunInfo()
        outputs = self.run(operands, run_info)
        self.program.signature.check_results(outputs, run_info.structure, expected)
        return outputs

    def pull(self, pullback: Pullback, of: Places, cotangents: Sequence[Any]) -> list[Any]:
        """Runs a pullback that `run` has kept."""
        callee = self.program.callee
        with callee.scope(pullback.operands):
            received = [callee.receive(x) for x in cotangents]
            return sharing.sent_home(pullback.apply(of, received), cotangents[0], received[0])


def overwritten_error(call: Call, what: str) -> GradientError:
    return GradientError(
        f"{what} of {call.program.signature.title} was modified by an inplace operation, and the "
        "gradient needs its old values, whose memory it shared. Change a copy of it instead."
    )
