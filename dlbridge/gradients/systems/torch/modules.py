"""The modules that a PyTorch function calls: finding them, and holding their modes and buffers."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from dlbridge.gradients.systems.torch import private


def owner_of(function: Any) -> Any:
    """The module that a function is, is a method of, or was made from by `as_function`."""
    while isinstance(function, functools.partial):
        function = function.func
    candidates = function, getattr(function, "__self__", None), getattr(function, "module", None)
    return next((x for x in candidates if isinstance(x, torch.nn.Module)), None)


class CalledModules:
    """The modules that one function has been seen to call, with their submodules."""

    def __init__(self, function: Any) -> None:
        self.owner = owner_of(function)
        self._roots = [] if self.owner is None else [weakref.ref(self.owner)]

    def add(self, module: Any) -> None:
        self._roots = [*[root for root in self._roots if root() is not None], weakref.ref(module)]

    def roots(self) -> list[Any]:
        return [module for root in self._roots if (module := root()) is not None]

    def all(self) -> list[Any]:
        return list({id(x): x for root in self.roots() for x in root.modules()}.values())


def _in_this_thread(action: Callable[[Any], None]) -> Callable[..., None]:
    thread = threading.get_ident()

    def hook(module: Any, *rest: Any) -> None:
        if threading.get_ident() == thread:
            action(module)

    return hook


@contextmanager
def on_entry(action: Callable[[Any], None]) -> Iterator[None]:
    """Acts on each module that this thread is about to call."""
    with register_module_forward_pre_hook(_in_this_thread(action)):
        yield


@contextmanager
def on_exit(action: Callable[[Any], None]) -> Iterator[None]:
    """Acts on each module whose call in this thread has returned, or has raised an `Exception`."""
    with register_module_forward_hook(_in_this_thread(action), always_call=True):
        yield


# Modes.


def modes_of(modules: Iterable[Any]) -> tuple[bool, ...]:
    return tuple([module.training for module in modules])


def set_modes(modules: Iterable[Any], modes: Iterable[bool]) -> None:
    for module, mode in zip(modules, modes, strict=True):
        if module.training != mode:
            module.training = mode


@contextmanager
def _in_mode(root: Any, training: bool) -> Iterator[None]:
    """By `train`, which a module may override, for example to keep its batch norms frozen."""
    modules = list(root.modules())
    before = modes_of(modules)
    if all(mode == training for mode in before):
        yield
        return
    root.train(training)
    try:
        yield
    finally:
        root.train(before[0])
        set_modes(modules, before)


@contextmanager
def pinned(called: CalledModules, training: bool) -> Iterator[None]:
    """Holds a function's module in one mode. If it has none, holds each module that it calls."""
    with ExitStack() as stack:
        covered: set[int] = set()

        def pin(module: Any) -> None:
            if id(module) not in covered:
                covered.update(map(id, module.modules()))
                stack.enter_context(_in_mode(module, training))

        for root in called.roots():
            pin(root)
        if called.owner is None:
            stack.enter_context(on_entry(pin))
        yield


# Buffers.

STATISTICS = ("running_mean", "running_var")
"""Batch norm's names for its buffers, and for the arguments of its ops."""


class SavedBuffer(NamedTuple):
    module: Any
    name: str
    value: Any
    """A copy that nothing writes to."""


def buffers_of(modules: Iterable[Any]) -> list[tuple[Any, str, Any]]:
    return [
        (module, name, buffer)
        for module in modules
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if has_values(buffer)
    ]


def has_values(buffer: Any) -> bool:
    """Whether it can be copied and compared."""
    return buffer.layout is torch.strided and not (
        buffer.is_meta or torch.nn.parameter.is_lazy(buffer)
    )


def address(x: Any) -> int:
    try:
        return int(private.unwrap(x).untyped_storage().data_ptr())
    except (RuntimeError, NotImplementedError):  # a tensor with no plain memory
        return 0


def alias(x: Any) -> Any:
    """It keeps the old memory if `x.data` is assigned to."""
    with private.outside_transforms():
        return private.unwrap(x).detach()


def snapshot(x: Any) -> Any:
    with private.outside_transforms():
        return private.unwrap(x).detach().clone()


def is_unchanged(x: Any, old: Any) -> bool:
    """By value, since neither batch norm nor a write through `.data` counts as a new version."""
    with private.outside_transforms():
        x = private.unwrap(x)
        return (x.dtype, x.device) == (old.dtype, old.device) and bool(torch.equal(x, old))


def is_same(x: Any, other: Any) -> bool:
    """For two tensors that a transform may have wrapped, in dtypes that may differ."""
    return is_unchanged(x.to(other.dtype), private.unwrap(other))


def was_updated(x: Any, old: Any) -> bool:
    """Whether `x` has other values than `old`, which is its copy or its earlier alias."""
    with private.outside_transforms():
        x, old = private.unwrap(x).detach(), private.unwrap(old).detach()
        if (x.dtype, x.device, x.shape) != (old.dtype, old.device, old.shape):
            return True
        return not (x.is_set_to(old) or bool(((x == old) | (x.isnan() & old.isnan())).all()))


@contextmanager
def substituted(saved: Sequence[SavedBuffer]) -> Iterator[None]:
    """Gives modules copies of their earlier buffers, which they are free to update."""
    own = [getattr(module, name, None) for module, name, _ in saved]
    copies = {id(value): value.clone() for _, _, value in saved}  # tied buffers stay tied
    try:
        for module, name, value in saved:
            setattr(module, name, copies[id(value)])
        yield
    finally:
        for (module, name, _), buffer in zip(saved, own, strict=True):
            setattr(module, name, buffer)
