"""Inverses, linear systems and determinants, with their derivatives."""

from __future__ import annotations

from typing import Any

import numpy as np

from dlbridge._capsule import Tensor
from dlbridge.eager.dispatch import OPS, Op
from dlbridge.eager.specs import is_complex
from dlbridge.ops import _rules
from dlbridge.ops._derivatives import Joint, Separate, conj
from dlbridge.ops._elementwise import real
from dlbridge.ops._manipulation import stop_gradient
from dlbridge.ops._matrices import (
    adjoint,
    epsilon,
    imaginary_part,
    largest,
    linalg_op,
    real_dtype,
    unless,
)
from dlbridge.ops._statistics import sum

_BOTH = (-2, -1)

inv = linalg_op(
    "inv",
    _rules.unchanged,
    Separate([lambda g, y, _a: -adjoint(y) @ g @ adjoint(y)], [lambda t, y, _a: -y @ t @ y]),
)


def _solve_rule(a: Tensor, b: Tensor) -> Any:
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), a.dtype


def _solve_kernel(xp: Any, a: Any, b: Any) -> Any:
    """With equal batch axes, no library can take a matrix `b` for a stack of vectors."""
    batch = np.broadcast_shapes(tuple(a.shape[:-2]), tuple(b.shape[:-2]))
    return xp.linalg.solve(*(xp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)))


def _solve_vjp(g: Tensor, y: Tensor, a: Tensor, _b: Any) -> tuple[Tensor, Tensor]:
    for_b = solve(adjoint(a), g)
    return -for_b @ adjoint(y), for_b


solve: Op = linalg_op(
    "solve",
    _solve_rule,
    Joint(_solve_vjp, lambda ts, y, a, _b: solve(a, ts[1] - ts[0] @ y)),
    _solve_kernel,
)


def _cofactors_by_svd(xp: Any, a: Any) -> Any:
    u, s, vh = xp.linalg.svd(a)
    ones = xp.ones_like(s)[..., None]
    before = xp.cumulative_sum(ones, axis=-2)
    others = xp.prod(xp.where(before == before.mT, ones, s[..., None, :]), axis=-1)
    phase = (xp.linalg.det(u) * xp.linalg.det(vh))[..., None, None]
    return phase * xp.conj((u * others[..., None, :]) @ vh)


def _cofactors_kernel(xp: Any, a: Any) -> Any:
    """`det(a) * inv(a).mT`, which keeps its digits however the rows and columns are scaled. Near a
    singular matrix it comes from the SVD, because a determinant has a derivative everywhere."""
    is_finite, limits = xp.isfinite(a), xp.finfo(a.dtype)
    a = xp.where(is_finite, a, xp.zeros_like(a))
    det = xp.linalg.det(a)[..., None, None]
    is_regular = xp.isfinite(det) & (xp.abs(det) >= limits.smallest_normal)
    steps = xp.cumulative_sum(xp.ones_like(a), axis=-1)
    turned = xp.linalg.inv(xp.where(is_regular, a, xp.astype(steps == steps.mT, a.dtype))).mT
    condition = xp.sum(xp.abs(a * turned), axis=_BOTH, keepdims=True)  # of det, entry by entry
    is_regular = is_regular & (condition < limits.eps**-0.5)
    result = xp.where(is_regular, det * turned, _cofactors_by_svd(xp, a))
    is_known = xp.all(is_finite, axis=_BOTH, keepdims=True)
    return xp.where(is_known, result, xp.full_like(result, xp.nan))


def _regular_inverse(name: str, a: Tensor, sign: Tensor) -> Tensor:
    return inv(unless(sign == 0, a, f"{name} at a singular matrix. Add a small multiple of eye."))


def _cofactors_jvp(t: Tensor, y: Tensor, a: Tensor) -> Tensor:
    """The terms are larger than their difference by the condition number of `a`."""
    name = "dlbridge has no second derivative of det"
    turned = _regular_inverse(name, a, slogdet(a)[0]).mT
    turned = unless(
        largest(abs(a)) * largest(abs(turned)) > epsilon(a) ** -0.75,
        turned,
        f"{name} at a nearly singular matrix. Add a small multiple of eye.",
    )
    return y * sum(turned * t, axis=_BOTH, keepdims=True) - y @ t.mT @ turned


_cofactors = linalg_op(
    "cofactors",
    _rules.unchanged,
    # A matrix of second derivatives is symmetric, so one rule serves both modes.
    Separate([lambda g, y, a: conj(_cofactors_jvp(conj(g), y, a))], [_cofactors_jvp]),
    _cofactors_kernel,
)
det = linalg_op(
    "det",
    lambda a: (a.shape[:-2], a.dtype),
    Separate(
        [lambda g, _y, a: g[..., None, None] * conj(_cofactors(a))],
        [lambda t, _y, a: sum(t * _cofactors(a), axis=_BOTH)],
    ),
)

_SLOGDET = "slogdet has no derivative"


def _slogdet_vjp(gs: Any, y: Any, a: Tensor) -> Tensor:
    weight = gs[1] + imaginary_part(conj(y[0]) * gs[0])
    return weight[..., None, None] * adjoint(_regular_inverse(_SLOGDET, a, y[0]))


def _slogdet_jvp(t: Tensor, y: Any, a: Tensor) -> tuple[Tensor | None, Tensor]:
    change = sum(_regular_inverse(_SLOGDET, a, y[0]).mT * t, axis=_BOTH)
    return imaginary_part(change) * y[0] if is_complex(a) else None, real(change)


slogdet = linalg_op(
    "slogdet",
    lambda a: [(a.shape[:-2], a.dtype), (a.shape[:-2], real_dtype(a))],
    Separate([_slogdet_vjp], [_slogdet_jvp]),
)


def _of_constant_rank(x: Tensor, y: Tensor, a: Tensor, rtol: Any) -> Tensor:
    """The rules of pinv hold only if the singular values that it dropped are rounding errors, or
    are negligible beside the least that it kept, which is about one over the size of `y`."""
    s = OPS["linalg.svdvals"](stop_gradient(a))[..., None, :]
    limit = rtol[..., None, None] if isinstance(rtol, Tensor) else rtol
    is_dropped = (s <= limit * s[..., :1]) & (s > 2 * max(a.shape[-2:]) * epsilon(a) * s[..., :1])
    return unless(
        is_dropped & (s * largest(abs(y)) > epsilon(a) ** 0.5),
        x,
        "dlbridge has no derivative of pinv when rtol drops singular values that are not zero. "
        "Build the result from linalg.svd(x, full_matrices=False).",
    )


def _pinv_vjp(g: Tensor, y: Tensor, a: Tensor, rtol: Any) -> Tensor:
    yh, gh = adjoint(y), adjoint(_of_constant_rank(g, y, a, rtol))
    left, right = gh @ y @ yh, yh @ y @ gh
    return left - a @ (y @ left) + right - right @ y @ a - yh @ g @ yh


def _pinv_jvp(t: Tensor, y: Tensor, a: Tensor, rtol: Any) -> Tensor:
    yh, th = adjoint(y), adjoint(_of_constant_rank(t, y, a, rtol))
    left, right = y @ yh @ th, th @ yh @ y
    return left - left @ a @ y + right - y @ (a @ right) - y @ t @ y


pinv = linalg_op(
    "pinv",
    lambda a, rtol: ((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype),
    Separate([_pinv_vjp], [_pinv_jvp]),
    lambda xp, a, rtol: xp.linalg.pinv(a, rtol=rtol),
)
