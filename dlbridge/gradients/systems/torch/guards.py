"""Running a PyTorch function, which may write to its arguments, draw random numbers, update
buffers and use parameters of its own, as if it did none of that twice or to the caller's memory."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from dlbridge import dtypes
from dlbridge._capsule import to
from dlbridge.gradients import shapes, sharing
from dlbridge.gradients.errors import GradientError
from dlbridge.gradients.imports import is_imported
from dlbridge.gradients.programs import Outputs
from dlbridge.gradients.systems.self_tests import alone
from dlbridge.gradients.systems.torch import private
from dlbridge.gradients.systems.torch.private import in_transform

if TYPE_CHECKING:
    from dlbridge.gradients.signatures import Signature

Arrays = Sequence[Any]

_CPU_BYTES = torch.get_rng_state().numel()
_CUDA_BYTES = 16 if torch.version.cuda or torch.version.hip else 0  # a seed and an offset
STATE_SPEC = shapes.Spec((_CPU_BYTES + _CUDA_BYTES,), dtypes.BY_NAME["uint8"])
_NO_STATE = alone(lambda: torch.zeros(STATE_SPEC.shape, dtype=torch.uint8, device="cpu"))
"""Stands for a run that drew no random numbers."""

_unwrap = torch.func.debug_unwrap


# XLA runs callbacks side by side, and PyTorch's generator is global, so functions take turns.


class _Turn(threading.local):
    lock = threading.Lock()
    held = False

    def __enter__(self) -> None:
        self.lock.acquire()
        self.held = True

    def __exit__(self, *error: object) -> None:
        self.held = False
        self.lock.release()


_turn = _Turn()


def _turn_taken() -> AbstractContextManager[None]:
    return nullcontext() if _turn.held else _turn


def turn_given_up() -> AbstractContextManager[None]:
    """Around a call to another framework, which may call PyTorch back from another thread."""
    return _pause() if _turn.held else nullcontext()


@contextmanager
def _pause() -> Iterator[None]:
    _turn.__exit__()
    try:
        yield
    finally:
        _turn.__enter__()


class _Uncompiled:
    """Sets `torch.compile` aside. Compiled code has first derivatives in reverse mode only, and
    Dynamo gives up for good on a function that it first meets under a dispatch mode.

    The stance is one for all threads, so the first to come sets it and the last puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users and is_imported("torch._dynamo"):
                with suppress(RuntimeError):  # refused inside compiled code
                    self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


uncompiled = _Uncompiled()


# Random numbers.


def _random_state() -> Any:
    state = torch.default_generator.get_state()
    if not _CUDA_BYTES:
        return state
    on_cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else _NO_STATE[_CPU_BYTES:]
    return torch.cat([state, on_cuda])


def _set_random_state(state: Any) -> None:
    state = state.to("cpu", copy=True)  # a generator ignores a view's offset
    torch.default_generator.set_state(state[:_CPU_BYTES])
    if _CUDA_BYTES and state[_CPU_BYTES:].any():
        torch.cuda.set_rng_state(state[_CPU_BYTES:].clone())


# Buffers.


class Buffers:
    """Undoes what this thread's modules do to their buffers while in training mode, and any
    change to the running statistics that the function is known to use."""

    def __init__(self, signature: Signature) -> None:
        self._notes = signature.notes
        self._statistics: dict[int, tuple[Any, Any]] = {}

    def __enter__(self) -> Buffers:
        self._saved: dict[Any, list[tuple[str, Any, Any]]] = {}
        self._thread = threading.get_ident()
        self._hook = register_module_forward_pre_hook(self._save)
        for x in list(self._notes["statistics"].values()) if "statistics" in self._notes else ():
            self.add_statistic(x)
        return self

    def add_statistic(self, x: Any) -> None:
        if id(x) not in self._statistics:
            self._notes.setdefault("statistics", weakref.WeakValueDictionary())[id(x)] = x
            self._statistics[id(x)] = x, _snapshot(x)

    def _save(self, module: Any, args: Any) -> None:
        if not module.training or module in self._saved or self._thread != threading.get_ident():
            return
        self._saved[module] = [
            (name, buffer, _snapshot(buffer))
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if not torch.nn.parameter.is_lazy(buffer)
        ]

    def accept(self) -> None:
        self._saved.clear()
        self._statistics.clear()

    def __exit__(self, *error: object) -> None:
        self._hook.remove()
        for x, old in self._statistics.values():
            _restore(x, old)
        for module, buffers in self._saved.items():
            for name, buffer, old in buffers:
                if getattr(module, name, None) is not buffer:
                    setattr(module, name, buffer)
                _restore(buffer, old)


def _snapshot(x: Any) -> Any:
    with private.outside_transforms():
        return _unwrap(x).detach().clone()


def _restore(x: Any, old: Any) -> None:
    with private.outside_transforms():
        if x.shape == old.shape and not torch.equal(_unwrap(x), old):
            _unwrap(x).data.copy_(old)  # .data: a graph may have saved this version


def is_state(results: list[Any], index: int) -> bool:
    """Whether a result is, or views, a tensor that lives on and may be updated: a parameter."""
    if results[index]._base is None:
        return sharing.is_held(results, index)
    return sharing.is_held([results[index]._base], 0, by=1)


def own_copy(x: Any) -> Any:
    sharing.note_copy("requested", shapes.spec_of(x), "torch")
    return x.clone()


# Writes to the arguments.


class _WouldWriteError(BaseException):
    """Not an Exception, so that the function cannot catch it by accident."""


def _address(x: Any) -> int:
    try:
        return int(_unwrap(x).untyped_storage().data_ptr())
    except (RuntimeError, NotImplementedError):  # a tensor with no plain memory
        return 0


class _Watch(private.DispatchMode):  # type: ignore[misc]
    """Stops a write to the operands before it happens, and notes which memory is new. Too slow
    for more than the first run."""

    supports_higher_order_operators = True

    def __init__(self, operands: Arrays, buffers: Buffers) -> None:
        super().__init__()
        self.buffers = buffers
        self.addresses = set(map(_address, operands)) - {0}
        self.new: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first op imports the whole compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, parameter in enumerate(op._schema.arguments if hasattr(op, "_schema") else ()):
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            if parameter.name in ("running_mean", "running_var") and value is not None:
                # Batch norm updates these, though its schema does not say so.
                if _address(value) in self.addresses:
                    raise _WouldWriteError
                self.buffers.add_statistic(value)
            elif _is_written(parameter) and _addresses([value]) & self.addresses:
                raise _WouldWriteError
        result = op(*args, **kwargs)
        self.new |= _addresses([result]) - _addresses([*args, *kwargs.values()])
        return result

    def older(self, results: Arrays) -> list[int]:
        """The results on memory that is neither new nor an operand, as `weight.detach()` is."""
        known = {0, *self.new, *self.addresses}
        return [index for index, y in enumerate(results) if _address(y) not in known]


def _is_written(parameter: Any) -> bool:
    return parameter.alias_info is not None and parameter.alias_info.is_write


def _addresses(values: Sequence[Any]) -> set[int]:
    flat = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return {_address(x) for x in flat if isinstance(x, torch.Tensor)}


def _is_refused_write(error: BaseException) -> bool:
    return isinstance(error, _WouldWriteError) or (
        isinstance(error, RuntimeError) and "leaf Variable that requires grad" in str(error)
    )


def _invoke(signature: Signature, constants: Arrays, operands: Arrays, lasts: bool) -> Outputs:
    """Gives the function the caller's own memory, unless it is known to write to it."""
    function = signature.options.function
    key = "writes", getattr(getattr(function, "module", function), "training", None) is True
    writes = signature.notes.get(key)
    if writes:
        for x in operands:
            sharing.note_copy("read_only", shapes.spec_of(x), "torch")
        return signature.invoke(constants, [x.clone() for x in operands])

    if writes is None:
        private.require_watching()
    versions = [x._version for x in operands]
    try:
        if writes is None:
            outputs = _invoke_watched(signature, constants, operands, lasts)
        else:
            outputs = signature.invoke(constants, operands)
    except (_WouldWriteError, RuntimeError) as error:
        if not _is_refused_write(error):
            raise
    else:
        signature.notes[key] = versions != [x._version for x in operands]
        if not signature.notes[key]:
            return outputs
        raise GradientError(
            f"{signature.title} wrote to an argument, which it did not do in its first call, so "
            "the caller's array has been changed. Clone the argument before writing to it."
        )
    signature.notes[key] = True
    return _invoke(signature, constants, operands, lasts)


def _invoke_watched(
    signature: Signature, constants: Arrays, operands: Arrays, lasts: bool
) -> Outputs:
    state = None if in_transform() else _random_state()
    try:
        with uncompiled, Buffers(signature) as buffers, _Watch(operands, buffers) as watch:
            outputs = signature.invoke(constants, operands)
            if lasts:
                buffers.accept()
    except BaseException:
        if state is not None:
            _set_random_state(state)
        raise
    signature.notes["older"] = watch.older(outputs[0])
    return outputs


# Captured parameters.


def nodes(outputs: Arrays, boundary: Arrays = ()) -> Iterator[Any]:
    """The autograd graph behind `outputs`, as far as the tensors in `boundary`."""
    seen = {None, *[x.grad_fn for x in boundary]}
    waiting = [x.grad_fn for x in outputs]
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            yield node
            waiting.extend(parent for parent, _ in node.next_functions)


def _invoke_checked(
    signature: Signature, constants: Arrays, operands: Arrays, lasts: bool
) -> Outputs:
    """With gradients on if the caller has any: the function may take some of its own, such as
    the forces from an energy."""
    enabled = torch.is_grad_enabled()
    private.set_grad_enabled(enabled or signature.differentiable)
    try:
        outputs, structure = _invoke(signature, constants, operands, lasts)
    finally:
        private.set_grad_enabled(enabled)
    if signature.warns and not signature.notes.get("checked"):
        _look_for_parameters(signature, operands, outputs)
    for index in signature.notes.get("older", ()):
        if index < len(outputs):
            outputs[index] = own_copy(outputs[index])
    return outputs, structure


def _look_for_parameters(signature: Signature, operands: Arrays, outputs: Arrays) -> None:
    own = [_unwrap(x) for x in operands]
    graph = nodes([_unwrap(y) for y in outputs], own)
    leaves = [node.variable for node in graph if hasattr(node, "variable")]
    signature.warn_of_captured(
        [leaf for leaf in leaves if not any(leaf is x for x in own)],
        "To train a module, use dl.as_function. To keep it fixed, call .requires_grad_(False)",
    )
    signature.notes["checked"] = True


def first_run(signature: Signature, constants: Arrays, operands: Arrays) -> Outputs:
    """The results, and then the random state to run it again from."""
    with _turn_taken():
        if in_transform():  # our torch.vmap, which refuses random numbers
            outputs, structure = _invoke_checked(signature, constants, operands, lasts=True)
            return [*outputs, _NO_STATE], structure
        state = _random_state()
        outputs, structure = _invoke_checked(signature, constants, operands, lasts=True)
        return [*outputs, _NO_STATE if _is_same(state, _random_state()) else state], structure


def rerun(signature: Signature, constants: Arrays, operands: Arrays, state: Any) -> Outputs:
    """A run that leaves the generator and the buffers as they were. `state` is None for a trial."""
    with _turn_taken(), Buffers(signature):
        if in_transform() or (state is not None and _is_same(state, _NO_STATE)):
            return _invoke_checked(signature, constants, operands, lasts=False)
        if state is not None and signature.state_refusal:
            raise signature.state_refusal()
        current = _random_state()
        try:
            if state is not None:
                _set_random_state(state)
            return _invoke_checked(signature, constants, operands, lasts=False)
        finally:
            _set_random_state(current)


def _is_same(state: Any, other: Any) -> bool:
    """Several times quicker than `torch.equal`, which takes bytes one by one."""
    return bool(to(state, "numpy").tobytes() == to(other, "numpy").tobytes())
