"""One file or folder for each autodiff system, imported when it is first met.

Each has `CALLEE`, which runs and transforms programs in that framework, and `apply`, which makes a
program a native operation of it. None knows of another framework.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from dlbridge.errors import ArgumentError, BridgeError
from dlbridge.frameworks import Framework, framework_of, parts, resolve_target
from dlbridge.frameworks.base import Ragged

if TYPE_CHECKING:
    from dlbridge.gradients.calls import Call, RunInfo
    from dlbridge.gradients.systems.base import Callee

DIFFERENTIATING = ("torch", "jax", "tensorflow", "dlbridge")
NAMES = (*DIFFERENTIATING, "numpy", "cupy")


def array_framework(x: object) -> str | None:
    """The name of the framework whose array this is, if it is one."""
    framework = _leaf_framework(type(x))  # type: ignore[arg-type]
    if framework is None:
        return None
    return framework.name if framework.value_of is None else array_framework(framework.value_of(x))


def composite_framework(x: object) -> str | None:
    """The same for a sparse or ragged array. A `Ragged` is no framework's own."""
    test = _composite_test(type(x))  # type: ignore[arg-type]
    return test and test(x)


@lru_cache(maxsize=1024)
def _composite_test(kind: type) -> Callable[[Any], str | None] | None:
    if issubclass(kind, Ragged):
        return lambda x: "ragged"
    if owner := parts.owner_of(kind):
        return lambda x: owner
    framework = framework_of(kind)
    if framework is None or (is_composite := framework.is_composite) is None:
        return None
    return lambda x: framework.name if is_composite(x) else None


def value_of(x: Any) -> Any:
    """The array that a variable of Keras stands for. Any other array is its own value."""
    framework = _leaf_framework(type(x))  # type: ignore[arg-type]
    return x if framework is None or framework.value_of is None else framework.value_of(x)


@cache
def _leaf_framework(kind: type) -> Framework | None:
    """Tables and the like reach the function as they are. So does a variable of Flax, which is a
    pytree around its array."""
    framework = framework_of(kind)
    if framework is None or framework.name in ("pandas", "flax"):
        return None
    return framework if framework.from_dlpack or framework.value_of else None


def _part(name: str, role: str) -> Any:
    system = importlib.import_module(f"{__name__}.{name}")
    is_folder = hasattr(system, "__path__")
    return importlib.import_module(f"{system.__name__}.{role}") if is_folder else system


def _is_described(name: str) -> bool:
    """A module that is a target only by its `from_dlpack` has no known types of arrays."""
    with suppress(BridgeError):
        return bool(resolve_target(name).array_types)
    return False


@cache
def callee(name: str) -> Callee:
    if name in DIFFERENTIATING:
        found: Callee = _part(name, "callee").CALLEE
    elif name in NAMES:
        found = importlib.import_module(f"{__name__}.plain").PlainCallee(name)
    elif name != "pyarrow" and _is_described(name):
        _leaf_framework.cache_clear()  # its types may have been seen before it was registered
        found = importlib.import_module(f"{__name__}.registered").RegisteredCallee(name)
    else:
        raise ArgumentError(
            f"cannot wrap a function of {name}. It can be written in {', '.join(NAMES)}, mlx, or "
            "a framework that was given to dl.register_framework with its array_types."
        )
    return found


@cache
def caller(name: str) -> Callable[[Call, list[Any], RunInfo], list[Any]]:
    if name in DIFFERENTIATING:
        return _part(name, "caller").apply  # type: ignore[no-any-return]
    return callee(name).apply  # type: ignore[attr-defined,no-any-return]
