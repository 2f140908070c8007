"""The slopes of SciPy's special functions at the edges of their domains."""

import math

import pytest
import scipy.special  # noqa: F401  (the ops are made from it)

import dlbridge as dl
from dlbridge.ops import special

INF = math.inf


@pytest.mark.parametrize(
    ("name", "arguments", "place", "slope"),
    [
        ("binom", (1, 2), 0, 0.5),  # n * (n - 1) / 2
        ("binom", (1, 2), 1, -0.5),
        ("binom", (2, -1), 1, 1 / 3),
        ("boxcox", (0, 2), 1, 0.25),  # -1 / power
        ("boxcox1p", (INF, -2), 1, 0.25),
        ("exprel", (-INF,), 0, 0),
        ("exprel", (INF,), 0, INF),
        ("exprel", (0,), 0, 0.5),
        ("exprel", (-1e9,), 0, 1e-18),
        ("i1e", (INF,), 0, 0),
        ("kl_div", (0, 0), 0, -1),
        ("poch", (0, 1), 0, 1),  # x
        ("poch", (-1, 3), 0, -1),  # x * (x + 1) * (x + 2)
        ("rel_entr", (0, 0), 0, 0),
        ("xlog1py", (0, -3), 0, 0),
        ("xlogy", (0, 0), 0, 0),
    ],
)
def test_slope(name, arguments, place, slope):
    f = dl.grad(getattr(special, name), argnums=place)
    assert f(*map(float, arguments)).item() == pytest.approx(slope, rel=1e-9, abs=1e-30)
