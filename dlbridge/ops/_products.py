"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlbridge._capsule import Tensor
from dlbridge.eager.dispatch import Op, as_tensor
from dlbridge.ops import _rules
from dlbridge.ops._derivatives import Separate, conj
from dlbridge.ops._manipulation import matrix_transpose, moveaxis, permute_dims, reshape
from dlbridge.ops._rules import axes_of, axis_of, refusal, shape_of


def _matmul_rule(a: Any, b: Any) -> Any:
    left, right = shape_of(a), shape_of(b)
    if not (left and right) or left[-1] != right[-2:][0]:
        raise ValueError("the last axis of the first must match the rows of the second")
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    columns = right[-1:] if len(right) > 1 else ()
    return (*batch, *left[-2:-1], *columns), _rules.dry_run("matmul", (a, b), {}).dtype


def _as_matrices(g: Tensor, a: Any, b: Any) -> Tensor:
    """A cotangent with the axes that a vector operand took out of the result."""
    g = g[..., None] if b.ndim == 1 else g
    return g[..., None, :] if a.ndim == 1 else g


def _left_vjp(g: Tensor, _y: Any, _a: Any, b: Tensor) -> Tensor:
    turned = b[None] if b.ndim == 1 else matrix_transpose(b)
    return matmul(_as_matrices(g, _a, b), conj(turned))


def _right_vjp(g: Tensor, _y: Any, a: Tensor, _b: Any) -> Tensor:
    if a.ndim > 2 and _b.ndim == 2:  # one product, instead of one for each batch and their sum
        rows = math.prod(a.shape[:-1])
        a, g = reshape(a, (rows, a.shape[-1])), reshape(g, (rows, g.shape[-1]))
    turned = a[:, None] if a.ndim == 1 else matrix_transpose(a)
    result = matmul(conj(turned), _as_matrices(g, a, _b))
    return result[..., 0] if _b.ndim == 1 else result


def _matmul_host(a: Any, b: Any, out: Any = None) -> Any:
    """NumPy multiplies the dtypes of ml_dtypes in a wider one, and leaves the result so."""
    product = np.matmul(a, b, out)
    return product.astype(a.dtype) if a.dtype == b.dtype != product.dtype else product


_matmul = Op(
    "matmul",
    None,
    _matmul_rule,
    Separate([_left_vjp, _right_vjp], [lambda t, _y, _a, b: t @ b, lambda t, _y, a, _b: a @ t]),
    host=_matmul_host,
)


def matmul(x1: Any, x2: Any, /) -> Tensor:
    """The matrix product, over any leading axes.

    >>> dl.ops.matmul(dl.ops.ones((2, 3)), np.ones(3))
    Tensor([3., 3.], dtype=float64)
    """
    return _matmul(x1, x2)


def tensordot(
    x1: Any, x2: Any, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """Sums products over pairs of axes: the last of `x1` and the first of `x2`, or those listed.

    >>> dl.ops.tensordot(dl.ops.ones((2, 3, 4)), dl.ops.ones((3, 4, 5))).shape
    (2, 5)
    """
    a, b = as_tensor(x1), as_tensor(x2)
    pairs = (tuple(range(-axes, 0)), tuple(range(axes))) if isinstance(axes, int) else axes
    left, right = axes_of(a, pairs[0], "tensordot"), axes_of(b, pairs[1], "tensordot")
    inner = [a.shape[i] for i in left]
    if inner != [b.shape[i] for i in right] or (isinstance(axes, int) and axes < 0):
        raise refusal("tensordot", (a, b), f"the axes {axes} do not pair up")
    a = permute_dims(a, (*(i for i in range(a.ndim) if i not in left), *left))
    b = permute_dims(b, (*right, *(i for i in range(b.ndim) if i not in right)))
    rows, columns, n = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(inner)
    product = reshape(a, (math.prod(rows), n)) @ reshape(b, (n, math.prod(columns)))
    return reshape(product, rows + columns)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """The dot product along an axis, with `x1` conjugated.

    >>> dl.ops.vecdot(dl.asarray([1, 2]), dl.asarray([3, 4]))
    Tensor(11, dtype=int64)
    """
    a, b = as_tensor(x1), as_tensor(x2)
    if a.shape[axis_of(a, axis, "vecdot")] != b.shape[axis_of(b, axis, "vecdot")]:
        raise refusal("vecdot", (a, b), f"they differ along axis {axis}")
    rows, columns = moveaxis(conj(a), axis, -1)[..., None, :], moveaxis(b, axis, -1)[..., None]
    return matmul(rows, columns)[..., 0, 0]
