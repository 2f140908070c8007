"""Norms of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

from dlbridge._capsule import Tensor
from dlbridge.eager.specs import FLOAT32, is_complex, is_narrow
from dlbridge.ops import _factorizations, _statistics
from dlbridge.ops._elementwise import cast, imag, nonzero_or_one, real, sqrt, where
from dlbridge.ops._matrices import floating, for_lapack, largest, matrices
from dlbridge.ops._rules import axes_of, refusal


def _squared(x: Tensor) -> Tensor:
    return real(x) ** 2 + imag(x) ** 2 if is_complex(x) else x * x


def vector_norm(
    x: Any, /, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """The norm over some axes, or all. Where it is zero, so is its gradient.

    >>> dl.ops.linalg.vector_norm(dl.asarray([3.0, -4.0]))
    Tensor(5., dtype=float64)
    """
    x = floating(x)
    if isinstance(ord, str) or ord is None:
        raise refusal("vector_norm", (x,), f"ord must be a number, not {ord!r}")
    if is_narrow(x) and not is_complex(x):
        return cast(vector_norm(cast(x, FLOAT32), axis=axis, keepdims=keepdims, ord=ord), x.dtype)
    axes = axes_of(x, axis, "vector_norm")
    if ord == math.inf:
        return largest(abs(x), axes, keepdims)
    if ord == -math.inf:
        return _statistics.min(abs(x), axis=axes, keepdims=keepdims)
    if ord == 0:
        return _statistics.sum(x != 0, axis=axes, keepdims=keepdims, dtype=real(x).dtype)
    if ord < 1:  # the slope at a zero element is infinite, so that is kept out of the power
        terms = where(x == 0, 0 if ord > 0 else math.inf, nonzero_or_one(abs(x)) ** ord)
    else:
        terms = _squared(x) if ord == 2 else abs(x) ** ord
    total = _statistics.sum(terms, axis=axes, keepdims=keepdims)
    if ord <= 1:
        return total ** (1 / ord)
    safe = nonzero_or_one(total)
    return where(total == 0, 0, sqrt(safe) if ord == 2 else safe ** (1 / ord))


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Tensor:
    """The norm of each matrix. `ord` is "fro", "nuc", or plus or minus 1, 2 or infinity.

    >>> dl.ops.linalg.matrix_norm(dl.asarray([[1.0, -2.0], [3.0, 4.0]]), ord=1)
    Tensor(6., dtype=float64)
    """
    x = floating(matrices("matrix_norm", x))
    if ord is None or ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        parts = _factorizations.svdvals(for_lapack("matrix_norm", x))
    elif ord in (1, -1, math.inf, -math.inf):
        parts = _statistics.sum(abs(x), axis=-2 if ord in (1, -1) else -1)
    else:
        reason = f"ord must be 'fro', 'nuc', or plus or minus 1, 2 or inf, not {ord!r}"
        raise refusal("matrix_norm", (x,), reason)
    if isinstance(ord, str):
        norm = _statistics.sum(parts, axis=-1)
    else:
        norm = largest(parts, (-1,), False) if ord > 0 else _statistics.min(parts, axis=-1)
    return norm[..., None, None] if keepdims else norm
