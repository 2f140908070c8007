"""Noticing a module's attribute that was set only while its call was being traced.

Compiled code runs a module later, with the attributes that it has then. A block such as PEFT's
`with model.disable_adapter():` is over by that time, and so has no effect.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dlbridge.gradients.systems.torch.undoing import Change

_set_by_runs: set[tuple[type, str]] = set()
"""What `forward` sets itself, such as a counter. One call may change it for the next."""


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def note_own(found: Sequence[Any], changes: Sequence[Change]) -> None:
    kinds = {id(vars(module)): type(module) for module in found}
    _set_by_runs.update((kinds[id(change.space)], change.name) for change in changes)


class TracedAttributes:
    """They are compared at the first run alone. To set one between two steps is no mistake."""

    def __init__(self, found: Sequence[Any]) -> None:
        self._traced = [
            (type(module), vars(module), name, value)
            for module in found
            for name, value in vars(module).items()
            if name != "training" and _is_plain(value)
        ]

    def first_changed(self) -> str | None:
        traced, self._traced = self._traced, []
        for kind, space, name, old in traced:
            new = space.get(name)
            if new is old or (kind, name) in _set_by_runs:
                continue
            if _is_plain(new) and new != old:
                return f"{kind.__name__}.{name} was {old!r}, and now it is {new!r}"
        return None
