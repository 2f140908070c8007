"""NumPy functions, with and without a vjp."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dlbridge as dl
from tests.gradients.kits import Torch, assert_close, callers, values

X, W = values(4, 3), values(3, seed=1)


def scaled(x, w, *, power):
    return {"y": x**power * w, "size": np.int32(x.size)}


def scaled_vjp(cotangent, result, x, w, *, power):
    return cotangent["y"] * power * result["y"] / x, (cotangent["y"] * x**power).reshape(-1, 3).sum(
        0
    )


WRAPPED = dl.wrap(scaled, "numpy", vjp=scaled_vjp)
EXPECTED = [2 * X * W, (X**2).sum(0)]


@callers
def test_vjp(caller):
    def total(x, w):
        return caller.sum(WRAPPED(x, w, power=2)["y"])

    assert_close(caller.first_grad(total, caller.array(X), caller.array(W)), EXPECTED)
    assert_close(caller.grad(total)(caller.array(X), caller.array(W)), EXPECTED)


def test_vjp_under_jit_and_vmap():
    def row(x, w):
        return WRAPPED(x, w, power=2)["y"].sum()

    summed = jax.grad(lambda x, w: jax.vmap(row, (0, None))(x, w).sum(), (0, 1))
    assert_close(jax.jit(summed)(X, W), EXPECTED)
    assert_close(summed(jnp.array(X), jnp.array(W)), EXPECTED)
    each = torch.vmap(torch.func.grad(row), (0, None))(torch.tensor(X), torch.tensor(W))
    assert_close(each, EXPECTED[0])


@callers
def test_without_a_vjp_it_runs_only_forward(caller):
    wrapped, x = dl.wrap(np.sin, "numpy"), caller.array(X)
    assert_close(wrapped(x), np.sin(X))
    with pytest.raises(NotImplementedError, match=r"no autodiff.*vjp="):
        caller.first_grad(lambda x: caller.sum(wrapped(x)), x)


@callers
def test_forward_mode_and_second_order_are_refused(caller):
    wrapped, x = dl.wrap(np.sin, "numpy", vjp=lambda g, y, x: g * np.cos(x)), caller.array(X)
    with pytest.raises(NotImplementedError, match="only the first derivative"):
        caller.jvp(wrapped, x, x)
    first = caller.grad(lambda x: caller.sum(wrapped(x)))
    with pytest.raises(NotImplementedError, match="only the first derivative"):
        caller.first_grad(lambda x: caller.sum(first(x)[0]), x)


def test_nested_argument_python_float_and_none():
    wrapped = dl.wrap(
        lambda p: float((p[0] * p[1]).sum()), "numpy", vjp=lambda g, y, p: (g * p[1], None)
    )
    x, w = torch.tensor(W), torch.tensor(2 * W)
    assert_close(Torch.first_grad(lambda *pair: wrapped(pair), x, w), [2 * W, 0 * W])


@pytest.mark.parametrize(
    ("vjp", "message"),
    [
        (lambda g, y, a, b: g, r"no gradient for args\[0\]"),
        (lambda g, y, a, b: (g, g.sum()), r"gave float32\[\] for args\[1\]"),
        (lambda g, y, a, b: (g, g * 1j), "is real"),
        (lambda g, y, a, b: None, "no gradient"),
    ],
)
def test_vjp_that_does_not_fit(vjp, message):
    wrapped = dl.wrap(np.add, "numpy", vjp=vjp)
    with pytest.raises(dl.BridgeError, match=message):
        Torch.first_grad(lambda a, b: wrapped(a, b).sum(), torch.ones(2), torch.ones(2))


def test_arguments_are_read_only_and_a_reused_buffer_is_copied():
    x = torch.ones(3)
    with pytest.raises(ValueError, match="read-only"):
        dl.wrap(lambda x: np.negative(x, out=x), "numpy")(x)
    buffer = np.empty(3, np.float32)
    wrapped = dl.wrap(lambda x: np.negative(x, out=buffer)[:2], "numpy")
    first = wrapped(x)
    wrapped(x * 2)
    assert first.tolist() == [-1, -1]
    with dl.audit() as log:
        dl.wrap(lambda x: (x * 2, (x * 3)[1:]), "numpy")(x)
    assert not log.copies


def test_vjp_is_given_the_plain_values_of_its_own_call():
    scaled = dl.wrap(lambda x: (x * len(x), len(x)), "numpy", vjp=lambda g, y, x: g[0] * y[1])
    total = lambda a, b: scaled(a)[0].sum() + scaled(b)[0].sum()  # noqa: E731
    gradients = jax.jit(jax.grad(total, (0, 1)))(np.ones(2, np.float32), np.ones(3, np.float32))
    assert [g.tolist() for g in gradients] == [[2, 2], [3, 3, 3]]
