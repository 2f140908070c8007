"""Each op's shape rule and its kernels in other frameworks, through the table of cases."""

import jax
import numpy as np
import pytest
import torch

import dlbridge as dl
import dlbridge.ops as xp
from tests.eager.gates import queue_tiny_ops_too
from tests.ops.cases import CASES, DTYPES, results_of
from tests.support import jax_x64

TRACEABLE = [case for case in CASES if not case.name.startswith(("unique", "nonzero"))]
every_case = pytest.mark.parametrize("case", TRACEABLE, ids=lambda case: case.name)


def with_gradients(case, kind):
    """The case, followed by its gradients if it has any, so that their ops are covered too."""

    def forward(*xs):
        return results_of(case.call(xp, *xs))

    def both(*xs):
        ys, pull_back = dl.vjp(forward, *xs)
        return [*ys, *pull_back([y if y.dtype.name[0] in "fc" else None for y in ys])]

    return both if kind in "fc" else forward


def assert_same(found, expected, rtol=1e-12):
    for y, z in zip(found, expected, strict=True):
        assert (tuple(y.shape), dl.asarray(y).dtype) == (z.shape, z.dtype)
        np.testing.assert_allclose(dl.to(y, "numpy"), z, rtol=rtol, atol=rtol)


@every_case
def test_replay_and_queue_agree_with_eager(case, monkeypatch):
    queue_tiny_ops_too(monkeypatch)
    for kind, dtype in [(k, d) for k in case.kinds for d in DTYPES[k]]:
        f, xs = with_gradients(case, kind), [dl.asarray(a) for a in case.arrays(dtype)]
        expected = f(*xs)
        assert_same(dl.trace(f)(*xs), expected, 0)
        with dl.Context(asynchronous=True):  # which checks each kernel against its rule
            queued = f(*map(xp.positive if kind != "b" else xp.identity, xs))
        assert_same(queued, expected, 0)


@every_case
def test_replay_in_pytorch(case):
    for kind in case.kinds:
        f, arrays = with_gradients(case, kind), case.arrays(DTYPES[kind][0])
        found = dl.trace(f)(*map(torch.tensor, arrays))
        assert all(type(y) is torch.Tensor for y in found)
        assert_same(found, f(*map(dl.asarray, arrays)), 1e-9)


def test_replay_in_jax():
    """All in one compilation, which is quicker than one for each."""
    functions = [
        with_gradients(case, case.kinds.replace("c", "")[-1:] or "c") for case in TRACEABLE
    ]
    arrays = [case.arrays(DTYPES[case.kinds.replace("c", "")[-1:] or "c"][0]) for case in TRACEABLE]
    with jax_x64():
        whole = jax.jit(lambda xs: [dl.trace(f)(*x) for f, x in zip(functions, xs, strict=True)])
        options = {"xla_backend_optimization_level": 0}
        results = whole.lower(arrays).compile(options)(arrays)
    for f, xs, found in zip(functions, arrays, results, strict=True):
        assert_same(found, f(*map(dl.asarray, xs)), 1e-9)
