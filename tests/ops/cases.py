"""One table of calls that covers every op. Each is a function of a namespace and some arrays."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    name: str
    call: Callable
    shapes: tuple
    kinds: str
    """Which dtypes it is for: b, i, f and c, as in NumPy."""
    span: tuple = (-2.0, 2.0)
    standard: bool = True
    """Whether array-api-strict takes it."""

    def arrays(self, dtype):
        random, dtype = np.random.default_rng(sum(self.name.encode())), np.dtype(dtype)
        return [draw(random, shape, dtype, self.span) for shape in self.shapes]


def draw(random, shape, dtype, span):
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(random.integers(1, 5, shape), dtype)
    values = random.uniform(*span, shape)
    return np.asarray(
        values + 1j * random.uniform(0.2, 1, shape) if dtype.kind == "c" else values, dtype
    )


def named(names, shapes, kinds, span=(-2.0, 2.0)):
    return [
        Case(name, lambda xp, *a, name=name: getattr(xp, name)(*a), shapes, kinds, span)
        for name in names.split()
    ]


def reductions(names, kinds):
    options = [{}, {"axis": 1}, {"axis": (0, -1), "keepdims": True}]
    return [
        Case(f"{name}-{i}", lambda xp, x, n=name, o=o: getattr(xp, n)(x, **o), ((2, 3, 2),), kinds)
        for name in names.split()
        for i, o in enumerate(options)
    ]


def case(name, kinds, shapes, call, **more):
    return Case(name, call, tuple(shapes), kinds, **more)


ONE, TWO, M = ((3,),), ((2, 1), (3,)), [(2, 3)]
POSITIVE = (0.3, 2.0)

CASES = [
    *named("abs negative positive square sign round conj real", ONE, "ifc"),
    *named("asinh atan cos cosh exp expm1 sin sinh tanh", ONE, "fc"),
    *named("acos asin atanh tan", ONE, "fc", (-0.8, 0.8)),
    *named("log log1p log2 log10 sqrt reciprocal", ONE, "fc", POSITIVE),
    *named("acosh", ONE, "fc", (1.2, 3.0)),
    *named("imag", ONE, "c"),
    *named("ceil floor trunc", ONE, "if"),
    *named("isfinite isinf isnan", ONE, "ifc"),
    *named("signbit", ONE, "f"),
    *named("logical_not", ONE, "b"),
    *named("bitwise_invert", ONE, "bi"),
    *named("add subtract multiply equal not_equal", TWO, "ifc"),
    *named("divide", TWO, "fc", POSITIVE),
    *named("pow", TWO, "ifc", POSITIVE),
    *named("floor_divide remainder maximum minimum", TWO, "if"),
    *named("greater greater_equal less less_equal", TWO, "if"),
    *named("atan2 copysign hypot logaddexp nextafter", TWO, "f"),
    *named("logical_and logical_or logical_xor", TWO, "b"),
    *named("bitwise_and bitwise_or bitwise_xor", TWO, "bi"),
    *named("bitwise_left_shift bitwise_right_shift", TWO, "i"),
    *reductions("sum prod", "ifc"),
    *reductions("max min", "if"),
    *reductions("mean", "fc"),
    *reductions("var std", "f"),
    *reductions("all any count_nonzero", "bif"),
    *named("argmax argmin sort argsort", M, "if"),
    *named("tril triu matrix_transpose flip zeros_like ones_like", M, "bifc"),
    *named("unstack", M, "bifc"),
    *named("nonzero", M, "bi"),
    *named("unique_all unique_counts unique_inverse", M, "i"),
    *named("isin", TWO, "i"),
    *named("broadcast_arrays", TWO, "ifc"),
    *named("meshgrid", ((2,), (3,), (2,)), "if"),
    case("unique_values", "i", M, lambda xp, x: xp.sort(xp.unique_values(x))),
    case("numbers", "fc", M, lambda xp, x: (2 - x) * 3.0 + 1 / (x + 5) + 2**x + x**2 + x**3 + x**0),
    case("number-first", "f", M, lambda xp, x: xp.maximum(0.1, x) + xp.atan2(1.0, x) + 7 % (x + 3)),
    case("number-second", "f", M, lambda xp, x: xp.copysign(x, -1.0) + xp.hypot(x, 2.0) + x % 1.5),
    case("operators", "i", TWO, lambda xp, a, b: (-a // b + (a << b)) ^ (~a & (b >> 1) | abs(+a))),
    case("comparisons", "if", TWO, lambda xp, a, b: [a < b, a <= b, a == b, a != b, a > b, a >= b]),
    case("where", "ifc", TWO, lambda xp, a, b: xp.where(xp.asarray([True, False, True]), a, b)),
    case("where-number", "f", M, lambda xp, x: xp.where(x > 0, x, 0.0)),
    case("clip", "f", [(6,), (6,), ()], lambda xp, x, a, b: xp.clip(x, a / 2 - 1, b / 9 + 0.5)),
    case("clip-one-side", "if", M, lambda xp, x: xp.clip(x, max=1)),
    case("astype", "f", M, lambda xp, x: xp.astype(x, xp.complex128)),
    case("astype-down", "ib", M, lambda xp, x: xp.astype(x, xp.float32)),
    case("copy", "ifc", M, lambda xp, x: xp.asarray(x, copy=True)),
    case("mixed-complex", "f", TWO, lambda xp, a, b: xp.exp(a * 1j) * b + xp.abs(b + a * 2j)),
    case("matmul", "ifc", [(2, 3), (3, 2)], lambda xp, a, b: a @ b),
    case("matmul-vectors", "fc", [(3,), (3,)], lambda xp, a, b: a @ b),
    case("matmul-left-vector", "fc", [(3,), (2, 3, 2)], lambda xp, a, b: a @ b),
    case("matmul-right-vector", "fc", [(2, 2, 3), (3,)], lambda xp, a, b: a @ b),
    case("matmul-batched", "fc", [(2, 1, 1, 2), (2, 2, 2)], lambda xp, a, b: a @ b),
    case("matmul-shared", "fc", [(2, 2, 3), (3, 2)], lambda xp, a, b: a @ b),
    case("tensordot", "ifc", [(2, 2, 2), (2, 2)], lambda xp, a, b: xp.tensordot(a, b)),
    case(
        "tensordot-pairs",
        "f",
        [(2, 3), (2, 2)],
        lambda xp, a, b: xp.tensordot(a, b, axes=([0], [1])),
    ),
    case("tensordot-outer", "f", [(2,), (3,)], lambda xp, a, b: xp.tensordot(a, b, axes=0)),
    case("vecdot", "ifc", [(2, 3), (3,)], lambda xp, a, b: xp.vecdot(a, b)),
    case("vecdot-axis", "f", [(2, 3), (2, 1)], lambda xp, a, b: xp.vecdot(a, b, axis=-2)),
    case("reshape", "bifc", M, lambda xp, x: xp.reshape(x.T, (-1,))),
    case("permute_dims", "fc", [(2, 1, 3)], lambda xp, x: xp.permute_dims(x, (2, 0, 1))),
    case("moveaxis", "f", [(2, 1, 3)], lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0))),
    case("expand_dims", "f", M, lambda xp, x: xp.expand_dims(x, axis=(0, -1))),
    case("squeeze", "f", [(1, 3, 1)], lambda xp, x: xp.squeeze(x, axis=(0, 2))),
    case("broadcast_to", "ifc", [(2, 1)], lambda xp, x: xp.broadcast_to(x, (2, 2, 3))),
    case("flip-axis", "f", M, lambda xp, x: xp.flip(x, axis=-1)),
    case("concat", "bifc", [(2, 1), (2, 2)], lambda xp, a, b: xp.concat([a, b, a], axis=-1)),
    case("concat-flat", "f", TWO, lambda xp, a, b: xp.concat([a, b], axis=None)),
    case("stack", "ifc", [(2,), (2,)], lambda xp, a, b: xp.stack([a, b], axis=1)),
    case("unstack-one-used", "f", M, lambda xp, x: xp.unstack(x, axis=1)[1]),
    case("roll", "ifc", M, lambda xp, x: xp.roll(x, (1, -1), axis=(0, 1))),
    case("roll-flat", "f", M, lambda xp, x: xp.roll(x, 2)),
    case("repeat", "ifc", M, lambda xp, x: xp.repeat(x, 2, axis=1)),
    case("repeat-counts", "f", M, lambda xp, x: xp.repeat(x, xp.asarray([2, 0, 1]), axis=1)),
    case("tile", "ifc", [(2,)], lambda xp, x: xp.tile(x, (2, 2))),
    case("tril-k", "f", M, lambda xp, x: xp.tril(x, k=1) + 2 * xp.triu(x, k=2)),
    case("slices", "bifc", [(3, 4)], lambda xp, x: x[::-2, None, 1:3]),
    case("slices-back", "f", [(2, 5)], lambda xp, x: x[..., 3:0:-2]),
    case("element", "fc", M, lambda xp, x: x[1, -1]),
    case("gather", "fc", M, lambda xp, x: x[xp.asarray([0, 1, 0]), xp.asarray([2, 1, 2])]),
    case(
        "gather-mixed", "f", [(2, 3, 2)], lambda xp, x: x[1, :, xp.asarray([0, 0])], standard=False
    ),
    case("mask", "fc", M, lambda xp, x: x[xp.asarray([[True, False, True], [False, True, True]])]),
    case("take", "ifc", M, lambda xp, x: xp.take(x, xp.asarray([2, 2, -3]), axis=1)),
    case(
        "take_along_axis",
        "fc",
        M,
        lambda xp, x: xp.take_along_axis(x, xp.asarray([[1, 1], [0, 2]])),
    ),
    case("sort-descending", "if", [(4, 2)], lambda xp, x: xp.sort(x, axis=0, descending=True)),
    case("argsort-descending", "i", [(9,)], lambda xp, x: xp.argsort(x, descending=True)),
    case("argmax-axis", "if", M, lambda xp, x: xp.argmax(x, axis=0, keepdims=True)),
    case(
        "searchsorted",
        "if",
        [(5,), (3,)],
        lambda xp, a, b: xp.searchsorted(xp.sort(a), b, side="right"),
    ),
    case("sorter", "f", [(5,), (3,)], lambda xp, a, b: xp.searchsorted(a, b, sorter=xp.argsort(a))),
    case(
        "var-corrected",
        "f",
        M,
        lambda xp, x: xp.var(x, axis=1, correction=1) + xp.std(x, correction=1),
    ),
    case("sum-dtype", "i", M, lambda xp, x: xp.sum(x, axis=0, dtype=xp.float32)),
    case("sum-no-axes", "f", M, lambda xp, x: xp.sum(x, axis=())),
    case(
        "cumulative_sum", "ifc", M, lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True)
    ),
    case("cumulative_prod", "ifc", [(5,)], lambda xp, x: xp.cumulative_prod(x)),
    case(
        "cumulative_prod-axis",
        "f",
        M,
        lambda xp, x: xp.cumulative_prod(x, axis=0, include_initial=True),
    ),
    case("diff", "ifc", [(4,), (1,)], lambda xp, x, p: xp.diff(x, n=2, prepend=p)),
    case(
        "full", "f", ONE, lambda xp, x: x + xp.full((2, 1), 3.0, dtype=x.dtype) * xp.full_like(x, 2)
    ),
    case(
        "empty",
        "f",
        ONE,
        lambda xp, x: xp.concat([x, xp.empty(0, dtype=x.dtype), xp.empty_like(x[:0])]),
    ),
    case("eye", "f", ONE, lambda xp, x: xp.eye(2, 3, k=1, dtype=x.dtype) @ x),
    case("arange", "f", ONE, lambda xp, x: x * xp.arange(1, 2.4, 0.5, dtype=x.dtype)),
    case(
        "linspace", "f", ONE, lambda xp, x: x * xp.linspace(0, 1, 3, endpoint=False, dtype=x.dtype)
    ),
]


def linalg(name, shapes, call, kinds="fc"):
    return case(f"linalg-{name}", kinds, shapes, lambda xp, *a: call(xp, xp.linalg, *a))


def adjoint(xp, x):
    return xp.conj(x).mT


def regular(xp, x):
    return x / 4 + xp.eye(x.shape[-1], dtype=x.dtype)


def rebuilt(xp, left, values, right):
    """A function of a factorization that does not depend on the signs and phases of its vectors."""
    return (left * xp.sin(values)[..., None, :]) @ right


def from_eigh(xp, la, x):
    w, v = la.eigh(x + adjoint(xp, x))
    return w, rebuilt(xp, v, w, adjoint(xp, v))


def from_eig(xp, la, x):
    w, v = la.eig(x)
    return rebuilt(xp, v, w, la.inv(v)), rebuilt(xp, v, w, adjoint(xp, v))


def from_svd(xp, la, x, **options):
    u, s, vh = la.svd(x, **options)
    return s, rebuilt(xp, u, s, vh), xp.abs(u), xp.abs(vh)


def fourier(name, kinds, shape, **options):
    def call(xp, x):
        return getattr(xp.fft, name.partition("-")[0])(x, **options)

    return case(f"fft-{name}", kinds, [shape], call)


SQUARES, TALL, WIDE = [(2, 2, 2)], [(3, 2)], [(1, 2, 3)]

CASES += [
    linalg("inv", SQUARES, lambda xp, la, x: la.inv(regular(xp, x))),
    linalg("det", [(1, 3, 3)], lambda xp, la, x: la.det(x)),
    linalg("slogdet", SQUARES, lambda xp, la, x: la.slogdet(regular(xp, x))),
    linalg("solve", [(2, 2), (2, 2, 1)], lambda xp, la, a, b: la.solve(regular(xp, a), b)),
    linalg("solve-vector", [*SQUARES, (2,)], lambda xp, la, a, b: la.solve(regular(xp, a), b)),
    linalg("pinv-tall", TALL, lambda xp, la, x: la.pinv(x)),
    linalg("pinv-wide", WIDE, lambda xp, la, x: la.pinv(x, rtol=1e-6)),
    linalg("cholesky", WIDE, lambda xp, la, x: la.cholesky(x @ adjoint(xp, x), upper=True)),
    linalg("eigh", [(1, 3, 3)], from_eigh),
    linalg("eigvalsh", SQUARES, lambda xp, la, x: la.eigvalsh(x + adjoint(xp, x))),
    linalg("eig", SQUARES, from_eig),
    linalg("eigvals", [(3, 3)], lambda xp, la, x: xp.sum(xp.sin(la.eigvals(x)))),
    linalg("svd", [(2, 2)], from_svd),
    linalg("svd-tall", TALL, lambda xp, la, x: from_svd(xp, la, x, full_matrices=False)),
    linalg("svd-wide", WIDE, lambda xp, la, x: from_svd(xp, la, x, full_matrices=False)),
    linalg("svdvals", WIDE, lambda xp, la, x: la.svdvals(x)),
    linalg("qr-tall", TALL, lambda xp, la, x: la.qr(x)),
    linalg("qr-wide", WIDE, lambda xp, la, x: la.qr(x, mode="complete")),
    linalg("matrix_rank", WIDE, lambda xp, la, x: la.matrix_rank(x)),
    linalg("matrix_power", [(2, 2)], lambda xp, la, x: la.matrix_power(regular(xp, x), -3)),
    linalg("cross", [(2, 3), (3,)], lambda xp, la, a, b: la.cross(a, b), "if"),
    linalg("outer", [(2,), (3,)], lambda xp, la, a, b: la.outer(a, b), "if"),
    linalg("trace", WIDE, lambda xp, la, x: (la.trace(x, offset=1), la.diagonal(x)), "if"),
    linalg(
        "vector_norm",
        M,
        lambda xp, la, x: [la.vector_norm(x, axis=1, ord=p) for p in (2, 3, -1, 0, xp.inf)],
    ),
    linalg(
        "matrix_norm",
        M,
        lambda xp, la, x: [la.matrix_norm(x, ord=p) for p in ("fro", "nuc", -2, 1, -xp.inf)],
        "f",
    ),
    fourier("fft", "c", (3, 2), n=4, axis=0),
    fourier("ifft", "c", (4,), n=3, norm="ortho"),
    fourier("rfft", "f", (2, 3), n=4, norm="forward"),
    fourier("irfft-even", "c", (3, 2), axis=0),
    fourier("irfft-odd", "c", (4,), n=5, norm="ortho"),
    fourier("hfft", "c", (3,), n=6),
    fourier("ihfft", "f", (5,)),
    fourier("fftn", "c", (2, 2), s=(3, -1), axes=(1, 0)),
    fourier("ifftn", "c", (2, 2)),
    fourier("rfftn", "f", (2, 3)),
    fourier("irfftn", "c", (2, 2), s=(3, 3), axes=(0, 1)),
    fourier("fftshift", "f", (2, 3)),
    fourier("ifftshift", "f", (2, 3), axes=1),
    case("fft-fftfreq", "f", ONE, lambda xp, x: x * xp.fft.fftfreq(3, d=0.5, dtype=x.dtype)),
    case("fft-rfftfreq", "f", ONE, lambda xp, x: x * xp.fft.rfftfreq(4, dtype=x.dtype)),
]

DTYPES = {
    "b": ["bool"],
    "i": ["int64", "int8", "uint16"],
    "f": ["float64", "float32"],
    "c": ["complex128", "complex64"],
}


def results_of(value):
    return list(value) if isinstance(value, tuple | list) else [value]
