"""Elementwise kernels for the cases where CuPy's formula gives other values than NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cupy
import numpy as np

# CuPy takes floor(a / b), so its 1 // 0.1 is 10 where Python's is 9, and its 1 % inf is NaN.
_REMAINDER = """
    T rest = fmod(a, b);
    bool wraps = b != 0 && rest != 0 && (b < 0) != (rest < 0);
"""
_FLOOR = """
    T whole = rint((a - rest) / b - T(wraps));
    y = b == 0 ? a / b : whole == 0 ? copysign(whole, a / b) : whole
"""
_IN_RANGE = "(unsigned long long)b < 8 * sizeof(T)"  # C leaves a shift by more undefined
_FORMULAS = {
    "remainder": ("f", _REMAINDER + "y = wraps ? rest + b : rest == 0 ? copysign(rest, b) : rest"),
    "floor_divide": ("f", _REMAINDER + _FLOOR),
    "divide": ("c", "y = b == T(0) ? T(a.real() / abs(b), a.imag() / abs(b)) : a / b"),
    "log2": ("c", "T z = log(a); y = T(z.real() / log(2.0), z.imag() / log(2.0))"),
    "bitwise_left_shift": ("iu", f"y = {_IN_RANGE} ? T((unsigned long long)a << b) : T(0)"),
    "bitwise_right_shift": ("iu", f"y = {_IN_RANGE} ? T(a >> b) : T(a < 0 ? -1 : 0)"),
}
"""By op: the kinds of dtype, and CUDA code that computes `y` from the operands `a` and `b`."""


@cache
def _compiled(name: str, count: int) -> Any:
    operands = ", ".join(("T a", "T b")[:count])
    return cupy.ElementwiseKernel(operands, "T y", _FORMULAS[name][1], f"dlbridge_{name}")


def _as(x: Any, dtype: Any) -> Any:
    return x.astype(dtype, copy=False) if isinstance(x, cupy.ndarray) else dtype.type(x)


def _by_formula(name: str, *operands: Any) -> Any:
    dtype = np.result_type(*(getattr(x, "dtype", x) for x in operands))
    if dtype.kind not in _FORMULAS[name][0]:
        return getattr(cupy, name)(*operands)
    wide = np.dtype(np.float32) if dtype == np.float16 else dtype
    return _compiled(name, len(operands))(*(_as(_as(x, dtype), wide) for x in operands))


def _logical(name: str, *operands: Any) -> Any:
    """CuPy's take no complex numbers."""
    return getattr(cupy, name)(*(_as(x, np.dtype(bool)) for x in operands))


def _nextafter(a: Any, b: Any) -> Any:
    """Floats of 16 bits step through their bit patterns."""
    dtype = np.nextafter(*(np.ones(1, x.dtype) if hasattr(x, "dtype") else x for x in (a, b))).dtype
    if dtype.itemsize > 2:
        return cupy.nextafter(a, b)
    a, b = (cupy.asarray(_as(x, dtype)) for x in (a, b))
    x, y, bits = a.astype(np.float32), b.astype(np.float32), a.view(np.int16)
    stepped = cupy.where((x < y) == (x > 0), bits + 1, bits - 1)
    smallest = cupy.where(y > 0, np.int16(1), np.int16(1 - 2**15))
    moved = cupy.where(x == 0, smallest, stepped).view(dtype).astype(np.float32)
    return cupy.where((x < y) | (x > y), moved, cupy.where(x == y, y, x + y))


KERNELS: dict[str, Callable[..., Any]] = {
    **{name: partial(_by_formula, name) for name in _FORMULAS},
    **{f"logical_{n}": partial(_logical, f"logical_{n}") for n in ("and", "not", "or", "xor")},
    "nextafter": _nextafter,
}
