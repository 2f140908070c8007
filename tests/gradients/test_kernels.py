"""What `wrap` does for kernels and libraries: stated forms, any array, and the light path."""

import array

import jax
import jax.numpy as jnp
import mlx.core as mx
import numba
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import xarray as xr
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import dlbridge as dl

X = np.arange(6.0).reshape(2, 3)


@pytest.fixture(scope="module")
def cube():
    @numba.njit("float32[:, ::1](float32[:, ::1])")
    def forward(x):
        x *= x * x
        return x

    @numba.njit("float32[:, ::1](float32[:, ::1], float32[:, ::1], float32[:, ::1])")
    def backward(cotangent, _, x):
        cotangent *= 3 * x * x
        return cotangent

    form = {"dtype": "float32", "contiguous": True, "writable": True}
    return dl.wrap(forward, "numpy", vjp=backward, **form)


def test_a_typed_numba_function_trains_from_pytorch(cube):
    x = torch.tensor(X, requires_grad=True)
    y = cube(x.T)
    y.sum().backward()  # whose cotangent is a broadcast
    assert y.tolist() == (X.T**3).tolist() and x.grad.tolist() == (3 * X**2).tolist()
    assert x.grad.dtype == torch.float64 and x.tolist() == X.tolist()


def test_and_from_jax(cube):
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: cube(x).sum())))(jnp.array([X, -X], "bfloat16"))
    assert slopes.dtype == "bfloat16" and slopes.tolist() == [(3 * X**2).tolist()] * 2


@pytest.mark.parametrize("make", [np.array, torch.tensor, jnp.array, xr.DataArray])
def test_its_writes_reach_no_caller(cube, make):
    x = make(X.astype("f4"))
    assert np.array_equal(cube(x), X**3) and np.array_equal(x, X)


@pytest.mark.parametrize("scale", [np.float32([2]), torch.tensor([2.0])], ids=["numpy", "torch"])
def test_nor_do_they_reach_a_buffer_or_a_sparse_matrix(scale):
    def scaled(x, scale):
        values = x.data if scipy.sparse.issparse(x) else x
        values *= scale
        assert values.dtype == np.float32
        return values

    f = dl.wrap(scaled, "numpy", dtype="float32", writable=True)
    matrix, buffer = scipy.sparse.csr_array(np.eye(2)), array.array("d", [1, 1])
    assert [f(x, scale).tolist() for x in (matrix, buffer, memoryview(buffer))] == [[2, 2]] * 3
    assert matrix.data.tolist() == buffer.tolist() == [1, 1]


def test_outputs_sees_the_stated_dtype():
    sine = dl.wrap(np.sin, "numpy", dtype="float32", outputs=lambda x: x)
    assert jax.jit(sine)(jnp.zeros(2, "bfloat16")).dtype == "float32"


def test_dtype_serves_a_callee_with_autodiff_and_leaves_integers():
    def picked(x, index):
        assert (x.dtype, index.dtype) == (torch.float64, torch.int32)
        return x[index].sum().float()

    f = dl.wrap(picked, "torch", dtype="float64", outputs=jnp.zeros(()))
    assert jax.grad(f)(jnp.ones(3), jnp.array([0, 0, 2])).tolist() == [2, 0, 1]
    assert f(torch.ones(3), torch.tensor([1], dtype=torch.int32)) == 1


def test_a_form_that_would_lose_something_is_refused():
    with pytest.raises(dl.BridgeError, match="integers="):
        dl.wrap(np.sin, "numpy", dtype="int32")
    with pytest.raises(dl.BridgeError, match="inside the function"):
        dl.wrap(torch.sin, "torch", contiguous=True)
    with pytest.raises(dl.BridgeError, match="imaginary part"):
        dl.wrap(torch.sin, "torch", dtype="float32")(np.ones(1, "c8"))


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (mx.array, mx.array),
        (pa.array, pa.Array),
        (lambda x: pa.chunked_array([x[:1], x[1:]]), pa.Array),
        (pd.Series, np.ndarray),
        (pl.Series, np.ndarray),
        (xr.DataArray, np.ndarray),
    ],
)
def test_any_array_is_taken(make, kind):
    x = make(np.float32([1, 2]))
    scaled = dl.wrap(lambda x, scale=2: (x * scale).float(), "torch")
    assert isinstance(y := scaled(x), kind) and dl.to(y, "numpy").tolist() == [2, 4]
    assert jax.grad(lambda scale: scaled(x, scale).sum())(1.0) == 3


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_table_is_a_dict_of_columns(make):
    total = dl.wrap(lambda table: torch.add(table["a"], table["b"]), "torch")
    assert np.asarray(total(make({"a": [1.0], "b": [2.0]}))).tolist() == [3]


def test_a_numpy_function_gets_a_data_frame_as_it_is():
    by_label = dl.wrap(lambda x, series: x * series.loc[0], "numpy")
    assert by_label(torch.ones(1), pd.Series([2.0, 3.0], index=[1, 0])).tolist() == [3]
    assert dl.wrap(np.add, "numpy")(torch.ones(1), memoryview(np.ones(1))).tolist() == [2]
    with pytest.raises(dl.BridgeError, match="Pass its columns"):
        dl.wrap(np.sum, "numpy", contiguous=True)(pd.DataFrame({"a": [1.0]}))


def test_an_mlx_gradient_is_not_cut():
    with pytest.raises(dl.BridgeError, match="MLX tracer"):
        mx.grad(lambda x: dl.wrap(torch.sum, "torch")(x))(mx.ones(2))


def test_without_a_gradient_no_result_is_on_shared_memory():
    x, buffer = torch.zeros(3), np.zeros(3, "f4")
    for f in (lambda a: a, lambda a: a[1:], lambda a: buffer, lambda a: (a + 1, 2.0)[0][::-1]):
        dl.wrap(f, "numpy")(x).add_(1)
    assert not x.any() and not buffer.any()
    with pytest.raises(ValueError, match="read-only"):
        dl.wrap(lambda a: a.fill(1), "numpy")(x)


def test_without_a_gradient_the_function_runs_once_for_any_result():
    calls = []
    f = dl.wrap(lambda a, n: calls.append(n) or {"sum": a.sum(), "name": "a"}, "numpy")
    assert f(torch.ones(2), 5) == {"sum": torch.tensor(2.0), "name": "a"} and calls == [5]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_or_a_tangent_is_not_passed_over():
    sine, x = dl.wrap(np.sin, "numpy"), torch.ones(2)
    assert make_fx(lambda x: sine(x))(0 * x)(x).tolist() == sine(x).tolist()
    assert torch.vmap(sine)(x[None]).tolist() == [sine(x).tolist()]
    with forward_ad.dual_level(), pytest.raises(dl.BridgeError, match="no autodiff"):
        sine(forward_ad.make_dual(x, x))


def test_a_container_that_holds_itself_is_refused():
    cyclic = {"x": X}
    cyclic["again"] = cyclic
    with pytest.raises(dl.BridgeError, match="holds itself"):
        dl.wrap(len, "torch")(cyclic)
