"""`wrap`."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type
from dlbridge.frameworks import resolve_target
from dlbridge.gradients import systems
from dlbridge.gradients.dispatching import Dispatcher
from dlbridge.gradients.imports import is_imported
from dlbridge.gradients.signatures import Options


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
            from dlbridge.gradients.systems.torch.entry import enter

            return enter(dispatcher, args, kwargs)
        return dispatcher(args, kwargs)

    wrapped.__code__ = wrapped.__code__.replace()  # torch.compile limits its graphs for each code
    _name_after(wrapped, function)
    # tf.function would otherwise rewrite this package's source, and the callee's with it.
    wrapped.autograph_info__ = None  # type: ignore[attr-defined]
    return wrapped
