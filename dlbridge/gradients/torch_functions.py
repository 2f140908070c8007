"""A PyTorch module as a function of its parameters: the inside of `as_function`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from dlbridge._capsule import to_alias as to
from dlbridge.bridge import auditing
from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type
from dlbridge.gradients.errors import GradientError
from dlbridge.gradients.systems import array_framework
from dlbridge.gradients.systems.torch import (
    generator,
    modules,
    recomputing,
    running,
    state,
    undoing,
)
from dlbridge.gradients.wrapping import wrap

Tensors = Mapping[str, Any]

_ODD = 0x9E3779B97F4A7C15


def module_to_function(
    module: Any, target: Any, stateful: bool, options: dict[str, Any]
) -> tuple[Any, ...]:
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(
            f"as_function takes a torch.nn.Module, not {a_type(module)}. For a function, use "
            "dl.wrap."
        )
    if isinstance(module, torch.jit.ScriptModule | torch.nn.DataParallel):
        raise ArgumentTypeError(
            f"as_function cannot replace the parameters of {a_type(module)}. Pass the module that "
            "it was made from."
        )
    function = _PureModule(module) if stateful else _Module(module)
    parameters = _copied(dict(module.named_parameters()), function.trained, target)
    if hooked := [name for name in function.trained if _has_hook(module.get_parameter(name))]:
        auditing.warn(
            f"the parameter {hooked[0]} has a gradient hook, which will not run: the parameters "
            "from as_function are copies. Change the gradient in your own training step."
        )
    if not stateful:
        return wrap(function, "torch", **options), parameters
    if (declared := options.get("outputs")) is not None:
        options = {**options, "outputs": partial(_with_state, declared)}
    wrapped = wrap(function, "torch", **options)

    @functools.wraps(wrapped, assigned=("__name__",))
    def apply(parameters: Any, state: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapped(parameters, state, _seed_words(key), *args, **kwargs)

    del apply.__wrapped__  # tf.function would call that instead
    return apply, parameters, _copied(dict(module.named_buffers()), function.persistent, target)


def _has_hook(parameter: Any) -> bool:
    with parameter.register_hook(lambda gradient: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def _copied(tensors: Tensors, names: list[str], target: Any) -> Any:
    return to({name: tensors[name].detach() for name in names}, target, copy=True) if names else {}


def _with_state(declared: Any, parameters: Any, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    return declared(parameters, state, *args, **kwargs) if callable(declared) else declared, state


class _Holder(torch.nn.Module):  # type: ignore[misc]
    """Lets `functional_call` put tensors in a module for any action, not only for its `forward`."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.inner = module

    def __call__(self, action: Callable[[], Any]) -> Any:
        return action()


class _Module:
    """The module, with parameters as its first argument. Its buffers stay its own."""

    def __init__(self, module: Any) -> None:
        self.module, self._holder, self.__name__ = module, _Holder(module), type(module).__name__
        self.trained = [name for name, p in module.named_parameters() if p.requires_grad]
        saved = module.state_dict()
        self.persistent = [name for name, _ in module.named_buffers() if name in saved]

    def __call__(self, parameters: Tensors, /, *args: Any, **kwargs: Any) -> Any:
        extra = self._check("parameters", parameters, self.trained)
        if torch.compiler.is_compiling():  # which makes its own graph of a checkpoint
            return torch.func.functional_call(self.module, dict(parameters), args, kwargs)
        # Another framework's arrays cannot be written to. A PyTorch caller's tensors can.
        fixed = extra.intersection(self.persistent) if running.is_running() else ()
        setup = partial(self._holding, parameters, {name: parameters[name] for name in fixed})

        def forward() -> Any:
            result = self._forward(parameters, args, kwargs)
            for name in fixed:
                if not modules.is_same(self.module.get_buffer(name), parameters[name]):
                    raise GradientError(
                        f"{self.__name__} updates its buffer {name}, which was passed among the "
                        "parameters, so the update would be lost. Use dl.as_function(..., "
                        "stateful=True), or leave the buffers out."
                    )
            return result

        with self._repeating(setup):
            return setup(forward)

    def _repeating(self, setup: recomputing.Setup) -> AbstractContextManager[None]:
        return recomputing.repeating(setup, state.History(self.module).at_checkpoint)

    def _forward(self, parameters: Tensors, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Refuses an update of a parameter, which cannot reach another framework's array."""
        originals = running.originals()
        if originals is None:
            return self.module(*args, **kwargs)
        # An alias keeps the old memory if the module assigns to `.data`.
        given = {
            name: torch.detach(originals.get(id(x), x))
            for name, x in parameters.items()
            if isinstance(x, torch.Tensor)
            and x.layout is torch.strided
            and name not in self.persistent
        }
        result = self.module(*args, **kwargs)
        for name, old in given.items():
            if modules.was_updated(attrgetter(name)(self.module), old):
                raise GradientError(
                    f"{self.__name__} changes its parameter {name} while it runs, and the change "
                    "would be lost. If it initialises itself from data, call it once before "
                    "as_function. Apply a constraint, such as max_norm, in your own training step."
                )
        return result

    def _check(
        self, what: str, given: Any, needed: list[str], known: Iterable[str] = ()
    ) -> set[str]:
        """The names beyond those needed. They must be `known`, or in `state_dict()`."""
        if not isinstance(given, Mapping):
            raise ArgumentTypeError(
                f"the {what} must be a dict like the one from as_function, not {a_type(given)}."
            )
        if missing := set(needed).difference(given):
            raise ArgumentError(f"the {what} lack {', '.join(sorted(missing))}.")
        extra = set(given).difference(needed)
        if extra and (unknown := extra.difference(known, self.module.state_dict())):
            raise ArgumentError(f"the module has no {', '.join(sorted(unknown))}.")
        return extra

    def _holding(self, parameters: Tensors, buffers: Tensors, action: Callable[[], Any]) -> Any:
        """Runs `action` while the module holds these parameters, and copies of these buffers."""
        tensors = {f"inner.{name}": x for name, x in parameters.items()}
        for name, x in buffers.items():
            own = self.module.get_buffer(name)
            # Batch norm refuses these if they want a gradient, as any carry of a scan does.
            x = x.detach() if name.endswith(modules.STATISTICS) else x
            # JAX has narrowed a counter to 32 bits.
            tensors[f"inner.{name}"] = x.to(
                x.dtype if x.is_floating_point() else own.dtype, copy=True
            )
        return torch.func.functional_call(self._holder, tensors, (action,))


class _PureModule(_Module):
    """The module, with its buffers and its random numbers as arguments too."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._seeder = generator.Seeder(self.__name__)

    def __call__(
        self, parameters: Tensors, buffers: Tensors, seed: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        own = dict(self.module.named_buffers())
        extra = self._check("parameters", parameters, self.trained)
        self._check("state's buffers", buffers, self.persistent, own)
        if misplaced := extra.intersection(own) or set(buffers).difference(own):
            raise ArgumentError(
                f"{', '.join(sorted(misplaced))} must go in the other dict: the state holds the "
                "module's buffers, and nothing else."
            )
        caches = {name: x for name, x in own.items() if modules.has_values(x)}
        setup = partial(self._holding, parameters, {**caches, **buffers})

        def forward() -> Any:
            with self._refusing_updates_of_frozen():
                result = self._forward(parameters, args, kwargs)
            now = dict(self.module.named_buffers(remove_duplicate=False))
            made.update(now.keys() - before)
            if persistent := made and made.intersection(self.module.state_dict()):
                raise GradientError(
                    f"{self.__name__} makes its buffer {min(persistent)} in its first call, so "
                    "the state has no place for it. Call the module once before as_function."
                )
            for name in caches.keys() - buffers.keys():
                if name in now and modules.was_updated(now[name], caches[name]):
                    raise GradientError(
                        f"{self.__name__} updates its buffer {name}, which has persistent=False, "
                        "so the update would be lost. Add it to the state under that name. If it "
                        "is a cache, call a fresh module on your largest input before as_function."
                    )
            if running.written() is not None:
                self._warn_of_attributes(attributes, buffers, now)
            return result, {name: now[name].to(x.dtype) for name, x in buffers.items()}

        before = [name for name, _ in self.module.named_buffers(remove_duplicate=False)]
        made: set[str] = set()
        with self._repeating(setup), self._drawing_from(seed), ExitStack() as undo:
            # An attribute, such as the length of a cache, must not outlive the buffer it describes.
            attributes = undoing.bindings_of(self.module.modules())
            undo.callback(attributes.undo)
            returned = setup(forward)
            if not made:
                undo.pop_all()
        return returned

    def _warn_of_attributes(self, attributes: undoing.Bindings, old: Tensors, new: Tensors) -> None:
        """A number that changes along with a buffer is state too, but stays in the module."""
        numbers = {
            id(x.space): x.name
            for x in attributes.changes()
            if isinstance(x.new, int | float) and (type(x.old), x.old) != (type(x.new), x.new)
        }
        for name in old if numbers else ():
            attribute = numbers.get(id(vars(self.module.get_submodule(name.rpartition(".")[0]))))
            if attribute and not modules.is_same(new[name], old[name]):
                auditing.warn(
                    f"{self.__name__} sets its attribute {attribute} along with the buffer {name}. "
                    "The attribute stays in the module, so apply is right only if each call gets "
                    "the state from the call before. Make it a buffer. If it describes a cache, "
                    "call a fresh module on your largest input before as_function."
                )
                return

    @contextmanager
    def _refusing_updates_of_frozen(self) -> Iterator[None]:
        written = running.written()
        frozen = {
            name: modules.alias(x)
            for name, x in (self.module.named_parameters() if written else ())
            if type(x) is torch.nn.Parameter and modules.has_values(x)
        }
        yield
        for name, old in frozen.items():
            assert written is not None
            if written.has_changed(old) or modules.was_updated(attrgetter(name)(self.module), old):
                raise GradientError(
                    f"{self.__name__} updates its frozen parameter {name}, which is no part of the "
                    "state. Make it a buffer, or leave out stateful=True."
                )

    def _drawing_from(self, words: Any) -> AbstractContextManager[None]:
        if words is None:
            return self._refusing_draws()
        is_first = running.written() is not None or not running.is_running()
        return self._seeder.seeded(_mixed(words.reshape(-1).tolist()), is_first)

    @contextmanager
    def _refusing_draws(self) -> Iterator[None]:
        before = generator.get_state()
        yield
        if generator.get_state() != before:
            raise GradientError(
                f"{self.__name__} draws random numbers, and its key is None. Pass a JAX key or an "
                "integer seed, or turn dropout off with training=False. If it draws none, another "
                f"thread did. {generator.WAIT_ADVICE}"
            )


def _mixed(words: list[int]) -> int:
    """PyTorch's CPU generator reads only the low half of a seed, so every word goes into that.
    A small seed, and `jax.random.key` of it, give what `torch.manual_seed` gives."""
    return functools.reduce(lambda seed, word: (seed * _ODD + word) % 2**64, words, 0)


def _seed_words(key: Any) -> Any:
    """A key as an array of integers, so that a new one is no new static argument."""
    if key is None:
        return None
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return np.array(divmod(int(key) % 2**64, 2**32), np.uint32)
    if array_framework(key) == "jax" and not isinstance(key.dtype, np.dtype) and not key.shape:
        import jax

        return jax.random.key_data(key)
    is_array = array_framework(key) is not None
    if is_array and "int" in str(key.dtype) and len(key.shape) <= 1:
        return key
    shown = f"an array of {key.dtype}{list(key.shape)}" if is_array else a_type(key)
    raise ArgumentTypeError(
        f"the key must be one JAX key, an integer seed or None, not {shown}. The call is "
        "apply(parameters, state, key, *args)."
    )
