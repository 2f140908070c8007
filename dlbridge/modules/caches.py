"""Telling a cache from state, among the attributes that a module sets as it runs.

Nothing marks a cache, so it is known by what it does: a module that has filled it gives for other
data what a fresh module gives, and ends up as that one does. That is tried once, on replicas.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from dlbridge import tree as trees
from dlbridge.gradients import scene
from dlbridge.gradients.backends.torch import internals, rng, turns
from dlbridge.gradients.state.snapshot import ABSENT, Change, Snapshot

Run = Callable[[Any, Any, Any], Any]
"""Calls a module with some parameters and arguments, and commits the changes in question."""


def is_filled(change: Change) -> bool:
    """Whether something that may hold tensors has taken an empty place."""
    old, new = change.old, change.new
    was_empty = old is None or old is ABSENT or (isinstance(old, dict | list | tuple) and not old)
    return was_empty and not isinstance(new, int | float | str | None)


def _tensors(tree: Any) -> tuple[list[Any], trees.Structure]:
    leaves: list[Any] = []
    return leaves, trees.flatten(tree, lambda x: isinstance(x, torch.Tensor), leaves)


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = _tensors(tree)
    return trees.unflatten(structure, [function(x.detach()) for x in leaves])


def _moved(x: Any) -> Any:
    """Other values that are likely to be as valid."""
    if x.layout is not torch.strided:
        return x
    return x * 0.75 + 0.125 if x.is_floating_point() else x.roll(1) if x.ndim else x.clone()


def _agree(x: Any, y: Any) -> bool:
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return type(x) is type(y) and bool(x == y)
    x, y = [internals.unwrap(one).detach().to_dense() for one in (x, y)]
    with rng.untransformed():
        return x.shape == y.shape and bool(torch.allclose(x, y, 1e-4, 1e-6, equal_nan=True))


def _contents(module: Any, places: tuple[str, ...]) -> dict[Any, Any]:
    """The tensors, arrays and numbers that lie in these places, by their paths."""
    found = {}
    for node in Snapshot(module, saves=False).nodes.values():
        for key, x in node.items.items():
            if isinstance(x, int | float | torch.Tensor | np.ndarray):
                found[node.path(key)] = x.tolist() if isinstance(x, np.ndarray) else x
    return {path: x for path, x in found.items() if f"{path}.".startswith(places)}


class Experiment:
    def __init__(
        self, module: Any, run: Run, parameters: Any, arguments: Any, places: Iterable[str]
    ) -> None:
        self._snapshot, self._run = Snapshot(module), run
        self._real, self._places = (parameters, arguments), tuple(f"{x}." for x in places)

    def _after(self, *calls: Any) -> dict[Any, Any]:
        """The results of the last, and what the module then holds."""
        with turns.uncompiled, scene.Apart(scene.whole_replica(self._snapshot)) as apart:
            for call in calls:
                with rng.borrowed():
                    result = self._run(apart.replica.root, *_mapped(torch.clone, call))
        results = dict(enumerate(_tensors(result)[0]))
        return {**results, **_contents(apart.replica.root, self._places)}

    def _makes_no_difference(self, other: Any) -> bool:
        """Whether the real call, made before this other one, leaves that as it is."""
        try:
            fresh = self._after(other)
        except Exception:  # the module refuses those values
            fresh = self._after(other := self._real)
        later = self._after(self._real, other)
        return all(_agree(fresh[key], later[key]) for key in fresh.keys() & later.keys())

    def is_cache(self) -> bool:
        parameters, arguments = self._real
        return self._makes_no_difference((parameters, _mapped(_moved, arguments)))

    def goes_stale(self) -> bool:
        """Whether it would answer for these parameters when it is given others."""
        parameters, arguments = self._real
        return not self._makes_no_difference((_mapped(_moved, parameters), arguments))
