"""Values that are no arrays, among the results and the arguments of a wrapped function."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xarray as xr

import dlbridge as dl

X = np.array([5.0, 6.0, 7.0], np.float32)
TRACERS = {
    "jit": lambda f: jax.jit(f)(jnp.array(X)),
    "compile": lambda f: torch.compile(f, backend="eager")(torch.tensor(X)),
    "trace": lambda f: dl.trace(f)(dl.asarray(X)),
}
TABLES = [pd.Series, pd.DataFrame, pl.Series, xr.DataArray]


class Slotted:
    __slots__ = ("y",)

    def __init__(self, y):
        self.y = y


@dataclass
class Fit:
    y: object
    converged: bool


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_number_among_the_results_comes_from_the_real_data(tracer):
    f = dl.wrap(lambda a: (a * 2, int(a.sum())), "numpy")
    assert np.asarray(TRACERS[tracer](lambda x: x + f(x)[1])).tolist() == [23, 24, 25]


def test_so_does_a_flag_in_a_dataclass_and_a_float_is_a_constant_for_the_gradient():
    f = dl.wrap(lambda t: Fit(t.max().item(), bool(t.max() > 6)), "torch")
    gradient = jax.jit(jax.grad(lambda x: (x * f(x).converged * f(x).y).sum()))(jnp.array(X))
    assert gradient.tolist() == [7, 7, 7]


def test_text_from_made_up_values_is_refused():
    f = dl.wrap(lambda t: (t, "large" if t.max() > 6 else "small"), "torch")
    with pytest.raises(dl.BridgeError, match="returned 'small' when it was tried.*outputs="):
        jax.jit(lambda x: f(x)[0])(X)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("limit", [0, 6])
def test_shape_that_depends_on_the_data_is_checked_even_if_only_it_is_used(framework, limit):
    select = jax.jit(dl.wrap(lambda x: x[x > limit], framework))
    with pytest.raises(Exception, match="shapes and all values"):
        jax.jit(lambda x: len(select(x)))(np.float32([-1, 7, 8]))


def test_a_value_that_is_real_or_stated_gives_no_warning():
    def f(t):
        return (t * 2).sum(), len(t)

    stated = dl.wrap(f, "torch", outputs=(np.float32(0), 3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for g in (dl.wrap(f, "torch"), stated, jax.jit(stated)):
            gradient, count = jax.grad(g, has_aux=True)(jnp.array(X))
            assert (gradient.tolist(), count) == ([2, 2, 2], 3)


@pytest.mark.filterwarnings("error:.*made-up")
def test_nor_does_the_format_of_a_sparse_result():
    f = dl.wrap(lambda t: torch.sparse_coo_tensor([[0, 1, 3]], t, (4,)), "torch")
    assert jax.jit(lambda x: f(x).todense())(jnp.array(X)).tolist() == [5, 6, 0, 7]


@pytest.mark.parametrize("table", TABLES)
def test_a_table_passes_through_an_eager_call_and_is_refused_under_a_trace(table):
    f = dl.wrap(lambda a: table(a.cumsum()), "numpy")
    for scale in (1, 2):
        result = f(torch.tensor(X) * scale)
        assert type(result) is table
        assert result.to_numpy().ravel().tolist() == (X.cumsum() * scale).tolist()
    with pytest.raises(ValueError, match="a trace cannot follow. Return an array"):
        jax.jit(lambda x: jnp.asarray(f(x)))(jnp.array(X))


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_arrays_in_slots_are_refused_like_those_in_other_attributes(framework):
    f = dl.wrap(lambda a: Slotted(a * 2), framework)
    for g in (f, jax.jit(lambda x: f(x).y)):
        with pytest.raises(ValueError, match="holds arrays"):
            g(jnp.array(X))


@pytest.mark.parametrize("read", [np.asarray, torch.Tensor.numpy])
def test_a_tensor_that_requires_grad_does_not_slip_in(read):
    x = torch.tensor(X, requires_grad=True)
    h = x * 1
    for _ in range(2):
        with pytest.raises(RuntimeError, match="requires grad"):
            dl.wrap(lambda x, other: x * read(other.h), "jax")(x, SimpleNamespace(h=h))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dl.wrap(lambda x: x * read(h.detach()), "jax")(x).sum().backward()
    assert x.grad.tolist() == X.tolist()
