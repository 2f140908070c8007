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
def test_a_number_from_made_up_arguments_is_not_used_in_silence(tracer):
    f = dl.wrap(lambda a: (a * 2, int(a.sum())), "numpy")
    with pytest.warns(RuntimeWarning, match="returned 1 when it was tried on made-up arguments"):
        TRACERS[tracer](lambda x: x + f(x)[1])


def test_nor_is_a_flag_in_a_dataclass():
    f = dl.wrap(lambda t: Fit(t, bool(t.max() > 6)), "torch")
    with pytest.warns(RuntimeWarning, match="returned False"):
        jax.jit(lambda x: x + f(x).converged)(jnp.array(X))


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


@pytest.mark.parametrize("read", [jnp.asarray, torch.Tensor.numpy])
def test_a_tensor_that_requires_grad_does_not_slip_in_unreported(read):
    x = torch.tensor(X, requires_grad=True)
    h = x * 1
    with pytest.warns(dl.CapturedParameterWarning, match=r"float32\[3\]"):
        dl.wrap(lambda x: x * read(h), "jax")(x)
    with pytest.warns(dl.CapturedParameterWarning):
        dl.wrap(lambda x, other: x * read(other.h), "jax")(x, SimpleNamespace(h=h))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dl.wrap(lambda x: x * read(h.detach()), "jax")(x).sum().backward()
    assert x.grad.tolist() == X.tolist()
