"""Sparse and ragged arguments and results of `wrap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import tensorflow as tf
import torch
from jax.experimental import sparse as jsparse
from numpy.testing import assert_allclose

import dlbridge as dl
from tests.support.sparse import SOURCES, dense, random_entries

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

TIDY, MESSY = random_entries(0, True), random_entries(2, False)
WEIGHTS = np.arange(35, dtype=np.float32).reshape(5, 7)
TO_DENSE = {
    "torch": lambda a: a.to_dense(),
    "jax": lambda a: a.todense(),
    "tensorflow": tf.sparse.to_dense,
}
OWN = {"torch": torch.tensor, "jax": jnp.asarray, "tensorflow": tf.constant}
PAIRS = [(caller, callee) for caller in OWN for callee in OWN if caller != callee]


def coo(name, values, entries):
    pairs = np.stack([entries.rows, entries.columns], 1).astype(np.int64)
    if name == "torch":
        return torch.sparse_coo_tensor(pairs.T, values, entries.shape, check_invariants=True)
    if name == "jax":
        return jsparse.BCOO((values, pairs), shape=entries.shape)
    return tf.SparseTensor(pairs, values, entries.shape)


def gradient(name, f, values, traced=False):
    """Of the sum of `f`."""
    x = OWN[name](values)
    if name == "torch":
        return torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0]
    if name == "jax":
        differentiated = jax.grad(lambda x: f(x).sum())
        return (jax.jit(differentiated) if traced else differentiated)(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reduce_sum((tf.function(f, autograph=False) if traced else f)(x))
    return tf.convert_to_tensor(tape.gradient(y, x))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("caller", "callee"), PAIRS)
def test_gradient_of_a_sparse_argument(caller, callee, traced):
    f = dl.wrap(lambda a: TO_DENSE[callee](a) ** 2 * OWN[callee](WEIGHTS), callee)
    found = gradient(caller, lambda v: f(coo(caller, v, MESSY)), MESSY.values, traced)
    assert_allclose(found, (2 * MESSY.dense() * WEIGHTS)[MESSY.rows, MESSY.columns])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("caller", "callee"), PAIRS)
def test_gradient_through_a_sparse_result(caller, callee, traced):
    f = dl.wrap(lambda v: coo(callee, 3 * v, MESSY), callee)
    loss = lambda v: TO_DENSE[caller](f(v)) * OWN[caller](WEIGHTS)  # noqa: E731
    found = gradient(caller, loss, MESSY.values, traced)
    assert_allclose(found, 3 * WEIGHTS[MESSY.rows, MESSY.columns])


@pytest.mark.parametrize("callee", ["jax", "tensorflow"])
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
def test_compressed_arguments(layout, callee):
    a = torch.tensor(TIDY.dense()).to_sparse(layout=layout).requires_grad_()
    loss = (dl.wrap(TO_DENSE[callee], callee)(a) * torch.tensor(WEIGHTS)).sum()
    assert_allclose(torch.autograd.grad(loss, a)[0].to_dense(), WEIGHTS * (TIDY.dense() != 0))


@pytest.mark.parametrize("kind", [jsparse.BCSR, jsparse.CSC])
def test_a_compressed_result_too_large_to_be_dense(kind):
    size = 200_000
    f = dl.wrap(
        lambda v: kind((v, jnp.arange(size), jnp.arange(size + 1)), shape=(size, size)), "jax"
    )
    found = gradient("torch", lambda v: f(v).values() * 2, np.ones(size, np.float32))
    assert found.unique().tolist() == [2]


def test_padding_gets_no_gradient():
    a = jsparse.BCSR.fromdense(jnp.eye(2), nse=4)
    f = dl.wrap(lambda a: 2 * a, "torch")
    assert_allclose(dense(f(a)), 2 * np.eye(2))
    total = dl.wrap(lambda a: a.values().sum(), "torch")
    found = jax.jit(
        jax.grad(lambda v: total(jsparse.BCSR((v, a.indices, a.indptr), shape=a.shape)))
    )
    assert found(a.data).tolist() == [1, 1, 0, 0]


def test_a_result_with_its_argument_s_entries_can_be_traced():
    a = SOURCES["jax csr"](TIDY)
    assert_allclose(dense(jax.jit(dl.wrap(lambda a: 2 * a, "torch"))(a)), 2 * TIDY.dense())


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "lil"])
def test_a_scipy_matrix_is_a_constant(format):
    a, x = sp.coo_array(TIDY.dense()).asformat(format), torch.ones(7, requires_grad=True)
    dl.wrap(lambda a, x: a @ x, "jax")(a, x).sum().backward()
    assert_allclose(x.grad, TIDY.dense().sum(0))
    assert_allclose(dl.wrap(lambda a, x: a @ x, "jax")(a, jnp.ones(7)), TIDY.dense().sum(1))
    product = dl.wrap(lambda a, x: a @ x, "numpy", vjp=lambda g, y, a, x: (None, a.T @ g))
    for matrix in (a, dl.to(a, "torch")):
        assert_allclose(torch.autograd.grad(product(matrix, x).sum(), x)[0], TIDY.dense().sum(0))


def test_bad_indices_are_refused_in_either_direction():
    a = torch.sparse_coo_tensor([[9], [0]], [1.0], (2, 2), check_invariants=False)
    with pytest.raises(ValueError, match="index 9 is out of range"):
        dl.wrap(lambda a: a.sum(), "jax")(a)
    bad = dl.wrap(lambda v: dl.Ragged(v, jnp.array([0, 9])), "jax")
    with pytest.raises(ValueError, match="run from 0 to 9"):
        bad(torch.ones(2))


RAGGED = {
    "torch": (torch.nested.nested_tensor_from_jagged, lambda x: (x.values(), x.offsets())),
    "jax": (dl.Ragged, tuple),
    "tensorflow": (tf.RaggedTensor.from_row_splits, lambda x: (x.values, x.row_splits)),
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("caller", "callee"), PAIRS)
def test_gradient_through_ragged_arrays(caller, callee, traced):
    def square(x):
        values, offsets = RAGGED[callee][1](x)
        return RAGGED[callee][0](values**2, offsets)

    def f(values):
        make, split = RAGGED[caller]
        return split(dl.wrap(square, callee)(make(values, OWN[caller]([0, 2, 2, 3]))))[0]

    assert_allclose(gradient(caller, f, [1.0, 2.0, 3.0], traced), [2, 4, 6])


def test_under_torch_compile():
    f = dl.wrap(lambda v: coo("jax", 3 * v, TIDY), "jax")
    g = dl.wrap(TO_DENSE["jax"], "jax")
    compiled = torch.compile(lambda v: g(f(v + 1)), backend="aot_eager")
    assert_allclose(gradient("torch", compiled, TIDY.values), np.full(12, 3))


class Propagate(torch.nn.Module):
    def __init__(self, format):
        super().__init__()
        self.register_buffer("adjacency", SOURCES[f"torch {format}"](TIDY))
        self.weight = torch.nn.Parameter(torch.ones(7, 1))

    def forward(self, x):
        return torch.sparse.mm(self.adjacency, x * self.weight)


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("format", ["coo", "csr"])
def test_a_module_with_a_sparse_buffer_under_jit(format, stateful):
    apply, params, *state = dl.as_function(Propagate(format), "jax", stateful=stateful)

    def loss(params, *state):
        x = jnp.ones((7, 2))
        return (apply(params, *state, None, x)[0] if stateful else apply(params, x)).sum()

    found = jax.jit(jax.grad(loss))(params, *state)
    assert_allclose(found["weight"][:, 0], 2 * TIDY.dense().sum(0))
