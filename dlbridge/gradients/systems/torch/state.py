"""What a PyTorch function reads besides its arguments, recorded so that a replay reads the same.

A first run gives one more output than the function: an array of bytes, which the caller keeps as
it keeps any residual. It holds the state of the generator, and the numbers under which the
function's `History` has the rest: autocast, the default device, and modules' modes, buffers and
changed attributes.
"""

from __future__ import annotations

import itertools
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.overrides import has_torch_function as _has_mode

from dlbridge import dtypes
from dlbridge.gradients import shapes
from dlbridge.gradients.errors import FallBackToLoop
from dlbridge.gradients.systems.self_tests import alone
from dlbridge.gradients.systems.torch import (
    attributes,
    carrying,
    generator,
    modules,
    private,
    turns,
    undoing,
)
from dlbridge.gradients.systems.torch.generator import Draws
from dlbridge.gradients.systems.torch.modules import SavedBuffer

_HEADER = struct.Struct("qqqq")
"""The numbers of the configuration, of the buffers and of the run, and `Draws.end` if it drew."""
_NO_DRAWS = -1
STATE_SPEC = shapes.Spec((_HEADER.size + generator.STATE_BYTES,), dtypes.BY_NAME["uint8"])

_AUTOCAST_DEVICES = ("cpu", "cuda") if generator.HAS_CUDA else ("cpu",)

_SNAPSHOTS_KEPT = range(8, 1025)
_SNAPSHOT_BYTES = 32 << 20
"""Nothing tells when a backward pass can no longer come, so old buffers are kept up to a limit.
A replay of an older call reads today's, and is refused if that changes its results."""

_CPU, _PLAIN = torch.device("cpu"), alone(lambda: torch.empty(0, device="cpu"))
_runs = itertools.count(1)


# The settings of a thread.


class Settings(NamedTuple):
    autocast: tuple[Any, ...]
    """The dtype for each kind of device, or None where autocast is off."""
    device: Any

    @classmethod
    def current(cls) -> Settings:
        autocast = [
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in _AUTOCAST_DEVICES
        ]
        # A default device is a function mode, and asking for the device is slow.
        return cls(tuple(autocast), torch.get_default_device() if _has_mode((_PLAIN,)) else _CPU)

    def applied(self) -> AbstractContextManager[Any]:
        now = Settings.current()
        if now == self:
            return nullcontext()
        stack = ExitStack()
        for kind, dtype, other in zip(_AUTOCAST_DEVICES, self.autocast, now.autocast, strict=True):
            if dtype != other:
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        if self.device != now.device:
            stack.enter_context(self.device)
        return stack


class Configuration(NamedTuple):
    """Few of these occur, so each is kept for good."""

    settings: Settings
    modules: tuple[weakref.ref[Any], ...]
    modes: tuple[bool, ...]
    traced: attributes.TracedAttributes | None = None

    def has_same_modes(self) -> bool:
        pairs = zip([module() for module in self.modules], self.modes, strict=True)
        return all(module is None or module.training == mode for module, mode in pairs)


# One run.


class Moment:
    """The state at the start of a run, apart from the generator."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.modules: list[Any] = []
        self.modes: tuple[bool, ...] = ()
        self.buffers: list[SavedBuffer] = []
        self.bindings: list[undoing.Bindings] = []
        self.changes: list[undoing.Change] = []
        """For a replay, the attributes that the first run has changed."""

    @contextmanager
    def modules_restored(self) -> Iterator[None]:
        known = list(self.modules)  # a first run may meet more
        now = modules.modes_of(known)
        modules.set_modes(known, self.modes)
        try:
            with modules.substituted(self.buffers):
                yield
        finally:
            modules.set_modes(known, now)

    def return_to(self) -> None:
        """Gives the modules these attributes and buffers for good."""
        for bindings in self.bindings:
            bindings.undo()
        for module, name, value in self.buffers:
            if (buffer := getattr(module, name, None)) is not None:
                undoing.restore(buffer, value)

    def around(self, backward: Callable[[], Any]) -> Any:
        with self.modules_restored():
            return backward()


def _is_worth_keeping(change: undoing.Change) -> bool:
    """A flag, a counter or the length of a cache. Anything larger could hold a whole graph."""
    old = change.old
    if isinstance(old, torch.Tensor):
        return not old.ndim and not old.requires_grad
    is_small = old is None or old is undoing.ABSENT or isinstance(old, int | float)
    return is_small and change.name != "training"


class History:
    """The moments at which one function was run."""

    def __init__(self, function: Any) -> None:
        self.called = modules.CalledModules(function)
        self.lock = turns.lock_of(self.called.owner)
        self.written = undoing.Written(weakref.WeakSet())
        self.carriers = carrying.Carriers()
        self._changes: dict[int, list[undoing.Change]] = {}
        self._numbers: dict[Any, int] = {}
        self._configurations: list[Configuration] = []
        self._snapshots: dict[int, tuple[list[SavedBuffer], int]] = {}
        self._latest: list[SavedBuffer] = []
        self._copies: list[SavedBuffer] = []
        """The last that were made. The next moment shares those that still hold."""
        self._latest_number = self._bytes = 0

    def now(self) -> Moment:
        moment = Moment(Settings.current())
        if known := self.called.all():
            self._extend(moment, known)
        self._copies = moment.buffers
        return moment

    def at_checkpoint(self) -> Callable[[Callable[[], Any]], Any]:
        """What brings the present modes and buffers back, for a block that is run again."""
        moment = self.now()
        moment.buffers = [  # the block has to save the same tensors both times
            saved._replace(value=saved.value.detach().requires_grad_())
            if getattr(saved.module, saved.name).requires_grad
            else saved
            for saved in moment.buffers
        ]
        return moment.around

    def meet(self, moment: Moment, root: Any) -> None:
        """Adds a module that is about to be called, if it is new."""
        if not any(root is module for module in moment.modules):
            self.called.add(root)
            known = set(map(id, moment.modules))
            self._extend(moment, [module for module in root.modules() if id(module) not in known])

    def _extend(self, moment: Moment, found: Sequence[Any]) -> None:
        moment.modules += found
        moment.modes += modules.modes_of(found)
        moment.bindings.append(undoing.Bindings(undoing.attributes_of(found)))
        earlier = {(id(module), name): value for module, name, value in self._copies}
        copies: dict[int, Any] = {}
        for module, name, buffer in modules.buffers_of(found):
            if id(buffer) not in copies:
                old = earlier.get((id(module), name))
                is_same = old is not None and modules.is_unchanged(buffer, old)
                copies[id(buffer)] = old if is_same else modules.snapshot(buffer)
            moment.buffers.append(SavedBuffer(module, name, copies[id(buffer)]))

    def present(self) -> Configuration:
        known = self.called.all()
        references = tuple(map(weakref.ref, known))
        modes, traced = modules.modes_of(known), attributes.TracedAttributes(known)
        return Configuration(Settings.current(), references, modes, traced)

    def save(self, moment: Moment, draws: Draws | None) -> Any:
        """The array from which `load` gives both back."""
        numbers = self._number(moment), self._keep(moment.buffers), next(_runs)
        changes = [x for bindings in moment.bindings for x in bindings.changes()]
        if changes:
            attributes.note_own(moment.modules, changes)
        if changes := [x._replace(new=None) for x in changes if _is_worth_keeping(x)]:
            self._changes[numbers[2]] = changes
            if len(self._changes) > _SNAPSHOTS_KEPT[-1]:
                del self._changes[next(iter(self._changes))]
        start, end = draws or (b"", _NO_DRAWS)
        data = _HEADER.pack(*numbers, end) + start
        return generator.as_tensor(data.ljust(STATE_SPEC.shape[0], b"\0"))

    def _number(self, moment: Moment) -> int:
        key = moment.settings, tuple(map(id, moment.modules)), moment.modes
        number = self._numbers.get(key)
        if number is None or any(ref() is None for ref in self._configurations[number].modules):
            self._numbers[key] = number = len(self._configurations)
            references = tuple(map(weakref.ref, moment.modules))
            self._configurations.append(Configuration(moment.settings, references, moment.modes))
        return number

    def _keep(self, buffers: list[SavedBuffer]) -> int:
        known = {id(saved.value) for saved in self._latest}
        new = [saved.value for saved in buffers if id(saved.value) not in known]
        if new or len(buffers) != len(self._latest):
            size = sum(value.nbytes + 512 for value in new)  # with about what the object takes
            self._latest, self._latest_number = buffers, self._latest_number + 1
            self._snapshots[self._latest_number] = buffers, size
            self._bytes += size
            while (
                len(self._snapshots) > _SNAPSHOTS_KEPT[0 if self._bytes > _SNAPSHOT_BYTES else -1]
            ):
                self._bytes -= self._snapshots.pop(next(iter(self._snapshots)))[1]
        return self._latest_number

    @property
    def has_buffers(self) -> bool:
        return bool(self._latest)

    def is_stale(self, state: Any) -> bool:
        """Whether a buffer that a run read in evaluation mode has changed since. Batch norm writes
        to its statistics without PyTorch noticing that a graph has saved them."""
        if state.ndim > 1:
            return any(map(self.is_stale, state))
        moment, _ = self.load(state)
        training = {id(x) for x, mode in zip(moment.modules, moment.modes, strict=True) if mode}
        return not all(
            modules.is_unchanged(buffer, value)
            for module, name, value in moment.buffers
            if id(module) not in training and (buffer := getattr(module, name, None)) is not None
        )

    def load(self, state: Any) -> tuple[Moment, Draws | None]:
        with generator.untransformed():
            rows = private.unwrap(state).detach().cpu().numpy().reshape(-1, STATE_SPEC.shape[0])
        headers = [_HEADER.unpack(row[: _HEADER.size].tobytes()) for row in rows]
        number, snapshot, run, end = headers[0]
        if any(
            (*other[:2], other[3]) != (number, snapshot, _NO_DRAWS)
            or (other[2] != run and (run in self._changes or other[2] in self._changes))
            for other in headers[1:]
        ):
            raise FallBackToLoop("the rows of the batch started from different states")
        settings, references, modes, _ = self._configurations[number]
        moment = Moment(settings)
        alive = [(ref(), mode) for ref, mode in zip(references, modes, strict=True)]
        moment.modules = [module for module, _ in alive if module is not None]
        moment.modes = tuple([mode for module, mode in alive if module is not None])
        moment.changes = self._changes.get(run, [])
        if snapshot in self._snapshots:
            moment.buffers = self._snapshots[snapshot][0]
        elif snapshot:
            moment.buffers = self.now().buffers
        return moment, None if end == _NO_DRAWS else Draws(rows[0, _HEADER.size :].tobytes(), end)
