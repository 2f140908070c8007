"""Functions of MLX, and of a framework from `register_framework`, with `vjp=`."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch

import dlbridge as dl
from tests.gradients.kits import assert_close, callers, leaf, values, ways

X, W = values(4, 3), values(3, seed=1)


class Crate:
    """An array with no operators, no shape and no dtype."""

    def __init__(self, source):
        self.inside = np.from_dlpack(source)


dl.register_framework("crate", Crate, array_types=Crate, to_dlpack=lambda x: x.inside)


def in_crates():
    def vjp(g, y, x, w):
        assert {type(g), type(y), type(x), type(w)} == {Crate}
        g, x, w = g.inside, x.inside, w.inside
        return Crate(g * np.cos(x) * w), Crate((g * np.sin(x)).sum(0))

    return dl.wrap(lambda x, w: Crate(np.sin(x.inside) * w.inside), "crate", vjp=vjp)


def in_mlx():
    function = lambda x, w: mx.sin(x) * w  # noqa: E731
    return dl.wrap(function, mx, vjp=lambda g, y, x, w: tuple(mx.vjp(function, [x, w], [g])[1]))


frameworks = pytest.mark.parametrize("make", [in_crates, in_mlx])


@callers
@frameworks
def test_gradients(caller, make):
    wrapped = make()
    found = caller.first_grad(lambda *xs: caller.sum(wrapped(*xs)), *map(caller.array, (X, W)))
    assert_close(found, [np.cos(X) * W, np.sin(X).sum(0)])


@ways
def test_under_a_trace_with_a_constant(way):
    wrapped = in_crates()
    assert_close(way(lambda x: wrapped(x, W), X), [(np.sin(X) * W).sum(), np.cos(X) * W])


@frameworks
def test_under_vmap(make):
    mapped = jax.vmap(make(), (0, None))
    found = jax.grad(lambda w: mapped(jnp.array([X, X]), w).sum())(jnp.array(W))
    assert_close(found, 2 * np.sin(X).sum(0))


def test_its_own_arrays_and_numpys():
    assert_close(in_crates()(Crate(X), W).inside, np.sin(X) * W)
    assert_close(in_crates()(X, W), np.sin(X) * W)
    assert_close(in_crates()(torch.tensor(X), Crate(W)), np.sin(X) * W)


def test_result_that_the_function_reuses_is_not_shared():
    buffer = np.zeros(3, np.float32)
    total = dl.wrap(lambda x: Crate(np.add(buffer, x.inside, out=buffer)), "crate")
    assert [y.tolist() for y in (total(torch.ones(3)), total(torch.ones(3)))] == [[1] * 3, [2] * 3]


def test_without_vjp_it_has_no_derivative():
    with pytest.raises(NotImplementedError, match="vjp="):
        dl.wrap(lambda x: x, "crate")(leaf(X)).sum().backward()
