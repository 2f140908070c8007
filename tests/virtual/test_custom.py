"""Devices of the user's own."""

import itertools

import numpy as np
import pytest
import torch

import dlbridge as dl
import dlbridge.ops as xp

pytestmark = pytest.mark.usefixtures("no_leaks")
names = (f"test{n}" for n in itertools.count())


class Remote:
    """Keeps the arrays in a store, and gives out tickets."""

    class Ticket:
        def __init__(self, array):
            self.shape, self.dtype = array.shape, array.dtype

    def __init__(self):
        self.store = {}

    def copy_in(self, tensor):
        ticket = self.Ticket(tensor)
        self.store[ticket] = np.array(tensor)
        return ticket

    def copy_out(self, ticket):
        return self.store[ticket].copy()

    def execute(self, op, operands, params):
        arrays = [self.store[x] if isinstance(x, self.Ticket) else x for x in operands]
        return self.copy_in(np.asarray(op.kernel(np, *arrays, **params)))

    def delete(self, ticket):
        del self.store[ticket]


def test_a_handler_runs_ops_and_gradients_and_deletes_each_value_once():
    handler = Remote()
    device = dl.register_device(name := next(names), handler)
    with dl.Context(device=name):
        y = xp.arange(3.0) * 2
    assert y.device is device and y.device == name and len(handler.store) == 1
    assert y.to_device("cpu").tolist() == y.tolist() == [0, 2, 4]
    assert repr(y) == f"DeviceTensor(float64[3], device={name})"
    dl.check_gradients(lambda x: xp.sum(xp.sin(x.to_device(device)) * y), (np.ones(3),))
    with pytest.raises(ValueError, match=f"different devices, cpu and {name}"):
        y + xp.ones(3)
    with dl.Context(placement="silent"), dl.audit() as log:
        assert (xp.ones(3) + y).device is device
    assert [copy.target for copy in log.copies] == [name]
    y = None
    assert not handler.store


def test_the_logging_device_shows_a_backward_pass():
    lines = []
    device = dl.register_device(next(names), dl.LoggingHandler(lines.append))
    gradient = dl.grad(lambda x: xp.exp(x.to_device(device)))(0.0)
    assert gradient.device == "cpu" and gradient.item() == 1
    assert [line.partition("(")[0] for line in lines] == [
        *("copy_in", "exp"),
        *("full", "multiply", "copy_out"),
    ]
    with pytest.raises(ValueError, match="matmul"):
        xp.ones(2, device=device) @ xp.ones(3, device=device)
    assert lines[-1] == "matmul(float64[2], float64[3]) raised OpError"


@pytest.mark.parametrize(
    "export",
    [
        np.asarray,
        np.from_dlpack,
        torch.from_dlpack,
        lambda x: dl.to(x, "jax"),
        lambda x: x.data_ptr,
    ],
)
def test_exports_are_refused_with_the_kind_and_the_way_out(export):
    device = dl.register_device(next(names), Remote())
    with pytest.raises(BufferError, match=r"a custom device.*to_device\('cpu'\)"):
        export(xp.ones(2, device=device))
    with pytest.raises(BufferError, match="a parallel device.*unpack"):
        export(xp.ones(2, device=dl.ParallelDevice(["cpu:0"])))


def test_misuse_is_named():
    device = dl.register_device(name := next(names), Remote())
    for taken in (name, "cpu", "cuda:7"):
        with pytest.raises(ValueError, match=f"a device named '{taken}' already"):
            dl.register_device(taken, Remote())
    with pytest.raises(TypeError, match="lacks copy_in, copy_out, execute, delete"):
        dl.register_device(next(names), object())
    with pytest.raises(TypeError, match=f"{name} cannot pack"):
        device.pack([xp.ones(1)])
    with pytest.raises(ValueError, match="immutable"):
        xp.ones(2, device=device)[0] = 1
    with pytest.raises(TypeError, match="a Variable needs memory"):
        dl.Variable([1.0], device=device)


def test_a_handler_that_packs():
    class Stacking(Remote):
        def pack(self, tensors):
            return self.copy_in(xp.stack(tensors))

    device = dl.register_device(next(names), Stacking())
    assert (device.pack([np.ones(1), np.zeros(1)]) + 1).tolist() == [[2], [1]]
