"""Warp and Paddle are too large for the usual test environment. ./scripts/matrix runs this file."""

import weakref

import numpy as np
import paddle
import pytest
import warp
from dlbridge.compat_matrix.conformance.offers import Offer

import dlbridge as dl


@pytest.mark.parametrize("target", [warp, paddle])
def test_a_tensor_with_a_byte_offset_arrives_right(target):
    """Both ignore that field."""
    a = np.arange(4, dtype="f4")
    y = dl.to(Offer(a[2:], data=a.ctypes.data, byte_offset=8), target)
    assert y.numpy().tolist() == [2, 3]


@pytest.mark.parametrize("target", ["warp", "paddle"])
def test_memory_that_was_shared_twice_is_released(target, no_leaks):
    a = np.arange(4, dtype="f4")
    alive, first, second = weakref.ref(a), dl.to(a, target), dl.to(a, target)
    view = first[1:]
    del a, first, second
    assert alive() is not None and view.numpy().tolist() == [1, 2, 3]
    del view
    assert alive() is None


@pytest.mark.parametrize("shape", [(), (1, 1, 1, 1, 1)])
def test_warp_takes_one_to_four_axes(shape):
    with pytest.raises(dl.BridgeError, match="1 to 4 axes"):
        dl.to(np.ones(shape, "f4"), "warp")


def test_a_paddle_tensor_that_requires_grad_is_refused():
    x = dl.to(np.ones((2, 3), "f4").T, "paddle")
    x.stop_gradient = False
    (x * x).sum().backward()
    assert dl.to(x.grad.detach(), "numpy").tolist() == [[2, 2]] * 3 and dl.to(x, "paddle") is x
    with pytest.raises(dl.BridgeError, match="requires grad"):
        dl.to(x, "numpy")
