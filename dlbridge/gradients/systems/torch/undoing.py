"""Taking back what a run has changed, if it had made-up values, was a repeat, or was given up."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from dlbridge.gradients.systems.torch import modules, private, recomputing, turns

ABSENT = object()


class Change(NamedTuple):
    """A name that has been bound anew. Either value may be `ABSENT`."""

    space: dict[Any, Any]
    name: Any
    old: Any
    new: Any

    def bind(self, value: Any) -> None:
        if value is ABSENT:
            self.space.pop(self.name, None)
        else:
            self.space[self.name] = value


class Bindings:
    """What the names in some dicts refer to now."""

    def __init__(self, spaces: Iterable[dict[Any, Any]]) -> None:
        self._spaces = [(space, space.copy()) for space in spaces]

    def changes(self) -> list[Change]:
        return [
            Change(space, name, old.get(name, ABSENT), space.get(name, ABSENT))
            for space, old in self._spaces
            if len(space) != len(old) or not all(map(is_, space.values(), old.values()))
            for name in {**old, **space}
            if old.get(name, ABSENT) is not space.get(name, ABSENT)
        ]

    def undo(self) -> None:
        _undo(self.changes())


def _undo(changes: list[Change]) -> list[Change]:
    """Gives those that still held."""
    undone = []
    for change in reversed(changes):
        if change.space.get(change.name, ABSENT) is change.new:
            change.bind(change.old)
            undone.append(change)
    return undone[::-1]


def _redone(changes: list[Change], backward: Callable[[], Any]) -> Any:
    """A backward pass may read an attribute that its forward pass has set."""
    with ExitStack() as stack:
        for change in changes:
            stack.callback(change.bind, change.space.get(change.name, ABSENT))
            change.bind(change.new)
        return backward()


def attributes_of(found: Iterable[Any]) -> list[dict[str, Any]]:
    """Not those of a lazy module, whose first call cannot be taken back."""
    return [
        vars(module)
        for module in found
        if not (isinstance(module, LazyModuleMixin) and module.has_uninitialized_params())
    ]


def bindings_of(found: Iterable[Any]) -> Bindings:
    """Of attributes, and of the dicts among them: buffers, parameters, submodules and caches."""
    spaces = attributes_of(found)
    return Bindings([*spaces, *[x for space in spaces for x in space.values() if type(x) is dict]])


class Undo:
    """Undoes what a block does to the modules that it calls, unless it is accepted.

    A module that is not `known` answers only for what happens during its own calls. Before and
    after, `functional_call` may be swapping its tensors.
    """

    def __init__(self, known: Iterable[Any], *, hold_copies: bool = False) -> None:
        self.modules = {id(module): module for module in known}
        self._covered = set(self.modules)
        self._calls: list[tuple[Any, set[int], Bindings]] = []
        self._changes: list[Change] = []
        self._buffers: list[tuple[Any, str, Any, Any]] = []
        self._parameters: list[tuple[Any, Any]] = []
        self._known = bindings_of(self.modules.values())
        self._is_accepted = False
        self._save(self.modules.values(), buffers=not hold_copies)

    def __enter__(self) -> Undo:
        with ExitStack() as hooks:
            hooks.enter_context(modules.on_entry(self._enter))
            hooks.enter_context(modules.on_exit(self._leave))
            self._hooks = hooks.pop_all()
        return self

    def _save(self, found: Iterable[Any], buffers: bool) -> None:
        for module in found:
            for entry in modules.buffers_of([module]) if buffers else ():
                self._buffers.append((*entry, modules.snapshot(entry[2])))
            for x in module.parameters(recurse=False):
                if type(x) is torch.nn.Parameter and modules.has_values(x):
                    self._parameters.append((x, modules.alias(x)))

    def _enter(self, root: Any) -> None:
        if id(root) not in self._covered:
            found = {id(module): module for module in root.modules()}
            self._save([x for key, x in found.items() if key not in self.modules], buffers=True)
            self.modules.update(found)
            self._calls.append((root, found.keys() - self._covered, bindings_of(found.values())))
            self._covered.update(found)

    def _leave(self, root: Any) -> None:
        if self._calls and self._calls[-1][0] is root:
            _, covered, bindings = self._calls.pop()
            self._covered -= covered
            self._changes += bindings.changes()

    def leave_all(self) -> None:
        """Before raising what is no `Exception`, for which PyTorch calls no hook."""
        while self._calls:
            self._leave(self._calls[-1][0])

    def accept(self) -> None:
        self._is_accepted = True

    def __exit__(self, error: object, *details: object) -> None:
        self._hooks.close()
        if self._is_accepted:
            return
        if (undone := _undo([*self._changes, *self._known.changes()])) and error is None:
            recomputing.register(partial(_redone, undone))
        for module, name, buffer, old in self._buffers:
            if isinstance(module, torch.jit.ScriptModule):  # which keeps them in no dict
                setattr(module, name, buffer)
            restore(buffer, old)
        for x, old in self._parameters:
            if modules.was_updated(x, old):
                x.data = old


def restore(x: Any, old: Any) -> None:
    if not modules.is_unchanged(x, old):
        with private.outside_transforms():
            if x.shape == old.shape:
                private.unwrap(x).data.copy_(old)  # .data: a graph may have saved this version
            else:
                private.unwrap(x).data = old.clone()


class Written(threading.local):
    """The memory that a function writes to and that outlives it, such as a frozen parameter's, or
    a tensor's in its closure. Unlike a buffer, no copy can stand in for it."""

    def __init__(self, storages: weakref.WeakSet[Any]) -> None:
        self._storages = storages
        self._saved: list[dict[Any, Any]] = []
        """The old contents, for each `undone` that this thread is in."""

    def add(self, x: Any) -> None:
        """Before the write."""
        storage = private.unwrap(x).untyped_storage()
        self._storages.add(storage)
        for saved in self._saved:
            if storage not in saved:
                saved[storage] = _copy(storage)

    def discard(self, x: Any) -> None:
        if modules.address(x):
            self._storages.discard(private.unwrap(x).untyped_storage())

    def has_changed(self, x: Any) -> bool:
        """Whether its memory has, in the innermost `undone`."""
        if not modules.address(x) or (storage := x.untyped_storage()) not in self._saved[-1]:
            return False
        with private.outside_transforms():
            return not torch.equal(_as_bytes(storage), _as_bytes(self._saved[-1][storage]))

    @contextmanager
    def undone(self) -> Iterator[dict[Any, Any]]:
        """To keep the block's writes after all, clear what this gives."""
        with turns.taken() if self._storages else ExitStack():
            self._saved.append(saved := {storage: _copy(storage) for storage in self._storages})
            try:
                yield saved
            finally:
                self._saved.pop()
                for storage, old in saved.items():
                    if storage.nbytes() == old.nbytes():
                        with private.outside_transforms():
                            storage.copy_(old)


def _copy(storage: Any) -> Any:
    with private.outside_transforms():
        return storage.clone()


def _as_bytes(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
