"""The parallel device, and all the parts of the runtime together."""

import contextlib
import gc
import random
import re
import threading

import numpy as np
import pytest

import dlbridge as dl
import dlbridge.ops as xp
from tests.eager.gates import PATIENCE, Gate, fail_if_negative, held, workers

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture
def device():
    return dl.ParallelDevice(["cpu:0", "cpu:1"])


def test_pack_and_unpack_share_memory(device):
    arrays = np.ones((3, 2)), np.ones((5, 2))
    x = device.pack(arrays)
    parts = device.unpack(x)
    assert [part.data_ptr for part in parts] == [a.ctypes.data for a in arrays]
    assert [part.device for part in parts] == ["cpu:0", "cpu:1"]
    assert repr(x.shape) == "(3|5, 2)" and xp.sum(x, axis=0).shape == (2,)
    assert device.sum(xp.sum(x, axis=0)).tolist() == [8, 8]


def test_components_run_at_the_same_time_each_on_its_own_thread(device):
    barrier, threads = threading.Barrier(2, timeout=PATIENCE), []

    def meet(xp, x):
        barrier.wait()
        threads.append((x.item(), threading.get_ident()))
        return x

    op, x = dl.register_op("test_meet", meet), device.pack([0, 1])
    op(op(x))
    assert len(threads) == 4 and len(set(threads)) == len(dict(threads)) == 2
    assert len({thread for _, thread in threads} | {threading.get_ident()}) == 3


RAGGED = [
    lambda x: xp.mean(x * x, axis=0),
    lambda x: xp.var(x) + xp.max(x) + xp.prod(x),
    lambda x: xp.concat([x, x[1:] ** 2]).T @ xp.concat([x[1:], x]),
    lambda x: xp.cumulative_prod(xp.sort(x, axis=0), axis=0),
    lambda x: x[x > 0.5] ** 2,
    lambda x: xp.tile(xp.reshape(x, -1), (2,)) ** 2,
]


@pytest.mark.parametrize("f", RAGGED)
def test_derivatives_where_components_differ_in_shape(device, f):
    arrays = np.random.default_rng(0).random((1, 2)), np.random.default_rng(1).random((3, 2))

    def together(a, b):
        return device.unpack(f(device.pack([a, b])))

    for part, a in zip(together(*arrays), arrays, strict=True):
        np.testing.assert_array_equal(part, f(dl.asarray(a)))
    dl.check_gradients(together, arrays, order=2)


def test_one_failure_cancels_the_rest_and_the_device_goes_on(device):
    gate, ran = Gate(), []

    def kernel(xp, x):
        assert gate.reached.wait(PATIENCE)
        ran.append(x.item())
        return fail_if_negative.kernel(xp, x)

    op = dl.register_op("test_noting", kernel)
    slow = dl.register_op(
        "test_slow", lambda xp, x: held.kernel(xp, x, gate) if x > 0 else op.kernel(xp, x)
    )
    x = device.pack([1.0, -1.0])
    for failing in (
        slow,
        op,
    ):  # the first leaves component 0 busy, so the second has to queue there
        with pytest.raises(ZeroDivisionError, match=r"component 1 \(cpu:1\): test_.*injected"):
            failing(x)
    gate.opened.set()
    assert device.sum(x * x).item() == 2 and ran == [-1, -1]


def test_a_queued_failure_names_the_component_and_the_line(device):
    gate = Gate()
    with dl.Context(asynchronous=True) as context:
        y = fail_if_negative(held(device.pack([-1.0, 1.0]), gate=gate))
        gate.opened.set()
        for surface in (context.sync, device.unpack(y)[1].item):
            with pytest.raises(
                ZeroDivisionError, match=rf"component 0 .*\n.*at {re.escape(__file__)}"
            ):
                surface()
        context.clear_error()
    device.sum(xp.ones(1, device=device))  # waits for the component that did not fail


def test_a_write_under_a_replica_is_caught(device):
    w = dl.Variable([1.0])
    with dl.GradientTape() as tape:
        y = xp.sin(w.to_device(device))
    w.assign(2.0)
    with pytest.raises(RuntimeError, match="written to since"):
        tape.gradient(y, w)


def test_its_threads_end_with_the_device():
    before = workers()
    x = xp.ones(1, device=dl.ParallelDevice(["cpu:0", "cpu:1"]))
    threads = workers() - before
    del x
    gc.collect()
    assert len(threads) == 2
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()


MISUSES = [
    (lambda d: d.pack([1.0]), "each of 2 components, not 1"),
    (lambda d: d.pack([1.0, 1]), "not in dtype"),
    (lambda d: d.unpack(xp.ones(1)), "only its own tensors"),
    (lambda d: d.sum(d.pack([np.ones(1), np.ones(2)])), "differ in shape"),
    (lambda d: len(d.pack([np.ones(1), np.ones(2)])), "differs between components"),
    (lambda d: d.pack([1.0, 2.0]).item(), "device.unpack"),
    (lambda d: d.pack([1.0, 2.0]).to_device("cpu"), "device.unpack"),
    (lambda d: dl.ParallelDevice(["cpu", "cpu:0"]), "occurs twice"),
    (lambda d: dl.ParallelDevice([]), "a list of devices"),
    (lambda d: dl.ParallelDevice(["cpu"], name=3), "name must be a string"),
    (lambda d: dl.ParallelDevice([d]), "CPUs or GPUs"),
]


@pytest.mark.parametrize(("call", "message"), MISUSES)
def test_misuse_is_named(device, call, message):
    with pytest.raises(dl.BridgeError, match=message):
        call(device)


def model_loss(weights, x, labels):
    w1, b1, w2 = weights
    logits = xp.tanh(x @ w1 + b1) @ w2
    right = xp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
    return xp.sum(xp.log(xp.sum(xp.exp(logits), axis=1)) - right)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("traced", ["no", "the loss", "the gradient"])
def test_one_model_gives_the_same_results_every_way(device, asynchronous, split, traced):
    draw = np.random.default_rng(0)
    *weights, x = (dl.asarray(draw.standard_normal(s)) for s in [(4, 5), (5,), (5, 3), (7, 4)])
    labels = dl.asarray(draw.integers(0, 3, 7))
    loss, gradients = dl.value_and_grad(model_loss)(weights, x, labels)

    def split_loss(weights, x, labels):
        replicas = [w.to_device(device) for w in weights]
        return device.sum(model_loss(replicas, *(device.pack([a[:4], a[4:]]) for a in (x, labels))))

    f = split_loss if split else model_loss
    step = dl.value_and_grad(dl.trace(f) if traced == "the loss" else f)
    with dl.Context(asynchronous=asynchronous):
        found = (dl.trace(step) if traced == "the gradient" else step)(weights, x, labels)
    for y, expected in zip([found[0], *found[1]], [loss, *gradients], strict=True):
        np.testing.assert_allclose(y, expected, rtol=1e-12 if split else 0)


@pytest.mark.parametrize("seed", range(4))
def test_stress_with_failures_and_threads(device, seed):
    shared = dl.Context(asynchronous=True, in_flight=3)
    counter, outcomes, lock = dl.Variable(0.0), [], threading.Lock()

    def loss(x):
        return xp.sum(fail_if_negative(x) ** 2)

    def split(x):
        return device.sum(loss(device.pack([x[:1], x[1:]])))

    functions = [dl.grad(loss), dl.grad(split), dl.trace(dl.grad(split)), dl.grad(dl.trace(loss))]

    def step(choose):
        x = xp.asarray([1.0, 2.0, 3.0])
        fails = choose.random() < 0.3
        x[choose.randrange(3)] *= -1 if fails else 1
        expected, context = (2 * x).tolist(), choose.choice([shared, None, dl.Context()])
        # Leaving the shared context may raise another thread's error.
        with contextlib.suppress(ZeroDivisionError), context or dl.Context(asynchronous=True):
            try:
                y = choose.choice(functions)(x + 0 * counter)
                x[...] = 0
                outcomes.append(y.tolist() == expected and not fails)
            except ZeroDivisionError:
                outcomes.append(fails)
            with lock:
                counter.assign_add(1)
            shared.clear_error()

    def work(number):
        choose = random.Random(seed * 10 + number)
        for _ in range(25):
            step(choose)

    threads = [threading.Thread(target=work, args=(n,), daemon=True) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(2 * PATIENCE)
    assert not any(thread.is_alive() for thread in threads)
    assert outcomes == [True] * 100 and counter.item() == 100
    shared.clear_error()
    device.sum(xp.ones(1, device=device))  # waits for components that outlived a failure
