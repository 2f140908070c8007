"""Linear algebra and Fourier transforms: PyTorch's gradients, and points that have none."""

import numpy as np
import pytest
import scipy.special
import torch

import dlbridge as dl
import dlbridge.ops as xp

la = xp.linalg
random = np.random.default_rng(0)


def draw(*shape, kind=float):
    real, imaginary = random.standard_normal((2, *shape))
    return real + 1j * imaginary if kind is complex else real


HERMITIAN = {
    "cholesky": lambda m, x: m.linalg.cholesky(x),
    "eigvalsh": lambda m, x: m.linalg.eigvalsh(x),
    "eigh": lambda m, x: abs(m.linalg.eigh(x).eigenvectors),
}
GENERAL = {
    "inv": lambda m, x: m.linalg.inv(x),
    "det": lambda m, x: m.linalg.det(x),
    "slogdet": lambda m, x: sum(m.linalg.slogdet(x)),
    "solve": lambda m, x: m.linalg.solve(x, x[0, :, :2] ** 2),
    "pinv": lambda m, x: m.linalg.pinv(x[..., :3]),
    "qr": lambda m, x: m.linalg.qr(x[..., :3]).Q + m.linalg.qr(x[..., :3, :]).R.mT,
    "svd": lambda m, x: abs(m.linalg.svd(x[..., :3], full_matrices=False).U),
    "eig": lambda m, x: m.sum(abs(m.linalg.eig(x).eigenvectors), axis=-1),
    "fftn": lambda m, x: m.fft.fftn(x, norm="ortho"),
    "irfftn": lambda m, x: m.fft.irfftn(x),
}


@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("name", HERMITIAN | GENERAL)
def test_gradients_of_batches_are_those_of_pytorch(name, kind):
    f, x = (HERMITIAN | GENERAL)[name], draw(2, 5, 5, kind=kind)
    x = x @ x.conj().mT if name in HERMITIAN else x
    leaf = torch.tensor(x, requires_grad=True)
    y = f(torch, leaf)
    g = draw(*y.shape, kind=complex if y.is_complex() else float)
    (expected,) = torch.autograd.grad(y, leaf, torch.tensor(g))
    expected = (expected + expected.mH) / 2 if name in HERMITIAN else expected
    (found,) = dl.vjp(lambda x: f(xp, x), x)[1](g)
    np.testing.assert_allclose(found, expected.resolve_conj(), rtol=1e-6, atol=1e-8)


REPEATED, RANK_ONE, TALL = np.diag([1.0, 1.0, 3.0]), np.ones((3, 3)), draw(3, 2)
UNDEFINED = {
    "eigh": (lambda x: la.eigh(x)[1], REPEATED, "eigenvalue is repeated"),
    "eig": (lambda x: xp.abs(la.eig(x)[1]), REPEATED, "eigenvalue is repeated"),
    "defective": (lambda x: xp.abs(la.eigvals(x)), np.triu(RANK_ONE), "cannot be diagonalised"),
    "svd": (lambda x: la.svd(x).Vh, RANK_ONE, "repeated or zero"),
    "full svd": (lambda x: la.svd(x).U, TALL, "full_matrices=False"),
    "qr": (lambda x: la.qr(x).R, RANK_ONE, "linearly dependent"),
    "complete qr": (lambda x: la.qr(x, mode="complete").Q, TALL, "mode='reduced'"),
    "slogdet": (lambda x: la.slogdet(x)[1], RANK_ONE, "at a singular matrix"),
    "pinv": (lambda x: la.pinv(x, rtol=0.5), REPEATED, "drops singular values"),
    "det twice": (dl.grad(la.det), RANK_ONE, "no second derivative of det"),
    "det twice, singular but for rounding": (
        dl.grad(la.det),
        np.arange(1, 10).reshape(3, 3) / 10,
        "no second derivative of det",
    ),
    "pinv of small values": (
        lambda x: la.pinv(x, rtol=np.array(1.5e-9)),
        np.diag([1, 2e-9, 1e-9]),
        "drops singular values",
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", UNDEFINED)
def test_a_derivative_that_does_not_exist_is_an_error_if_the_result_depends_on_it(name):
    f, x, message = UNDEFINED[name]
    with pytest.raises(RuntimeError, match=message):
        dl.grad(lambda x: xp.sum(f(x)))(x)
    with pytest.raises(RuntimeError, match=message):
        dl.jvp(f, (x,), (x,))
    dl.check_gradients(lambda x: (f(x), xp.sin(x))[1] if "twice" not in name else x, (x,), order=1)


def test_a_traced_derivative_that_does_not_exist_is_nan():
    f = dl.trace(dl.grad(lambda x: xp.sum(la.eigh(x)[1])))
    assert np.isnan(f(REPEATED)).all() and np.isfinite(f(np.diag([1.0, 2.0, 3.0]))).all()


@pytest.mark.parametrize("f", [la.eigh, la.eig, la.svd])
def test_a_result_that_depends_on_the_phase_of_a_vector_has_no_gradient(f):
    with pytest.raises(RuntimeError, match="depends on that phase"):
        dl.grad(lambda x: xp.sum(xp.real(f(x)[-1])))(draw(3, 3, kind=complex))


DEFINED = {
    "the vector of a distinct eigenvalue": (lambda x: la.eigh(x)[1][:, 2] ** 2, REPEATED),
    "the first singular vector": (lambda x: la.svd(x).U[:, 0] ** 2, RANK_ONE),
    "the leading columns of a full factor": (lambda x: la.svd(x).U[:, :2] ** 2, TALL),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", DEFINED)
def test_the_parts_of_a_degenerate_factorization_that_have_a_gradient_get_it(name):
    f, x = DEFINED[name]
    dl.check_gradients(f, (x,), order=1, modes=["reverse"])


@pytest.mark.filterwarnings("error")
def test_values_have_derivatives_where_vectors_have_none():
    dl.check_gradients(lambda x: xp.sum(la.eigh(x)[0] ** 3), (REPEATED,), order=1)
    dl.check_gradients(lambda x: (la.svd(x).S, la.qr(x, mode="complete").R), (TALL,), order=1)
    for singular in (RANK_ONE, np.arange(9.0).reshape(3, 3), np.zeros((2, 2))):
        dl.check_gradients(la.det, (singular,), order=1)
    assert dl.grad(la.vector_norm)(np.zeros(2)).tolist() == [0, 0]


def test_pinv_follows_a_matrix_that_keeps_its_low_rank():
    dl.check_gradients(lambda a, b: la.pinv(a @ b, rtol=1e-9), (draw(3, 1), draw(1, 2)))


def test_pinv_of_an_ill_conditioned_matrix_has_the_gradient_of_inv():
    u, _, vh = np.linalg.svd(np.random.default_rng(0).standard_normal((5, 5)))
    x = (u * [1, 1, 1, 1e-10, 1e-10]) @ vh
    found, expected = (dl.grad(lambda x, f=f: xp.sum(f(x)))(x) for f in (la.pinv, la.inv))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", [0.5, -1, -2])
@pytest.mark.parametrize("x", [[0.0, 0.0], [0.0, 2.0], [-1.0, 2.0]])
def test_norms_of_low_order_have_a_gradient_at_zeros(order, x):
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    norm = torch.linalg.vector_norm(leaf, ord=order)
    expected = torch.autograd.grad(norm, leaf)[0] if norm else np.zeros(2)
    value, found = dl.value_and_grad(la.vector_norm)(np.array(x), ord=order)
    assert value.item() == pytest.approx(norm.item())
    np.testing.assert_allclose(found, expected)


def test_a_matrix_that_is_not_hermitian_stands_for_its_hermitian_part():
    x = draw(3, 3) / 9 + np.eye(3)
    np.testing.assert_allclose(la.eigvalsh(x), np.linalg.eigvalsh((x + x.T) / 2))
    dl.check_gradients(lambda x: (la.cholesky(x), la.eigvalsh(x)), (x,))


ERRORS = [
    (lambda: la.inv(RANK_ONE), np.linalg.LinAlgError, r"linalg.inv\(float64\[3, 3\]\).*Singular"),
    (lambda: la.cholesky(-REPEATED), np.linalg.LinAlgError, "not positive definite"),
    (lambda: la.det(TALL), np.linalg.LinAlgError, "must form square matrices"),
    (lambda: la.inv(xp.eye(2, dtype=xp.bfloat16)), TypeError, "no kernel for bfloat16"),
    (lambda: la.solve(REPEATED, np.ones(2)), ValueError, "as many rows"),
    (lambda: la.qr(TALL, mode="r"), ValueError, "'reduced' or 'complete'"),
    (lambda: la.matrix_norm(TALL, ord=3), ValueError, "ord must be"),
    (lambda: la.cross(TALL, TALL), ValueError, "3 elements"),
    (lambda: xp.fft.rfft(TALL * 1j), TypeError, "for real input"),
    (lambda: xp.fft.fft(TALL, n=0), ValueError, "at least one point"),
    (lambda: xp.fft.fft(TALL, norm="unit"), ValueError, "norm must be"),
    (lambda: xp.fft.fftn(TALL, s=(2,), axes=(0, 1)), ValueError, "differ in length"),
]


@pytest.mark.parametrize(("call", "kind", "message"), ERRORS)
def test_errors_name_the_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, dl.BridgeError)


def test_the_names_of_the_extensions_stay_free_for_ops_of_the_users_own():
    assert dl.register_op("cholesky", lambda xp, x: x + 1)(1.0).item() == 2


def test_an_axis_that_is_transformed_twice_keeps_its_length_as_in_numpy():
    np.testing.assert_allclose(xp.fft.rfftn(TALL, axes=(0, 0)), np.fft.rfftn(TALL, axes=(0, 0)))


def test_the_scaled_bessel_function_has_no_rule_for_complex_numbers():
    assert xp.special.ive(1, dl.asarray(0.4j)).item() == scipy.special.ive(1, 0.4j)
    with pytest.raises(RuntimeError, match="no derivative of scipy.special.ive"):
        dl.jvp(lambda z: xp.special.ive(1, z), (0.4 + 0.7j,), (1.0,))


def hermitian(a):
    return a + a.conj().T


VECTORS = {
    "eigh": (lambda a: la.eigh(a)[1], lambda: hermitian(draw(4, 4, kind=complex))),
    "eig": (lambda a: la.eig(a)[1], lambda: draw(4, 4, kind=complex)),
    "eig, real": (lambda a: la.eig(a)[1], lambda: draw(5, 5)),
    **{
        f"svd {shape} {i}": (
            lambda a, i=i: la.svd(a, full_matrices=False)[i],
            lambda shape=shape: draw(*shape, kind=complex),
        )
        for shape in ((3, 3), (4, 3), (9, 2), (3, 4), (2, 2, 9))
        for i in (0, 2)
    },
}


@pytest.mark.parametrize("name", VECTORS)
def test_the_tangent_of_a_complex_vector_has_its_phase_too(name):
    f, make = VECTORS[name]
    a, change = dl.asarray(make()), dl.asarray(make())
    expected = (f(a + 1e-6 * change) - f(a - 1e-6 * change)) / 2e-6
    np.testing.assert_allclose(dl.jvp(f, (a,), (change,))[1], expected, atol=1e-5)


def test_where_the_phase_jumps_only_the_values_have_a_tangent():
    a, change = dl.asarray(np.diag([1, 3 + 0j])), dl.asarray([[0, 1j], [-1j, 0]])
    for vectors in (lambda a: la.eigh(a)[1], lambda a: la.svd(a)[0]):
        with pytest.raises(RuntimeError, match="that phase has no derivative"):
            dl.jvp(vectors, (a,), (change,))
    for values, i in ((la.eigvalsh, 0), (la.svdvals, 1)):
        slope = dl.grad(lambda t, values=values, i=i: values(a + t * change)[i])
        assert dl.jvp(slope, (0.0,), (1.0,))[1].item() == pytest.approx(-1)  # of 2 - hypot(1, t)


@pytest.mark.parametrize("kind", [float, complex])
def test_the_gradient_of_det_keeps_its_digits_under_scaling(kind):
    scales = 10.0 ** np.linspace(-5, 5, 5)
    a = scales[:, None] * draw(5, 5, kind=kind) * random.permutation(scales)
    reference = torch.tensor(a, requires_grad=True)
    torch.linalg.det(reference).real.backward()
    found = dl.grad(lambda a: xp.real(la.det(a)))(a)
    np.testing.assert_allclose(found, reference.grad, rtol=1e-12)
