"""Matrix factorizations, with their derivatives.

Each jvp comes from differentiating the defining equation, such as `A V = V diag(w)`, and writing
the change of a factor in the basis of its own columns. Each vjp is the adjoint of that.

The rules for the values alone pass `any_phase=True`: they ignore the phase of a complex vector, and
so have a derivative also where that has none.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from dlbridge._capsule import Tensor
from dlbridge.eager.specs import is_complex
from dlbridge.ops import _rules
from dlbridge.ops._creation import tril, triu
from dlbridge.ops._derivatives import Missing, Separate, conj, or_missing
from dlbridge.ops._elementwise import imag, real, where
from dlbridge.ops._inverses import inv, solve
from dlbridge.ops._manipulation import resized
from dlbridge.ops._matrices import (
    adjoint,
    diagonal_matrix,
    diagonal_of,
    epsilon,
    hermitian_part,
    imaginary_part,
    is_diagonal,
    largest,
    linalg_op,
    real_dtype,
    unless,
)
from dlbridge.ops._statistics import any, sum


def _on_hermitian_part(name: str) -> Any:
    """LAPACK reads one triangle. Reading both makes the symmetric gradient the true one."""

    def kernel(xp: Any, a: Any, any_phase: bool = False) -> Any:
        mirrored = xp.conj(a.mT)
        return getattr(xp.linalg, name)(xp.where(a == mirrored, a, a / 2 + mirrored / 2))

    return kernel


def _lower_half(x: Tensor) -> Tensor:
    return where(is_diagonal(x), x / 2, tril(x))


def _cholesky_vjp(g: Tensor, y: Tensor, _a: Any) -> Tensor:
    inverse = inv(y)
    return hermitian_part(adjoint(inverse) @ _lower_half(adjoint(y) @ g) @ inverse)


def _cholesky_jvp(t: Tensor, y: Tensor, _a: Any) -> Tensor:
    inverse = inv(y)
    return y @ _lower_half(inverse @ hermitian_part(t) @ adjoint(inverse))


cholesky = linalg_op(
    "cholesky",
    _rules.unchanged,
    Separate([_cholesky_vjp], [_cholesky_jvp]),
    _on_hermitian_part("cholesky"),
)


def _noise(values: Tensor) -> Tensor:
    """How far rounding may have moved the eigenvalues or singular values of each matrix."""
    return largest(abs(values), (-1,)) * (2 * values.shape[-1] * epsilon(values))


def _reciprocal_gaps(values: Tensor) -> tuple[Tensor, Tensor]:
    """`1 / (values[j] - values[i])`, or 0 where they are equal; and which values are repeated."""
    gaps = values[..., None, :] - values[..., None]
    is_tie = abs(gaps) <= _noise(values)[..., None]
    reciprocals = where(is_tie, 0, 1 / where(is_tie, 1, gaps))
    return reciprocals, any(is_tie & ~is_diagonal(values), axis=-1)


def _is_used(g: Tensor) -> Tensor:
    """For each column of a factor, whether its cotangent says that the result depends on it."""
    return any(g != 0, axis=-2)


def _repeated(name: str) -> str:
    return (
        f"the eigenvectors from {name} have no derivative where an eigenvalue is repeated. Use "
        "only the vectors of distinct eigenvalues, in reverse mode, or perturb the matrix."
    )


def _ignoring_phase(name: str, x: Tensor, overlaps: Tensor) -> Tensor:
    """`overlaps` has the inner products of some vectors with their cotangents on its diagonal."""
    if not is_complex(overlaps):
        return x
    limit = epsilon(overlaps) ** 0.5 * (1 + largest(abs(overlaps)))
    return unless(
        abs(imag(diagonal_of(overlaps))) > limit[..., 0],
        x,
        f"a complex vector from {name} is defined only up to a factor exp(i * phase), and the "
        "result depends on that phase, so it has no derivative. Use a function of the vector that "
        "does not, such as abs(v) or v @ conj(v).mT.",
    )


def _phase_change(name: str, v: Tensor, change: Tensor, is_anchor: Tensor | None = None) -> Any:
    """LAPACK fixes the phase of each column of `v` by making one element real: the first, unless
    `is_anchor` marks another. `change - v * result` keeps it so."""
    if not is_complex(v) or not v.size:
        return 0
    anchor, moved = (
        x[..., :1, :] if is_anchor is None else sum(where(is_anchor, x, 0), axis=-2, keepdims=True)
        for x in (v, change)
    )
    is_loose = (abs(anchor) <= epsilon(v) ** 0.5) | (abs(imag(anchor)) > 8 * epsilon(v))
    reason = (
        f"a complex vector from {name} is defined only up to a factor exp(i * phase), and at this "
        "matrix that phase has no derivative. Use reverse mode, with a function that ignores it."
    )
    return imaginary_part(unless(is_loose, moved, reason) / where(is_loose, 1, anchor))


def _eigh_vjp(gs: Any, y: Any, _a: Any, any_phase: bool = False) -> Tensor:
    v, (gaps, is_repeated) = y[1], _reciprocal_gaps(y[0])
    overlaps = adjoint(v) @ unless(is_repeated & _is_used(gs[1]), gs[1], _repeated("eigh"))
    inner = diagonal_matrix(gs[0]) + _ignoring_phase("eigh", gaps, overlaps) * overlaps
    return hermitian_part(v @ inner @ adjoint(v))


def _eigh_jvp(t: Tensor, y: Any, _a: Any, any_phase: bool = False) -> tuple[Tensor, Any]:
    v, (gaps, is_repeated) = y[1], _reciprocal_gaps(y[0])
    turned = adjoint(v) @ hermitian_part(t) @ v

    def vectors() -> Tensor:
        change = v @ unless(is_repeated, gaps * turned, _repeated("eigh"))
        return change if any_phase else change - v * _phase_change("eigh", v, change)

    return real(diagonal_of(turned)), or_missing(vectors)


def _eigvalsh_vjp(g: Tensor, _y: Any, a: Tensor) -> Tensor:
    v = eigh(a, any_phase=True)[1]
    return (v * g[..., None, :]) @ adjoint(v)


def _eigvalsh_jvp(t: Tensor, _y: Any, a: Tensor) -> Tensor:
    v = eigh(a, any_phase=True)[1]
    return real(sum(conj(v) * (t @ v), axis=-2))


eigh = linalg_op(
    "eigh",
    lambda a, any_phase=False: [(a.shape[:-1], real_dtype(a)), (a.shape, a.dtype)],
    Separate([_eigh_vjp], [_eigh_jvp]),
    _on_hermitian_part("eigh"),
)
eigvalsh = linalg_op(
    "eigvalsh",
    lambda a: (a.shape[:-1], real_dtype(a)),
    Separate([_eigvalsh_vjp], [_eigvalsh_jvp]),
    _on_hermitian_part("eigvalsh"),
)


def _eig_kernel(xp: Any, a: Any) -> tuple[Any, ...]:
    """NumPy gives real results where it can, and a dtype must not depend on values."""
    dtype = xp.result_type(a.dtype, xp.complex64)
    return tuple(xp.astype(part, dtype) for part in xp.linalg.eig(a))


def _eig_rule(a: Tensor) -> Any:
    dtype = np.result_type(a.dtype.dtype, np.complex64)
    return [(a.shape[:-1], dtype), (a.shape, dtype)]


def _independent(v: Tensor) -> Tensor:
    return unless(
        svdvals(v)[..., -1:] <= epsilon(v) ** 0.75,
        v,
        "eig has no derivative at a matrix that cannot be diagonalised.",
    )


def _eig_vjp(gs: Any, y: Any, _a: Any) -> Tensor:
    vh, (gaps, is_repeated) = adjoint(_independent(y[1])), _reciprocal_gaps(y[0])
    overlaps = vh @ unless(is_repeated & _is_used(gs[1]), gs[1], _repeated("eig"))
    across = overlaps - (vh @ y[1]) * real(diagonal_of(overlaps))[..., None, :]
    inner = diagonal_matrix(gs[0]) + _ignoring_phase("eig", conj(gaps), overlaps) * across
    return solve(vh, inner @ vh)


def _eig_jvp(t: Tensor, y: Any, _a: Any) -> tuple[Tensor, Any]:
    v, (gaps, is_repeated) = _independent(y[1]), _reciprocal_gaps(y[0])
    turned = solve(v, t @ v)

    def vectors() -> Tensor:
        change = v @ unless(is_repeated, gaps * turned, _repeated("eig"))
        change = change - v * sum(conj(v) * change, axis=-2, keepdims=True)  # they stay of length 1
        # The anchor is the largest element. For a real matrix, a real vector stays real anyway.
        size = where(imag(v) == 0, abs(v), 0)
        return change - v * _phase_change("eig", v, change, size == largest(size, (-2,)))

    return diagonal_of(turned), or_missing(vectors)


eig = linalg_op("eig", _eig_rule, Separate([_eig_vjp], [_eig_jvp]), _eig_kernel)

_DEGENERATE = (
    "the singular vectors from svd have no derivative where a singular value is repeated or zero. "
    "Use only the vectors of the other values, in reverse mode, or use linalg.svdvals."
)


def _beyond_the_rank(name: str, remedy: str) -> str:
    return (
        f"the vectors that {name} adds to make a factor square are not unique, so they have no "
        f"derivative. Pass {remedy}."
    )


_FULL_SVD = _beyond_the_rank("svd", "full_matrices=False")
_COMPLETE_QR = _beyond_the_rank("qr", "mode='reduced'")


def _leading(g: Tensor, k: int, reason: str) -> Tensor:
    """The first `k` columns of a cotangent, whose others have to be zero."""
    return g if g.shape[-1] == k else unless(g[..., k:] != 0, g[..., :k], reason)


def _svd_weights(s: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`1 / (s[j]**2 - s[i]**2)` and `1 / s` as a row, with 0 for 1 / 0; and where that happens."""
    (gaps, is_repeated), is_zero = _reciprocal_gaps(s), s <= _noise(s)
    sums = where(gaps == 0, 1, s[..., None, :] + s[..., None])
    reciprocals = where(is_zero, 0, 1 / where(is_zero, 1, s))
    return gaps / sums, reciprocals[..., None, :], is_repeated | is_zero


def _svd_vjp(gs: Any, y: Any, _a: Any, full_matrices: bool, any_phase: bool = False) -> Tensor:
    s, k = y[1], y[1].shape[-1]
    u, v = y[0][..., :k], adjoint(y[2])[..., :k]
    gu, gv = _leading(gs[0], k, _FULL_SVD), _leading(adjoint(gs[2]), k, _FULL_SVD)
    weights, over_s, is_degenerate = _svd_weights(s)
    weights = unless(is_degenerate & (_is_used(gu) | _is_used(gv)), weights, _DEGENERATE)
    left, right = adjoint(u) @ gu, adjoint(v) @ gv
    inner = _ignoring_phase("svd", weights, left + right) * (
        (left - adjoint(left)) * s[..., None, :] + s[..., None] * (right - adjoint(right))
    )
    inner = inner + diagonal_matrix(gs[1] + imaginary_part(diagonal_of(left)) * over_s[..., 0, :])
    outside_u, outside_v = (gu - u @ left) * over_s, (gv - v @ right) * over_s
    return (u @ inner + outside_u) @ adjoint(v) + u @ adjoint(outside_v)


def _svd_jvp(
    t: Tensor, y: Any, _a: Any, full_matrices: bool, any_phase: bool = False
) -> tuple[Any, Tensor, Any]:
    s, k = y[1], y[1].shape[-1]
    u, v = y[0][..., :k], adjoint(y[2])[..., :k]
    turned, row, column = adjoint(u) @ t @ v, s[..., None, :], s[..., None]
    weights, over_s, is_degenerate = _svd_weights(s)
    weights = or_missing(partial(unless, is_degenerate, weights, _DEGENERATE))
    ds = real(diagonal_of(turned))
    if isinstance(weights, Missing):
        return weights, ds, weights
    phase = where(is_diagonal(s), imaginary_part(turned) * over_s, 0)
    du = u @ (weights * (turned * row + column * adjoint(turned)) + phase)
    dv = v @ (weights * (column * turned + adjoint(turned) * row))
    du = du + (t @ v - u @ turned) * over_s
    dv = dv + (adjoint(t) @ u - v @ adjoint(turned)) * over_s
    if is_complex(u) and not any_phase:
        anchored = (u, du) if u.shape[-2] < v.shape[-2] else (v, dv)
        turn = or_missing(partial(_phase_change, "svd", *anchored))
        if isinstance(turn, Missing):
            return turn, ds, turn
        du, dv = du - u * turn, dv - v * turn
    dvh, extra = adjoint(dv), Missing(_FULL_SVD)
    return du if du.shape == y[0].shape else extra, ds, dvh if dvh.shape == y[2].shape else extra


def _svd_rule(a: Tensor, full_matrices: bool, any_phase: bool = False) -> Any:
    *batch, m, n = a.shape
    k = min(m, n)
    left, right = ((m, m), (n, n)) if full_matrices else ((m, k), (k, n))
    return [((*batch, *left), a.dtype), ((*batch, k), real_dtype(a)), ((*batch, *right), a.dtype)]


def _svdvals_vjp(g: Tensor, _y: Any, a: Tensor) -> Tensor:
    u, _, vh = svd(a, full_matrices=False, any_phase=True)
    return (u * g[..., None, :]) @ vh


def _svdvals_jvp(t: Tensor, _y: Any, a: Tensor) -> Tensor:
    u, _, vh = svd(a, full_matrices=False, any_phase=True)
    return real(sum(conj(u) * (t @ adjoint(vh)), axis=-2))


svd = linalg_op(
    "svd",
    _svd_rule,
    Separate([_svd_vjp], [_svd_jvp]),
    lambda xp, a, full_matrices, any_phase=False: xp.linalg.svd(a, full_matrices=full_matrices),
)
svdvals = linalg_op(
    "svdvals", lambda a: _svd_rule(a, False)[1], Separate([_svdvals_vjp], [_svdvals_jvp])
)


def _reduced(y: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Q and R of the reduced factorization, and the inverse of the square block of R."""
    k = min(y[1].shape[-2:])
    q, r = y[0][..., :k], y[1][..., :k, :]
    pivots = diagonal_of(r)
    reason = "qr has no derivative where the leading columns of a matrix are linearly dependent."
    return q, r, inv(unless(abs(pivots) <= _noise(pivots), r[..., :k], reason))


def _with_imaginary_diagonal(x: Tensor, source: Tensor) -> Tensor:
    """LAPACK keeps the diagonal of R real, so the phase of each column goes to Q."""
    return x + where(is_diagonal(x), imaginary_part(source), 0) if is_complex(x) else x


def _qr_vjp(gs: Any, y: Any, _a: Any, mode: str) -> Tensor:
    q, r, inverse = _reduced(y)
    gq, gr = _leading(gs[0], q.shape[-1], _COMPLETE_QR), triu(gs[1][..., : q.shape[-1], :])
    overlaps = adjoint(q) @ gq
    rotation = overlaps - gr @ adjoint(r)
    inner = _with_imaginary_diagonal(tril(rotation - adjoint(rotation), k=-1), rotation) - overlaps
    return q @ gr + resized((gq + q @ inner) @ adjoint(inverse), -1, r.shape[-1])


def _qr_jvp(t: Tensor, y: Any, _a: Any, mode: str) -> tuple[Any, Tensor]:
    q, r, inverse = _reduced(y)
    scaled = t[..., : q.shape[-1]] @ inverse
    turned = adjoint(q) @ scaled
    below = tril(turned, k=-1)
    rotation = _with_imaginary_diagonal(below - adjoint(below), turned)
    dq = q @ (rotation - turned) + scaled if q.shape == y[0].shape else Missing(_COMPLETE_QR)
    return dq, resized(triu(adjoint(q) @ t - rotation @ r), -2, y[1].shape[-2])


def _qr_rule(a: Tensor, mode: str) -> Any:
    *batch, m, n = a.shape
    k = m if mode == "complete" else min(m, n)
    return [((*batch, m, k), a.dtype), ((*batch, k, n), a.dtype)]


qr = linalg_op("qr", _qr_rule, Separate([_qr_vjp], [_qr_jvp]))
