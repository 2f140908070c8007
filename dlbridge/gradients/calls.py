"""One call of a program: the way to the callee's arrays and device, and back."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from dlbridge.bridge import auditing
from dlbridge.devices import Device, parse_device
from dlbridge.gradients import sharing
from dlbridge.gradients.errors import GradientError, NoDerivativeError
from dlbridge.gradients.programs import Batched, Jvp, Places, Program, Vjp, pick
from dlbridge.gradients.shapes import Spec
from dlbridge.streams import current_device
from dlbridge.tree import Structure

if TYPE_CHECKING:
    from dlbridge.gradients.systems.base import Pullback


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

    __slots__ = ("__weakref__", "constants", "is_shared", "program", "settings")

    def __init__(self, program: Program, constants: Sequence[Any], settings: Any = None) -> None:
        self.program, self.constants = program, constants
        self.settings = settings
        """The callee's, at the time that a forward call was traced."""
        self.is_shared = False
        """Whether one run serves all rows of a batch, since no operand is mapped."""

    def __repr__(self) -> str:
        return f"{type(self.program).__name__}({self.program.signature.title})"

    @property
    def may_draw(self) -> bool:
        """Whether two runs on the same operands may differ, as far as a trace has shown."""
        signature = self.program.signature
        is_unknown = signature.options.outputs is not None or not signature.callee.sees_draws
        return self.program.is_forward and (signature.draws or is_unknown)

    def residuals(self, operands: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The first operands of a derivative. No gradient is to flow through `outputs`."""
        return [*operands, *outputs] if self.program.is_forward else list(operands)

    def vjp(self, wrt: Places, of: Places) -> Call:
        return Call(self.program.replay.derive(Vjp, wrt, of), self.constants)

    def jvp(self, wrt: Places, of: Places) -> Call:
        return Call(self.program.replay.derive(Jvp, wrt, of), self.constants)

    def batched(self, shared: Places) -> Call:
        return Call(self.program.derive(Batched, shared), self.constants, self.settings)

    def specs(self, operands: Sequence[Spec]) -> list[Spec]:
        program, callee = self.program, self.program.callee
        places = [spec.device for spec in operands if spec.device != "cpu"]
        device = parse_device(places[0], current_device()) if places else None
        with self._as_traced(), self._on(device):
            constants = self.constants if device is None else self._constants_on(device)
            specs = program.specs(constants, operands)
        if self.settings is None and program.is_forward:
            self.settings = callee.settings(program.signature)
        return specs

    def _as_traced(self) -> AbstractContextManager[Any]:
        settings = self.settings
        return nullcontext() if settings is None else self.program.callee.as_traced(settings)

    def check(self) -> None:
        if self.program.obstacle:
            raise NoDerivativeError(
                f"cannot differentiate {self.program.signature.title}: {self.program.obstacle}."
            )

    def run(self, operands: Sequence[Any], run_info: RunInfo) -> list[Any]:
        """The callee's outputs, for operands of any framework that no autodiff is following."""
        self.check()
        program, callee = self.program, self.program.callee
        operands = sharing.as_tensors(operands)
        homes = [x.device for x in operands]
        home = sharing.home_of(homes)
        device = None if home.type == "cpu" else home
        with callee.scope(operands), self._on(device):
            received = [callee.receive(x) for x in operands]
            constants = self.constants
            if device is not None:
                constants = self._constants_on(sharing.home_of([*map(sharing.device_of, received)]))
            if run_info.wrt and program.is_forward:
                outputs, run_info.structure, pullback = callee.keep(
                    program, constants, received, run_info.wrt
                )
                run_info.pullback = pullback._replace(
                    homes=pick(homes, run_info.wrt),
                    device=device,
                    stream=None if device is None else callee.current_stream(device),
                )
            else:
                outputs, run_info.structure = callee.run(program, constants, received)
                if not program.is_forward and callee.is_set(outputs.pop()):
                    raise program.signature.drift_error()
            self.warn_if_shared()
            if (wrt := program.gradients_of) is not None:
                return list(map(sharing.sent_home, outputs, pick(homes, wrt)))
            count = self.result_count(outputs)
            results = [sharing.sent_home(y, home) for y in outputs[:count]]
            with auditing.paused() if device else nullcontext():  # the state is not the user's data
                return results + [sharing.sent_home(y, home) for y in outputs[count:]]

    def result_count(self, outputs: Sequence[Any]) -> int:
        """How many of them come before the callee's state."""
        return len(outputs) - self.program.is_forward * len(self.program.callee.state_specs)

    def _on(self, device: Device | None) -> AbstractContextManager[Any]:
        return nullcontext() if device is None else self.program.callee.on_device(device)

    def _constants_on(self, device: Device) -> list[Any]:
        """Those that were converted join the operands. The callee's own stay where it put them."""
        callee, converted = self.program.callee, self.program.signature.converted
        return [
            callee.moved(x, device) if is_converted else x
            for x, is_converted in zip(self.constants, converted, strict=True)
        ]

    def run_traced(
        self, operands: Sequence[Any], expected: Sequence[Spec], run_info: RunInfo | None = None
    ) -> list[Any]:
        """As `run`, for a caller that has been told what the outputs will be."""
        signature, run_info = self.program.signature, run_info or RunInfo()
        if self.settings is not None:
            signature.callee.check_settings(signature, self.settings)
        with self._as_traced():
            outputs = self.run(operands, run_info)
        signature.check_results(outputs, run_info.structure, expected)
        return outputs

    def pull(self, pullback: Pullback, of: Places, cotangents: Sequence[Any]) -> list[Any]:
        """Runs a pullback that `run` has kept."""
        callee = self.program.callee
        stream = pullback.stream or nullcontext()
        with callee.scope(pullback.operands), self._on(pullback.device), stream:
            received = [callee.receive(x) for x in cotangents]
            self.program.signature.check_followed(of, received)
            return list(map(sharing.sent_home, pullback.apply(of, received), pullback.homes))

    def warn_if_shared(self) -> None:
        if self.is_shared and self.program.signature.draws:
            self.is_shared = False
            auditing.warn(
                f"{self.program.signature.title} draws random numbers, and none of its arguments "
                "is mapped, so every row of this vmap gets the same sample. To choose the samples, "
                "pass keys, as with dl.as_function(..., stateful=True)."
            )


def overwritten_error(call: Call, what: str) -> GradientError:
    return GradientError(
        f"{what} of {call.program.signature.title} was modified by an inplace operation, and the "
        "gradient needs its old values, whose memory it shared. Change a copy of it instead."
    )
