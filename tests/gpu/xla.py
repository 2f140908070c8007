"""Steps on XLA's compute stream that need no compiled kernel, and so run on the simulated GPU too.

Each is a jitted `buffer_callback` that queues a copy on the stream that XLA gives it. Nothing here
uses dlbridge. XLA leaves the device that it last used current, so end with `settle()`.
"""

import ctypes
import functools

import numpy as np
import pytest

SLOW_CYCLES = 600_000_000  # a third of a second, far longer than any host call


def require(device=0):
    """JAX, with that GPU."""
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX was built without CUDA")
    if device >= jax.local_device_count():
        pytest.skip(f"there is no cuda:{device}")
    return jax


def put(values, device=0):
    """An array in XLA's own memory. This waits for the upload, which waits for queued steps."""
    jax = require(device)
    return jax.device_put(np.asarray(values), jax.local_devices()[device]).block_until_ready()


def _call(name, *words):
    return getattr(ctypes.CDLL("libcuda.so.1"), name)(*map(ctypes.c_void_p, words))


def _stall(stream):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        torch.cuda._sleep(SLOW_CYCLES)


def _stall_and_copy(context, result, *arguments):
    to, source = (b.__cuda_array_interface__["data"][0] for b in (result, arguments[-1]))
    _stall(context.stream)
    size = int(np.prod(result.shape)) * result.dtype.itemsize
    assert _call("cuMemcpyAsync", to, source, size, context.stream) == 0


@functools.cache
def step(callback, donate=False):
    """A jitted `callback(context, result, *arguments)`. Its result is like its first argument, and
    with `donate` it is that argument's memory."""
    jax = require()
    from jax.experimental.buffer_callback import buffer_callback

    def run(x, *more):
        like, aliases = jax.ShapeDtypeStruct(x.shape, x.dtype), {0: 0} if donate else {}
        return buffer_callback(callback, like, input_output_aliases=aliases)(x, *more)

    return jax.jit(run, donate_argnums=0 if donate else ())


def read_late(x):
    """A copy of `x`, which XLA makes behind a stall."""
    return step(_stall_and_copy)(x)


def overwrite_late(x, source):
    """Donates `x` to a step that fills it from `source`, behind a stall."""
    return step(_stall_and_copy, donate=True)(x, source)


@functools.cache
def compute_stream(device=0):
    streams = []
    step(lambda context, *_: streams.append(context.stream))(put([0], device)).block_until_ready()
    return streams[0]


def is_busy(device=0):
    """Whether the compute stream has work left. Call `settle` first, or the first call waits."""
    torch = pytest.importorskip("torch")
    return not torch.cuda.ExternalStream(compute_stream(device), device).query()


def settle(device=0):
    """Waits for the device, and for XLA's thread that lets go of what finished work held."""
    compute_stream(device)
    pytest.importorskip("torch").cuda.synchronize(device)
    put([0], device)
