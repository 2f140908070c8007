"""pybind11, nanobind and Cython modules, called from every framework."""

import subprocess
import sys

import numpy as np
import pytest

import dlbridge as dl
from tests.native.builds import MODULES, STRICT, build, build_with_nanobind
from tests.support import ROOT

FRAMEWORKS = ["numpy", "torch", "jax", "tensorflow", "pyarrow", "mlx", "dlbridge"]
GRID = np.arange(6, dtype="f4").reshape(2, 3)
frameworks = pytest.mark.parametrize("framework", FRAMEWORKS)


@pytest.fixture(scope="module", params=["pybind11", "nanobind"])
def typed(request):
    library = pytest.importorskip(request.param)
    source = MODULES / "typed.cpp"
    if request.param == "nanobind":
        return build_with_nanobind("with_nanobind", "-DWITH_NANOBIND", source)
    flags = ["-std=c++17", "-fvisibility=hidden", *STRICT, "-isystem", library.get_include()]
    return build("with_pybind11", "c++", *flags, source)


@frameworks
def test_an_argument_and_a_result(typed, framework, no_leaks):
    x = dl.to(GRID, framework)
    sums, negated = typed.row_sums(x), typed.negated(x)
    assert type(negated) is type(x) and dl.to(negated, "numpy").tolist() == (-GRID).tolist()
    assert dl.to(sums, framework) is sums and dl.to(sums, "numpy").tolist() == [3, 12]


def test_strides_overloads_and_writes(typed, no_leaks):
    torch = pytest.importorskip("torch")
    assert typed.row_sums(GRID.T[::-1]).tolist() == [7, 5, 3]
    assert typed.row_sums(GRID.astype("c16") * 1j).tolist() == [3j, 12j]
    assert typed.row_sums((1j * torch.tensor(GRID)).conj().imag).tolist() == [-3, -12]
    typed.count_up(count := torch.tensor(4))
    assert count == 5


def test_a_refusal_keeps_its_reason(typed, no_leaks):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    with pytest.raises(dl.BridgeError, match=r"takes float32, not int64\[1, 1\]"):
        typed.row_sums(np.array([[1]]))
    with pytest.raises(dl.BridgeError, match=r"dl\.wrap"):
        typed.negated(torch.ones(1, requires_grad=True))
    with pytest.raises(dl.CopyRequiredError, match="immutable"):
        typed.count_up(jnp.array(1))


def test_an_optional_argument(typed, no_leaks):
    assert typed.first(GRID[1]) == 3
    with pytest.raises(TypeError):
        typed.first(np.ones(2))


@pytest.fixture(scope="module")
def with_cython():
    pytest.importorskip("Cython")
    source = ROOT / "build" / "native" / "with_cython.c"
    source.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "cython", "-3", MODULES / "with_cython.pyx", "-o", source]
    subprocess.run(command, check=True, cwd=source.parent)
    return build("with_cython", "cc", source)


@frameworks
def test_cython(with_cython, framework):
    x = dl.to(GRID[1], framework)
    y = with_cython.cumulative_sum(x)
    assert type(y) is type(x) and dl.to(y, "numpy").tolist() == [3, 7, 12]
    with pytest.raises(dl.BridgeError, match="1 axis"):
        with_cython.cumulative_sum(dl.to(GRID, framework))


def test_other_arrays_are_answered_in_the_nearest_framework(with_cython):
    pd, strict = pytest.importorskip("pandas"), pytest.importorskip("array_api_strict")
    tf, nnx = pytest.importorskip("tensorflow"), pytest.importorskip("flax.nnx")
    row = GRID[1]
    pairs = [
        (pd.Series(row), row),
        (strict.asarray(row), strict.asarray(row)),
        (tf.Variable(row), tf.constant(row)),
        (nnx.Param(dl.to(row, "jax")), dl.to(row, "jax")),
    ]
    for x, like in pairs:
        y = with_cython.cumulative_sum(x)
        assert type(y) is type(like) and dl.to(y, "numpy").tolist() == [3, 7, 12]
