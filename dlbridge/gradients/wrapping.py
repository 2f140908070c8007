"""`wrap`: finding the caller in the arguments, and handing it the call as a flat program."""

from __future__ import annotations

import functools
import inspect
import types
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type
from dlbridge.frameworks import resolve_target
from dlbridge.gradients import systems, trees
from dlbridge.gradients.errors import GradientError
from dlbridge.gradients.imports import is_imported
from dlbridge.gradients.programs import Call, Trail, pick
from dlbridge.gradients.signatures import Options, Signature
from dlbridge.gradients.systems import array_framework
from dlbridge.gradients.trees import Structure

_SIGNATURES_KEPT = 64
_SIGNATURES_COMPILED = 8
"""Beyond these, a static value probably changes at each call, and compiling would never pay."""


class Dispatcher:
    """One wrapped function, and the signatures that it has been called with."""

    by_name: ClassVar[weakref.WeakValueDictionary[str, Dispatcher]] = weakref.WeakValueDictionary()
    """torch.compile tells two of these apart only by a plain value that it has read."""

    def __init__(self, options: Options) -> None:
        self.options, self.name = options, uuid.uuid4().hex
        self.by_name[self.name] = self
        self._known: dict[Any, tuple[str, Signature]] = {}
        self._made = 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves: list[Any] = []
        structure = trees.flatten((args, kwargs), array_framework, leaves)
        caller, signature = self.resolve(structure, tuple(map(array_framework, leaves)))
        callee = self.options.callee
        if caller == callee.name:
            leaves = [x if array_framework(x) == caller else callee.constant(x) for x in leaves]
            args, kwargs = trees.unflatten(structure, leaves)
            return self.options.function(*args, **kwargs)

        operands, trail = pick(leaves, signature.operand_places), Trail()
        constants = pick(leaves, signature.constant_places)
        call = Call(signature.forward, constants and self._taken(signature, constants, operands))
        outputs = systems.caller(caller)(call, operands, trail)
        return trees.unflatten(trail.structure or signature.results, outputs)

    def _taken(self, signature: Signature, constants: list[Any], operands: list[Any]) -> list[Any]:
        """The constants as the callee's arrays."""
        callee = self.options.callee
        if any(array_framework(x) == callee.name and callee.follows(x) for x in constants):
            raise GradientError(
                f"{signature.title} was given arrays of another framework beside a {callee.name} "
                "array that is being traced or differentiated. One call serves one framework's "
                "gradients: stop that array's gradient, or pass all arrays from one framework."
            )
        with callee.scope(operands):  # float64 operands keep these from being rounded
            return [callee.constant(x) for x in constants]

    def resolve(self, structure: Structure, names: tuple[Any, ...]) -> tuple[str, Signature]:
        key: Any = structure, names
        try:
            return self._known[key]
        except KeyError:
            pass
        except TypeError:  # a static value that cannot be hashed
            key = None
        caller = _caller_among(names, self.options.callee.name)
        constants = tuple(index for index, name in enumerate(names) if name != caller)
        self._made += 1
        compiles = key is not None and self._made <= _SIGNATURES_COMPILED
        signature = Signature(self.options, structure, constants, len(names), compiles)
        signature.differentiable = signature.warns = caller in systems.DIFFERENTIATING
        if key is not None:
            if len(self._known) >= _SIGNATURES_KEPT:  # the first are compiled, so drop the last
                self._known.popitem()
            self._known[key] = caller, signature
        return caller, signature


def _caller_among(names: Sequence[str], callee: str) -> str:
    present = set(names)
    if strangers := present - set(systems.NAMES):
        raise ArgumentTypeError(
            f"a wrapped function takes arrays of {', '.join(systems.NAMES)}, not of "
            f"{', '.join(sorted(strangers))}. Convert them first, with dl.to."
        )
    callers = sorted(present.intersection(systems.DIFFERENTIATING) - {callee})
    if len(callers) > 1:
        raise ArgumentTypeError(
            f"the arguments mix {' and '.join(callers)} arrays, so it is unclear which framework "
            "is calling. Convert those that need no gradient, with dl.to."
        )
    if callers:
        return callers[0]
    return callee if callee in present or not present else min(present)


def _name_after(wrapped: Any, function: Any) -> None:
    """As `functools.wraps`, without `__wrapped__`: tf.function calls that in a wrapper's place."""
    functools.update_wrapper(wrapped, function, updated=())
    del wrapped.__wrapped__
    with suppress(TypeError, ValueError):
        wrapped.__signature__ = inspect.signature(function)


def wrap(
    function: Any,
    framework: Any = None,
    *,
    outputs: Any = None,
    vjp: Callable[..., Any] | None = None,
    verify: bool = True,
) -> Any:
    """Make a function that is written in `framework` a differentiable function of the others.

    The caller's framework is read from the arguments, and the results come back in it. Arguments
    and results are any nesting of arrays and other values. `@dl.wrap("jax")` is a decorator.

    framework: "torch", "jax", "tensorflow", "dlbridge", "numpy" or "cupy".
    outputs: for a caller that traces, where the results' shapes cannot be inferred. It is like the
        results, with anything that has `.shape` and `.dtype` for each array; or it is a function
        that gives this, from arguments that have only `.shape` and `.dtype` for arrays.
    vjp: for NumPy and CuPy, `vjp(cotangent, result, *args, **kwargs)`. It gives a tuple with the
        gradient of each positional argument, or the one gradient if there is one argument.
    verify: whether to check that the function gives the same results when a derivative has to
        run it again.

    >>> import jax.numpy as jnp, torch
    >>> energy = dl.wrap(lambda x, scale: scale * jnp.sum(x**2), "jax")
    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> energy(x, scale=3.0).backward()
    >>> x.grad
    tensor([ 6., 12.])
    """
    if framework is None and isinstance(function, str | types.ModuleType):
        return functools.partial(wrap, framework=function, outputs=outputs, vjp=vjp, verify=verify)
    if not callable(function) or framework is None:
        raise ArgumentTypeError(
            f"wrap takes a function and the framework that it is written in, not "
            f"{a_type(function)} and {framework!r}. Write dl.wrap(f, 'jax') or @dl.wrap('jax')."
        )
    callee = systems.callee(resolve_target(framework)[0].name)
    if vjp is not None and callee.name in systems.DIFFERENTIATING:
        raise ArgumentError(
            f"vjp= is for NumPy and CuPy functions: {callee.name} has its own autodiff. Use its "
            "way to give a custom gradient, inside the function."
        )
    if vjp is not None and not callable(vjp):
        raise ArgumentTypeError(f"vjp must be a function, not {a_type(vjp)}.")
    dispatcher = Dispatcher(Options(function, callee, outputs, vjp, verify))

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if is_imported("torch"):
            from dlbridge.gradients.systems.torch_entry import enter

            return enter(dispatcher, args, kwargs)
        return dispatcher(args, kwargs)

    wrapped.__code__ = wrapped.__code__.replace()  # torch.compile limits its graphs for each code
    _name_after(wrapped, function)
    # tf.function would otherwise rewrite this package's source, and the callee's with it.
    wrapped.autograph_info__ = None  # type: ignore[attr-defined]
    return wrapped
