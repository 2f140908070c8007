"""One file for each autodiff system, imported when it is first met.

A file has `CALLEE`, which runs and transforms programs in that framework, and `apply`, which makes
a program a native operation of it. No file knows of another framework.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from dlbridge.errors import ArgumentError
from dlbridge.frameworks import framework_of

if TYPE_CHECKING:
    from dlbridge.gradients.programs import Call, Trail
    from dlbridge.gradients.systems.base import Callee

DIFFERENTIATING = ("torch", "jax", "tensorflow", "dlbridge")
NAMES = (*DIFFERENTIATING, "numpy", "cupy")


def array_framework(x: object) -> str | None:
    """The name of the framework whose array this is, if it is one."""
    return _framework_name(type(x))  # type: ignore[arg-type]


@cache
def _framework_name(kind: type) -> str | None:
    framework = framework_of(kind)
    return None if framework is None or framework.name == "pandas" else framework.name


@cache
def callee(name: str) -> Callee:
    if name not in NAMES:
        raise ArgumentError(
            f"cannot wrap a function of {name}. It can be written in {', '.join(NAMES)}."
        )
    if name in DIFFERENTIATING:
        found: Callee = importlib.import_module(f"{__name__}.{name}").CALLEE
    else:
        found = importlib.import_module(f"{__name__}.plain").PlainCallee(name)
    return found


@cache
def caller(name: str) -> Callable[[Call, list[Any], Trail], list[Any]]:
    if name in DIFFERENTIATING:
        return importlib.import_module(f"{__name__}.{name}").apply  # type: ignore[no-any-return]
    return callee(name).apply  # type: ignore[attr-defined,no-any-return]
