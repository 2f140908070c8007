import numpy as np
import pytest

import dlbridge as dl

mx = pytest.importorskip("mlx.core")


def test_float64_stays_float64():
    x = dl.to(np.array([1e-300]), "mlx")
    assert (x.dtype, x.item()) == (mx.float64, 1e-300)


def test_the_one_copy_goes_straight_into_its_memory():
    before = dl.memory_stats().owned_bytes
    first, second = (dl.to(np.arange(n, n + 3, dtype=">i4")[::-1], "mlx") for n in (0, 3))
    assert dl.memory_stats().owned_bytes == before
    assert (first + second).tolist() == [7, 5, 3] and mx.zeros(3, mx.int32).tolist() == [0, 0, 0]


def test_mlx_does_not_reuse_memory_that_is_shared():
    x = mx.ones(4) + 1
    a = dl.to(x, "numpy")
    x += 1
    mx.eval(x)
    assert a.tolist() == [2] * 4 and not a.flags.writeable
