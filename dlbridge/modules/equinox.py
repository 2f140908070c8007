"""An Equinox model as a pure function, for `as_module`. Only imported once Equinox has been."""

from __future__ import annotations

import inspect
from typing import Any

import equinox
import jax

from dlbridge.gradients.arrays import array_framework
from dlbridge.modules.model import Model, Named, Outcome, at, jax_key, with_paths


class Equinox(Model):
    """It is called as in JAX: on one example, with `key=` and `state=` if it has them."""

    def take(self, model: Any, state: Any) -> tuple[Named, Named]:
        leaves, self._treedef = with_paths(model)
        parameters = {path: x for path, x in leaves.items() if array_framework(x)}
        self._fixed = {path: None if path in parameters else x for path, x in leaves.items()}
        self.takes_key = "key" in inspect.signature(model.__call__).parameters
        buffers, self._state_treedef = with_paths(state)
        self._state_paths = [("state", *path) for path in buffers] if state is not None else None
        return parameters, {("state", *path): x for path, x in buffers.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Equinox's tree structure holds a sentinel that pickling would copy. A model does not."""
        return {**vars(self), "_treedef": self._treedef.unflatten([0] * len(self._fixed))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _treedef=with_paths(state["_treedef"])[1])

    def sources(self) -> Any:
        return self._treedef.unflatten(self._fixed.values())

    def as_given(self, parameters: Any) -> Any:
        leaves = [at(parameters, path) if x is None else x for path, x in self._fixed.items()]
        return self._treedef.unflatten(leaves)

    def __call__(
        self, parameters: Any, state: Any, key: Any, training: bool, /, *args: Any, **kwargs: Any
    ) -> Outcome:
        model = equinox.nn.inference_mode(self.as_given(parameters), not training)
        if self.takes_key:
            kwargs = {"key": jax_key(key), **kwargs}
        if self._state_paths is None:
            return Outcome(model(*args, **kwargs), {}, {}, {})
        before = self._state_treedef.unflatten([at(state, path) for path in self._state_paths])
        result, after = model(*args, state=before, **kwargs)
        new = zip(self._state_paths, jax.tree.leaves(after), strict=True)
        return Outcome(result, {path: x for path, x in new if x is not at(state, path)}, {}, {})
