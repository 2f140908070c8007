"""PyTorch, CuPy and JAX on a real GPU. Run by scripts/gpu."""

import contextlib
import itertools

import numpy as np
import pytest

import dlbridge as dl

pytestmark = pytest.mark.gpu

SIZE = 1 << 20
SLOW_CYCLES = 400_000_000  # a fifth of a second, far longer than any host call
SPIN = r"""
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


class Torch:
    def __init__(self):
        self.xp = pytest.importorskip("torch")
        if not self.xp.cuda.is_available():
            pytest.skip("this PyTorch was built without CUDA")
        self.stream = self.xp.cuda.Stream()

    def side_stream(self):
        return self.xp.cuda.stream(self.stream)

    def stall(self):
        self.xp.cuda._sleep(SLOW_CYCLES)

    def zeros(self):
        return self.xp.zeros(SIZE, device="cuda")

    def late(self, value):
        """An array that gets its value behind a slow kernel."""
        x = self.zeros()
        self.stall()
        x += value
        return x

    def is_busy(self):
        return not self.stream.query()

    def address(self, x):
        return x.data_ptr()


class CuPy(Torch):
    def __init__(self):
        self.xp = pytest.importorskip("cupy")
        self.stream = self.xp.cuda.Stream(non_blocking=True)
        self.spin = self.xp.RawKernel(SPIN, "spin")

    def side_stream(self):
        return self.stream

    def stall(self):
        self.spin((1,), (1,), (np.int64(SLOW_CYCLES),))

    def zeros(self):
        return self.xp.zeros(SIZE, "float32")

    def is_busy(self):
        return not self.stream.done

    def address(self, x):
        return x.data.ptr


class Jax:
    def __init__(self):
        jax = pytest.importorskip("jax")
        if jax.default_backend() != "gpu":
            pytest.skip("this JAX was built without CUDA")
        self.xp = jax.numpy

        def slow(value):
            square = self.xp.eye(8192) * value
            for _ in range(40):
                square = self.xp.tanh(square @ square)
            return self.xp.full(SIZE, value) + square[0, 1]

        self.slow = jax.jit(slow)

    side_stream = contextlib.nullcontext

    def late(self, value):
        self.result = self.slow(self.xp.float32(value))
        return self.result

    def is_busy(self):
        return not self.result.is_ready()

    def address(self, x):
        return x.unsafe_buffer_pointer()


FRAMEWORKS = {"torch": Torch, "cupy": CuPy, "jax": Jax}


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FRAMEWORKS, 2)))
@pytest.mark.parametrize("through_a_tensor", [False, True])
def test_side_streams_behind_a_slow_kernel(source, target, through_a_tensor):
    producer, consumer = FRAMEWORKS[source](), FRAMEWORKS[target]()
    for value in (1, 2):  # the first round compiles and loads kernels, which may wait
        with producer.side_stream():
            x = producer.late(value)
            given = dl.from_dlpack(x) if through_a_tensor else x
            with consumer.side_stream():
                y = dl.to(given, target, copy=False)
                host_did_not_wait = producer.is_busy()
                assert float(y.min()) == float(y.max()) == value
        assert consumer.address(y) == producer.address(x)
    assert host_did_not_wait


@pytest.mark.parametrize(("source", "target"), [("torch", "cupy"), ("cupy", "torch")])
def test_the_producers_allocator_does_not_reuse_memory_that_is_being_read(source, target):
    producer, consumer = FRAMEWORKS[source](), FRAMEWORKS[target]()
    for _ in range(2):
        with producer.side_stream():
            x = producer.zeros() + 7
            with consumer.side_stream():
                y = dl.to(x, target)
                consumer.stall()
                total = y.sum()
            del x, y
            scribbles = [producer.zeros() for _ in range(8)]
        with consumer.side_stream():
            assert float(total) == 7 * SIZE and len(scribbles) == 8


@pytest.mark.parametrize("target", FRAMEWORKS)
def test_pinned_transfers(target):
    consumer = FRAMEWORKS[target]()
    pinned = dl.asarray(np.full(SIZE, 3, "f4"), device="cuda_host")
    with dl.Stream():
        t = dl.asarray(pinned, device="cuda")
    with consumer.side_stream():
        doubled = dl.to(t, target, copy=False) * 2
        assert (dl.to(doubled, "numpy", device="cuda_host") == 6).all()


def test_pytorch_knows_our_pinned_memory():
    Torch()
    assert dl.to(np.ones(10), "torch", device="cuda_host").is_pinned()


@pytest.mark.parametrize("source", FRAMEWORKS)
def test_layouts_and_dtypes_are_changed_on_the_device(source):
    FRAMEWORKS[source]()
    a = np.arange(300, dtype="i4").reshape(20, 15)
    x = dl.to(a, source, device="cuda").T
    y = dl.to(x, "dlbridge", dtype="f4", contiguous=True)
    assert (y.device.type, y.strides) == ("cuda", (20, 1))
    assert np.array_equal(dl.to(y, "numpy"), a.T)
    with pytest.raises(OverflowError):
        dl.to(x, "dlbridge", dtype="uint8")


def test_cupys_negative_strides_and_pytorchs_lazy_bits():
    cupy, torch = CuPy().xp, Torch().xp
    assert dl.to(cupy.arange(3)[::-1], "torch").tolist() == [2, 1, 0]
    assert dl.to(torch.tensor([1 + 2j], device="cuda").conj().imag, "cupy").tolist() == [-2]
