"""`wrap`."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dlbridge import dtypes
from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type
from dlbridge.frameworks import resolve_target
from dlbridge.gradients import backend
from dlbridge.gradients.arrays import DIFFERENTIATING
from dlbridge.gradients.dispatch import Dispatcher
from dlbridge.gradients.signature import Options
from dlbridge.gradients.specs import Form, is_inexact
from dlbridge.imports import is_imported


def _name_after(wrapped: Any, function: Any) -> None:
    """As `functools.wraps`, without `__wrapped__`: tf.function calls that in a wrapper's place."""
    functools.update_wrapper(wrapped, function, updated=())
    del wrapped.__wrapped__
    with suppress(TypeError, ValueError):
        wrapped.__signature__ = inspect.signature(function)


def _form(callee: str, dtype: Any, contiguous: bool, writable: bool) -> Form | None:
    floating = None if dtype is None else dtypes.parse_dtype(dtype)
    if floating is not None and not is_inexact(floating):
        raise ArgumentError(f"dtype must be floating, not {floating.name}. Pass it as integers=.")
    if (contiguous or writable) and callee in DIFFERENTIATING:
        raise ArgumentError(
            f"contiguous= and writable= are for frameworks such as NumPy. With {callee}, make the "
            "copy inside the function, where its autodiff follows it."
        )
    is_asked = floating is not None or contiguous or writable
    return Form(floating, bool(contiguous), bool(writable)) if is_asked else None


def wrap(
    function: Any,
    framework: Any = None,
    *,
    outputs: Any = None,
    vjp: Callable[..., Any] | None = None,
    verify: bool = True,
    training: bool | None = None,
    integers: Any = None,
    dtype: Any = None,
    contiguous: bool = False,
    writable: bool = False,
) -> Any:
    """Make a function that is written in `framework` a differentiable function of the others.

    The caller's framework is read from the arguments, and the results come back in it. Arguments
    and results are any nesting of arrays and other values. `@dl.wrap("jax")` is a decorator.

    framework: "torch", "jax", "tensorflow", "dlbridge", or one without autodiff: "numpy", "cupy",
        "mlx" or a name given to `register_framework`.
    outputs: describes the results for a tracing caller such as `jax.jit`, which otherwise tries a
        copy of the function on made-up values. Nest it like the results, with anything that has
        `.shape` and `.dtype` for each array. Or give a function that builds this from the
        arguments' shapes and dtypes.
    vjp: the derivative, for a framework without autodiff. `vjp(cotangent, result, *args,
        **kwargs)` returns a tuple with the gradient of each positional argument, or just the
        gradient if there is one argument.
    verify: check that the function gives the same results when a derivative has to run it again.
    training: for PyTorch, run the function's modules in this mode, whichever they are in.
    integers: widen integer arguments to this dtype. PyTorch's losses need "int64".
    dtype: cast floating arguments to this dtype, and likewise what `vjp` is given.
    contiguous: for a framework without autodiff, give the function and `vjp` row-major arrays.
    writable: likewise, give them copies that they may write to.

    >>> import jax.numpy as jnp, torch
    >>> energy = dl.wrap(lambda x, scale: scale * jnp.sum(x**2), "jax")
    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> energy(x, scale=3.0).backward()
    >>> x.grad
    tensor([ 6., 12.])
    """
    if framework is None and isinstance(function, str | types.ModuleType):
        return functools.partial(
            wrap,
            framework=function,
            outputs=outputs,
            vjp=vjp,
            verify=verify,
            training=training,
            integers=integers,
            dtype=dtype,
            contiguous=contiguous,
            writable=writable,
        )
    if not callable(function) or framework is None:
        raise ArgumentTypeError(
            f"wrap takes a function and the framework that it is written in, not "
            f"{a_type(function)} and {framework!r}. Write dl.wrap(f, 'jax') or @dl.wrap('jax')."
        )
    callee = backend.callee(resolve_target(framework).name)
    if vjp is not None and callee.name in DIFFERENTIATING:
        raise ArgumentError(
            f"vjp= is for frameworks such as NumPy: {callee.name} has its own autodiff. Use its "
            "way to give a custom gradient, inside the function."
        )
    if vjp is not None and not callable(vjp):
        raise ArgumentTypeError(f"vjp must be a function, not {a_type(vjp)}.")
    if training is not None and not isinstance(training, bool):
        raise ArgumentTypeError(f"training must be True, False or None, not {training!r}.")
    if training is not None and callee.name != "torch":
        raise ArgumentError(
            f"training= sets the mode of PyTorch modules, and this function is {callee.name}'s. "
            "Pass the mode to the function as an argument."
        )
    wide = None if integers is None else dtypes.parse_dtype(integers)
    if wide is not None and wide.code != dtypes.INT:
        raise ArgumentError(f"integers must be a signed integer dtype, not {wide.name}.")
    form = _form(callee.name, dtype, contiguous, writable)
    if callee.name != "jax" and is_imported("jax"):
        from dlbridge.gradients.backends.jax import traces

        traces.install()  # now, since the first call will be inside a trace already
    dispatcher = Dispatcher(Options(function, callee, outputs, vjp, verify, training, wide, form))

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if is_imported("torch"):
            from dlbridge.gradients.backends.torch.entry import enter

            return enter(dispatcher, function, args, kwargs)
        return dispatcher(function, args, kwargs)

    wrapped.__code__ = wrapped.__code__.replace()  # torch.compile limits its graphs for each code
    _name_after(wrapped, function)
    # tf.function would otherwise rewrite this package's source, and the callee's with it.
    wrapped.autograph_info__ = None  # type: ignore[attr-defined]
    return wrapped
