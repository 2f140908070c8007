"""Noticing a module's attribute that was set only while its call was being traced.

Compiled code runs a module later, with the attributes that it has then. A block such as PEFT's
`with model.disable_adapter():` is over by that time, and so has no effect.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from dlbridge.gradients.systems.torch.undoing import Change

_left_by_runs: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
"""What each module's `forward` last set, such as a counter. One call may change it for the next."""


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _plain_values(module: Any) -> Iterator[tuple[str, Any]]:
    """By name, with the entries of dicts, in which PEFT keeps its scales."""
    for name, value in vars(module).items():
        if type(value) is dict:
            yield from ((f"{name}[{key!r}]", x) for key, x in value.items() if _is_plain(x))
        elif name != "training" and _is_plain(value):
            yield name, value


def note_own(found: Sequence[Any], changes: Sequence[Change]) -> None:
    owners = {id(vars(module)): module for module in found}
    for change in changes:
        if _is_plain(change.new):
            _left_by_runs.setdefault(owners[id(change.space)], {})[change.name] = change.new


class TracedAttributes:
    """They are compared at the first run alone. To set one between two steps is no mistake."""

    def __init__(self, found: Sequence[Any]) -> None:
        self._traced = [(module, dict(_plain_values(module))) for module in found]

    def first_changed(self) -> str | None:
        traced, self._traced = self._traced, []
        for module, values in traced:
            own = _left_by_runs.get(module, {})
            for name, new in _plain_values(module):
                old = values.get(name, new)
                if new is not old and new != old and not (name in own and own[name] is new):
                    return f"{type(module).__name__}.{name} was {old!r}, and now it is {new!r}"
        return None
