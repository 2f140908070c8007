"""Flax models as pure functions, for `as_module`. Only imported once Flax has been."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen, nnx

from dlbridge.errors import ArgumentError
from dlbridge.gradients.arrays import array_framework
from dlbridge.modules.model import (
    Model,
    Named,
    Outcome,
    Path,
    at,
    is_key,
    jax_key,
    nested,
    with_paths,
)

_STATISTICS = "batch_stats"


class Nnx(Model):
    _original: Any = None
    """An attribute that is set on it later counts, as long as it has the same variables."""
    _statistics: frozenset[Path] = frozenset()

    def take(self, model: Any) -> tuple[Named, Named]:
        self._original = model
        self._graphs = {training: _graph(model, training) for training in (True, False)}
        self._treedef = jax.tree.structure(nnx.state(model))
        parameters, state = {}, {}
        self._roles: list[tuple[Path, str, Any]] = []
        for path, kind, leaf in _leaves(model):
            if issubclass(kind, nnx.Variable) and isinstance(leaf, int | float | complex):
                leaf = jax.numpy.asarray(leaf)  # as nnx.jit and nnx.grad take it
            if is_key(leaf):
                self._roles.append((path, "key", leaf.shape))
            elif issubclass(kind, nnx.RngCount):
                self._roles.append((path, "count", leaf * 0))
            elif not array_framework(leaf):
                self._roles.append((path, "fixed", leaf))
            elif issubclass(kind, nnx.Param):
                self._roles.append((path, "parameter", None))
                parameters[path] = leaf
            else:
                self._roles.append((path, "state", None))
                state[path] = leaf
                self._statistics |= {path} if issubclass(kind, nnx.BatchStat) else set()
        self.takes_key = any(role == "key" for _, role, _ in self._roles)
        return parameters, state

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_original"}

    def sources(self) -> Any:
        return self._graphs if self._original is None else self._original

    def is_statistic(self, path: Path) -> bool:
        return path in self._statistics

    def is_generator(self, x: Any) -> bool:
        return isinstance(x, nnx.Rngs)

    def __call__(
        self, parameters: Any, state: Any, key: Any, training: bool, /, *args: Any, **kwargs: Any
    ) -> Outcome:
        root = jax.random.key(0) if key is None else jax_key(key)
        trees, given = {"parameter": parameters, "state": state}, {}
        for index, (path, role, detail) in enumerate(self._roles):
            if role == "key":
                given[path] = jax.random.split(jax.random.fold_in(root, index), detail)
            else:
                given[path] = at(trees[role], path) if role in trees else detail
        graph, original = self._graphs[training], self._original
        if original is not None and jax.tree.structure(nnx.state(original)) == self._treedef:
            graph = _graph(original, training)
        model = nnx.merge(graph, self._treedef.unflatten(given.values()))
        result = model(*args, **kwargs)
        after = {path: leaf for path, _, leaf in _leaves(model)}
        changed: dict[str, Named] = {"count": {}, "parameter": {}, "state": {}}
        for path, role, _ in self._roles:
            if role in changed and after.get(path, given[path]) is not given[path]:
                changed[role][path] = after[path]
        if key is None and changed["count"]:
            raise self._no_key_error()
        sown = nested({path: x for path, x in after.items() if path not in given})
        return Outcome(result, changed["state"], changed["parameter"], sown)


def _graph(model: Any, training: bool) -> Any:
    twin = nnx.clone(model)
    (twin.train if training else twin.eval)()
    return nnx.graphdef(twin)


def _leaves(model: Any) -> list[tuple[Path, type, Any]]:
    """Each with the class of its variable."""

    def kind_of(x: Any) -> Any:  # before Flax 0.11, a state holds stand-ins for variables
        return x.type if type(x).__name__ == "VariableState" else type(x)

    variables, _ = with_paths(nnx.state(model), lambda x: issubclass(kind_of(x), nnx.Variable))
    return [  # the first step inside a variable is "value"
        ((*path, *inner[1:]), kind_of(variable), leaf)
        for path, variable in variables.items()
        for inner, leaf in with_paths(variable)[0].items()
    ]


_MODES = {"train": True, "training": True, "is_training": True}
_MODES |= {"deterministic": False, "use_running_average": False}
"""The arguments by which linen models take their mode, each with its value in training."""


class Linen(Model):
    """Its tensors keep the names of its collections: `params.Dense_0.kernel`."""

    takes_key = True

    def take(self, model: Any, variables: Any) -> tuple[Named, Named]:
        if not isinstance(variables, Mapping) or not all(
            isinstance(x, Mapping) for x in variables.values()
        ):
            raise ArgumentError(
                "a linen model holds no variables. Write dl.as_module(model, model.init(key, x))."
            )
        self._model, leaves = model, with_paths(linen.unbox(variables))[0]
        # `sow` appends to a tuple, so what it has left from `init` is no state.
        sown = {path[0] for path in leaves if isinstance(path[-1], int)} - {"params"}
        parameters = {path: x for path, x in leaves.items() if path[0] == "params"}
        state = {path: x for path, x in leaves.items() if path[0] not in {"params", *sown}}
        return parameters, state

    def is_statistic(self, path: Path) -> bool:
        return bool(path[0] == _STATISTICS)

    def __call__(
        self, parameters: Any, state: Any, key: Any, training: bool, /, *args: Any, **kwargs: Any
    ) -> Outcome:
        names = list(inspect.signature(self._model.__call__).parameters)[len(args) :]
        modes = {
            name: training == _MODES[name]
            for name in names
            if name in _MODES and getattr(self._model, name, None) is None
        }
        # Flax draws every stream that it is not given from "params".
        rngs = {} if key is None else {"params": jax_key(key)}
        result, after = self._model.apply(
            {**parameters, **state},
            *args,
            **{"rngs": rngs, "mutable": linen.DenyList("params"), **modes, **kwargs},
        )
        before, after = with_paths(state)[0], with_paths(after)[0]
        changed = {path: x for path, x in after.items() if x is not before.get(path, x)}
        sown = nested({path: x for path, x in after.items() if path not in before})
        return Outcome(result, changed, {}, sown)
