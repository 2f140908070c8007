"""Models as pure functions, for `as_module`: Flax NNX and Equinox here, Keras in its own file.

A library is recognised in `sys.modules`: whoever has one of its models has imported it.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from dlbridge.bridge import auditing
from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type
from dlbridge.gradients.errors import GradientError
from dlbridge.gradients.systems import array_framework
from dlbridge.gradients.systems.base import Traceable

Path = tuple[Any, ...]
Named = dict[Path, Any]


def is_key(x: Any) -> bool:
    return array_framework(x) == "jax" and str(x.dtype).startswith("key<")


def _jax_key(words: Any) -> Any:
    import jax

    if words is None:
        return None
    return jax.random.wrap_key_data(words.astype("uint32"), impl="threefry2x32")


class _WithJaxKey:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.__name__ = function, getattr(function, "__name__", "the function")

    def __call__(
        self, parameters: Any, state: Any, words: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        return self.function(parameters, state, _jax_key(words), *args, **kwargs)


class _JittedWithJaxKey(_WithJaxKey, Traceable):
    pass


def with_jax_key(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, taking two integers in place of its key."""
    import jax

    return (_JittedWithJaxKey if isinstance(function, jax.stages.Wrapped) else _WithJaxKey)(
        function
    )


def _nested(named: Named) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    for (*steps, last), value in named.items():
        functools.reduce(lambda node, step: node.setdefault(step, {}), steps, tree)[last] = value
    return tree


def at(tree: Any, path: Path) -> Any:
    return functools.reduce(lambda node, step: node[step], path, tree)


class Model(Traceable):
    """Called as `model(parameters, state, key, training, *args, **kwargs)`, with dicts nested by
    the model's own names. It gives the result, and by its path each part of the state that changed.
    """

    __name__: str
    framework = "jax"
    takes_key: bool

    def __call__(
        self, parameters: Any, state: Any, key: Any, training: bool, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Named]:
        raise NotImplementedError

    def __deepcopy__(self, memo: object) -> Model:
        return self  # nothing changes it

    def as_given(self, parameters: Any) -> Any:
        """The parameters in the form that the model's library takes back."""
        return parameters

    def argument(self, x: Any) -> Any:
        """One of the caller's arguments, as the model is to get it."""
        return x

    def _warn_of_changed(self, parameters: list[Path]) -> None:
        if parameters:
            auditing.warn(
                f"{self.__name__} changes its parameter {'.'.join(map(str, parameters[0]))} while "
                "it runs. The change holds for that call alone, and the module keeps the old "
                "value. If the model initialises itself from data, call it once before as_module. "
                "If it normalises the weight, do that in your own training step."
            )

    def _no_key_error(self) -> GradientError:
        return GradientError(
            f"{self.__name__} draws random numbers, which torch.vmap forbids by default. Pass it "
            "randomness='different' or 'same', or call eval()."
        )


def _with_paths(tree: Any, is_leaf: Any = None) -> tuple[Named, Any]:
    import jax

    pairs, treedef = jax.tree_util.tree_flatten_with_path(tree, is_leaf)
    return {tuple(map(_step, path)): leaf for path, leaf in pairs}, treedef


def _step(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))


class _Nnx(Model):
    def take(self, model: Any) -> tuple[Named, Named]:
        import jax
        from flax import nnx

        self._graphs = {}
        for training in (True, False):
            twin = nnx.clone(model)
            (twin.train if training else twin.eval)()
            self._graphs[training] = nnx.graphdef(twin)
        self._treedef = jax.tree.structure(nnx.state(model))
        parameters, state = {}, {}
        self._roles: list[tuple[Path, str, Any]] = []
        for path, kind, leaf in self._leaves(model):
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
        self.takes_key = any(role == "key" for _, role, _ in self._roles)
        return parameters, state

    def argument(self, x: Any) -> Any:
        """The model gets a copy of an `Rngs`, so the caller's own has to move on here."""
        return x.fork() if _is_instance(x, "flax.nnx", "Rngs") else x

    @staticmethod
    def _leaves(model: Any) -> list[tuple[Path, type, Any]]:
        """Each with the class of its variable."""
        from flax import nnx

        def kind_of(x: Any) -> Any:  # before Flax 0.11, a state holds stand-ins for variables
            return x.type if type(x).__name__ == "VariableState" else type(x)

        variables, _ = _with_paths(nnx.state(model), lambda x: issubclass(kind_of(x), nnx.Variable))
        return [  # the first step inside a variable is "value"
            ((*path, *inner[1:]), kind_of(variable), leaf)
            for path, variable in variables.items()
            for inner, leaf in _with_paths(variable)[0].items()
        ]

    def __call__(
        self, parameters: Any, state: Any, key: Any, training: bool, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Named]:
        import jax
        from flax import nnx

        root = jax.random.key(0) if key is None else _jax_key(key)
        trees, given = {"parameter": parameters, "state": state}, {}
        for index, (path, role, detail) in enumerate(self._roles):
            if role == "key":
                given[path] = jax.random.split(jax.random.fold_in(root, index), detail)
            else:
                given[path] = at(trees[role], path) if role in trees else detail
        model = nnx.merge(self._graphs[training], self._treedef.unflatten(given.values()))
        result = model(*args, **kwargs)
        after = {path: leaf for path, _, leaf in self._leaves(model)}
        changed = [(path, role) for path, role, _ in self._roles if after[path] is not given[path]]
        if key is None and any(role == "count" for _, role in changed):
            raise self._no_key_error()
        self._warn_of_changed([path for path, role in changed if role == "parameter"])
        return result, {path: after[path] for path, role in changed if role == "state"}


class _Equinox(Model):
    """It is called as in JAX: on one example, with `key=` and `state=` if it has them."""

    def take(self, model: Any, state: Any) -> tuple[Named, Named]:
        leaves, self._treedef = _with_paths(model)
        parameters = {path: x for path, x in leaves.items() if array_framework(x)}
        self._fixed = {path: None if path in parameters else x for path, x in leaves.items()}
        self.takes_key = "key" in inspect.signature(model.__call__).parameters
        buffers, self._state_treedef = _with_paths(state)
        self._state_paths = [("state", *path) for path in buffers] if state is not None else None
        return parameters, {("state", *path): x for path, x in buffers.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Equinox's tree structure holds a sentinel that pickling would copy. A model does not."""
        return {**vars(self), "_treedef": self._treedef.unflatten([0] * len(self._fixed))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _treedef=_with_paths(state["_treedef"])[1])

    def as_given(self, parameters: Any) -> Any:
        leaves = [at(parameters, path) if x is None else x for path, x in self._fixed.items()]
        return self._treedef.unflatten(leaves)

    def __call__(
        self, parameters: Any, state: Any, key: Any, training: bool, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Named]:
        import equinox
        import jax

        model = equinox.nn.inference_mode(self.as_given(parameters), not training)
        if self.takes_key:
            kwargs = {"key": _jax_key(key), **kwargs}
        if self._state_paths is None:
            return model(*args, **kwargs), {}
        before = self._state_treedef.unflatten([at(state, path) for path in self._state_paths])
        result, after = model(*args, state=before, **kwargs)
        new = zip(self._state_paths, jax.tree.leaves(after), strict=True)
        return result, {path: x for path, x in new if x is not at(state, path)}


def _is_instance(x: Any, module: str, name: str) -> bool:
    return sys.modules.get(module) is not None and isinstance(x, getattr(sys.modules[module], name))


def taken_apart(model: Any, state: Any) -> tuple[Model, Any, Any]:
    """A model's function, parameters and state."""
    function: Any
    if _is_instance(model, "equinox", "Module"):
        function, arguments = _Equinox(), [model, state]
    elif _is_instance(model, "flax.nnx", "Module"):
        function, arguments = _Nnx(), [model]
    elif _is_instance(model, "keras", "Layer"):
        from dlbridge.gradients.keras_models import Keras

        function, arguments = Keras(), [model]
    else:
        raise ArgumentTypeError(
            f"as_module takes a Flax NNX, Equinox or Keras model, not {a_type(model)}. For a "
            "function, write dl.as_module(function, parameters, framework)."
        )
    if state is not None and len(arguments) == 1:
        raise ArgumentError(f"{a_type(model)} holds its own state. Leave out state=.")
    function.__name__ = type(model).__name__
    parameters, buffers = function.take(*arguments)
    return function, _nested(parameters), _nested(buffers)
