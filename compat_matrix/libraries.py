"""The libraries. Adding one is one entry, made of the few lines of its own API that a cell needs.

None of these lines uses dlbridge, but for dlbridge's own entry.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

DEVICES = ("cpu", "cuda", "cuda_host")


@dataclass(frozen=True)
class Library:
    name: str
    module: str
    imports: str
    pointer: str
    """The address of the first element of `{0}`."""
    makes: Mapping[str, str]
    """For each of its devices, statements that make its array `x` of the NumPy array `a`."""
    views: str | None = None
    """How it gets a layout: by its own views, if this is its namespace; from a NumPy view, if this
    is "wraps"; or not at all."""
    special: Mapping[str, str | None] = field(default_factory=dict)
    """By case: other statements than those of `makes`, or None if it has no such array."""
    present: Mapping[str, str] = field(default_factory=dict)
    """For each device but the CPU, an expression that says whether it is there."""

    takes: str | None = None
    """Its own import of `x`. None if it only produces."""
    target: str = ""
    """What `dl.to` is given, if not its name."""
    reads: str = "np.from_dlpack(y).tolist()"
    """The values of `y` as Python lists, after one of its own kernels has been over them."""
    again: tuple[str, ...] = ()
    """Its ways to copy `y` and to move it to a device. Each result is read as `y` is."""
    dtype: str = "{0}.dtype"
    shape: str = "{0}.shape"
    keeps_read_only: bool = True
    """False if it would let the user write to read-only memory."""
    is_immutable: bool = False


_TORCH = "x = torch.from_numpy(a.view(f'u{min(a.itemsize, 8)}')).view(getattr(torch, a.dtype.name))"
_TORCH_CUDA = "torch.cuda.is_available()"
_JAX_IMPORTS = """\
import jax
import jax.numpy as jnp
x64 = lambda: (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)"""
_JAX = "with x64():\n    x = jnp.array(a, device=jax.devices('%s')[0])"
_TENSORFLOW = """\
import ctypes
import tensorflow as tf
def tf_pointer(t):
    if t.ndim and "CPU" in t.backing_device:
        return t._numpy().ctypes.data
    get = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    capsule = tf.experimental.dlpack.to_dlpack(t)
    return get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")[0]
def tf_values(t):
    try:
        return tf.stack([t, t]).numpy()[1].tolist()
    except tf.errors.NotFoundError:  # no kernel for the smallest dtypes
        return t.numpy().tolist()"""
_ARROW = """\
import pyarrow as pa
def arrow_view(v):
    if isinstance(v, pa.Scalar):
        return np.array(v.as_py(), v.type.to_pandas_dtype())
    v = v.to_tensor() if isinstance(v, pa.FixedShapeTensorArray) else v
    return v.to_numpy() if isinstance(v, pa.Tensor) else v.to_numpy(zero_copy_only=False)
def arrow_pointer(v):
    return v.buffers()[1].address if v.type == pa.bool_() else arrow_view(v).ctypes.data"""
_TVM = """\
import ctypes
import ml_dtypes
import tvm_ffi
def tvm_dtype(t):
    get = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_uint8), ctypes.py_object, ctypes.c_char_p)
    capsule = t.__dlpack__()  # t.dtype raises for complex numbers
    code, bits = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")[20:22]
    name = {5: "complex", 18: "bcomplex"}.get(code)
    return np.dtype(f"{name}{bits}" if name else str(t.dtype)), bits
def device_bytes(address, size):
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    to = ctypes.create_string_buffer(size)
    assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not (cuda.cuCtxSetCurrent(context) or cuda.cuCtxSynchronize())
    assert not cuda.cuMemcpyAsync(to, ctypes.c_size_t(address), ctypes.c_size_t(size), None)
    assert not cuda.cuStreamSynchronize(None)
    return to.raw
def tvm_values(t):  # it has no kernels, so read what it describes
    fetch = ctypes.string_at if t.__dlpack_device__()[0] in (1, 3) else device_bytes
    dtype, bits = tvm_dtype(t)
    def element(index):
        byte, bit = divmod(bits * int(np.dot(index, t.strides)), 8)
        raw = int.from_bytes(fetch(t.data_ptr() + byte, (bit + bits + 7) // 8), "little")
        return (raw >> bit & 2**bits - 1).to_bytes(dtype.itemsize, "little")
    data = b"".join(map(element, np.ndindex(*t.shape)))
    return np.frombuffer(data, dtype).reshape(t.shape).tolist()"""
_ONNXRUNTIME = """\
import ctypes
import os
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import ml_dtypes
import onnxruntime as ort
def ort_dtype(v):
    name = v.data_type()[7:-1].replace("float8", "float8_")
    others = {"float": "float32", "float8_e8m0": "float8_e8m0fnu", "float4e2m1": "float4_e2m1fn"}
    return np.dtype(others.get(name, name))
def ort_values(v):  # v.numpy() lacks bfloat16
    data = ctypes.string_at(v.data_ptr(), v.tensor_size_in_bytes())
    if "float4" in v.data_type():
        data = bytes(byte >> shift & 15 for byte in data for shift in (0, 4))
    return np.frombuffer(data, ort_dtype(v)).reshape(v.shape()).tolist()
def ort_identity(v):  # runs a model of one Identity node, written out as protobuf
    field = lambda number, data: bytes([number << 3 | 2, len(data)]) + data
    typed = field(2, field(1, bytes([8, v.element_type()])))
    graph = field(1, field(1, b"x") + field(2, b"y") + field(4, b"Identity")) + field(2, b"g")
    graph += field(11, field(1, b"x") + typed) + field(12, field(1, b"y") + typed)
    model = bytes([8, 12]) + field(7, graph) + field(8, bytes([16, 24]))
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    return session.run_with_ort_values(["y"], {"x": v})[0]"""
_PADDLE = """\
import paddle
def has_kernels(t):
    return t.dtype.name not in ("UINT16", "UINT32", "UINT64")
def paddle_values(t):
    if t.dtype.name.startswith(("BFLOAT", "FLOAT8")):  # tolist() would give their bits
        t = t.astype("float32")
    return (paddle.stack([t, t])[1] if has_kernels(t) else t).tolist()"""
_JAX_PERMUTED = """\
x = jnp.from_dlpack({0})
assert x.tolist() == {0}.tolist()  # JAX 0.6 ignores the strides, and so has no such array"""
_PLAIN = "x = a"

_ALL = (
    Library(
        "numpy",
        "numpy",
        "import numpy as np",
        "{0}.ctypes.data",
        {"cpu": _PLAIN},
        views="wraps",
        special={"big-endian": _PLAIN},
        takes="np.from_dlpack(x)",
        reads="np.stack([y, y])[1].tolist()",
        again=("y.copy()",),
        dtype="{0}.dtype.name",
    ),
    Library(
        "torch",
        "torch",
        "import torch",
        # `data_ptr` is for writing, and would move a copy-on-write tensor.
        "getattr({0}, 'const_data_ptr', {0}.data_ptr)()",
        {
            "cpu": f"{_TORCH}.clone()",
            "cuda": f"{_TORCH}.cuda()",
            "cuda_host": f"{_TORCH}.pin_memory()",
        },
        views="torch",
        special={
            "lazy-conjugate": "x = torch.from_numpy(a).conj()",
            "lazy-negative": "x = torch.from_numpy(a).conj().imag",
            "reversed": None,
            # PyTorch has these names, but no values to go with them.
            **dict.fromkeys(("int4", "int2", "int1", "uint4", "uint2", "uint1")),
        },
        present={"cuda": _TORCH_CUDA, "cuda_host": _TORCH_CUDA},
        takes="torch.from_dlpack(x)",
        reads="torch.stack([y, y])[1].tolist()",
        again=("y.clone()", "y.to('cpu', copy=True)"),
        keeps_read_only=False,
    ),
    Library(
        "cupy",
        "cupy",
        "import cupy",
        "{0}.data.ptr",
        {"cuda": "x = cupy.asarray(a)"},
        views="cupy",
        present={"cuda": "cupy.cuda.runtime.getDeviceCount()"},
        takes="cupy.from_dlpack(x)",
        reads="cupy.stack([y, y])[1].tolist()",
        again=("y.copy()", "cupy.asarray(y.get())"),
        keeps_read_only=False,
    ),
    Library(
        "jax",
        "jax",
        _JAX_IMPORTS,
        "{0}.unsafe_buffer_pointer()",
        {"cpu": _JAX % "cpu", "cuda": _JAX % "cuda"},
        special={
            "transposed": _JAX_PERMUTED.format("a.T"),
            "channels-last": _JAX_PERMUTED.format("np.moveaxis(a, 3, 1)"),
            "lazy-result": "x = jnp.array(a, device=jax.devices('cpu')[0]) * 2",
        },
        present={"cuda": "jax.devices('cuda')"},
        takes="jnp.from_dlpack(x)",
        # JAX 0.6 aborts if it stacks integers of two bits.
        reads="x64()(jnp.stack)([y.astype('int8') if 'int2' in y.dtype.name else y] * 2)"
        ".tolist()[1]",
        again=("x64()(jnp.copy)(y)", "x64()(jax.device_put)(y, may_alias=False)"),
        is_immutable=True,
    ),
    Library(
        "tensorflow",
        "tensorflow",
        _TENSORFLOW,
        "tf_pointer({0})",
        {
            "cpu": "with tf.device('CPU:0'):\n    x = tf.constant(a)",
            "cuda": "with tf.device('GPU:0'):\n    x = tf.identity(tf.constant(a))",
        },
        present={"cuda": "tf.config.list_physical_devices('GPU')"},
        takes="tf.experimental.dlpack.from_dlpack(x.__dlpack__())",
        reads="tf_values(y)",
        again=("tf.raw_ops.DeepCopy(x=y)", "tf.identity(y)"),
        dtype="{0}.dtype.name",
        is_immutable=True,
    ),
    Library(
        "mlx",
        "mlx.core",
        "import mlx.core as mx",
        "np.asarray({0}.view(mx.uint16) if {0}.dtype == mx.bfloat16 else {0}).ctypes.data",
        {"cpu": "x = mx.array(a, getattr(mx, a.dtype.name.replace('bool', 'bool_')))"},
        views="mx",
        special={"lazy-result": "x = mx.array(a) * 2"},
        takes="mx.from_dlpack(x)",
        reads="mx.stack([y, y], stream=mx.cpu).tolist()[1]",
        again=("mx.contiguous(y, stream=mx.cpu)",),
        is_immutable=True,
    ),
    Library(
        "pyarrow",
        "pyarrow",
        _ARROW,
        "arrow_pointer({0})",
        {"cpu": "x = pa.array(a) if a.ndim == 1 else pa.Tensor.from_numpy(a)"},
        views="wraps",
        takes="(pa.Array if len(shape) == 1 else pa.FixedShapeTensorArray).from_dlpack(x)",
        reads="arrow_view(pa.concat_arrays([y]) if isinstance(y, pa.Array) else y).tolist()",
        dtype="arrow_view({0}).dtype",
        again=("y.copy_to(pa.default_cpu_memory_manager()) if isinstance(y, pa.Array) else y",),
        shape="arrow_view({0}).shape",
        is_immutable=True,
    ),
    Library(
        "dlbridge",
        "dlbridge",
        "import dlbridge as dl",
        "{0}.data_ptr",
        {
            "cpu": "x = dl.asarray(a)",
            "cuda": "x = dl.asarray(a, device='cuda')",
            "cuda_host": "x = dl.asarray(a, device='cuda_host')",
        },
        views="wraps",
        present=dict.fromkeys(DEVICES[1:], "dl.asarray([0], device='cuda').size"),
        takes="dl.from_dlpack(x)",
        reads="dl.to(y, 'numpy', copy=True).tolist()",
        again=("dl.asarray(y, copy=True)", "dl.asarray(y, device='cpu')"),
    ),
    Library(
        "tvm-ffi",
        "tvm_ffi",
        _TVM,
        "{0}.data_ptr()",
        {"cpu": "x = tvm_ffi.from_dlpack(a)"},
        views="wraps",
        takes="tvm_ffi.from_dlpack(x)",
        target="tvm_ffi",
        reads="tvm_values(y)",
        dtype="tvm_dtype({0})[0]",
        keeps_read_only=False,
    ),
    Library(
        "pydlpack",
        "dlpack",
        "import dlpack",
        "a.ctypes.data",
        {"cpu": "x = dlpack.asdlpack(a)"},
        views="wraps",
        dtype="a.dtype",
        shape="a.shape",
    ),
    Library(
        "array-api-strict",
        "array_api_strict",
        "import array_api_strict as xp",
        "np.from_dlpack({0}).ctypes.data",
        {"cpu": "x = xp.asarray(a)"},
        views="wraps",
        takes="xp.from_dlpack(x)",
        target="xp",
        reads="np.from_dlpack(xp.stack([y, y]))[1].tolist()",
        again=("xp.asarray(y, copy=True)", "y.to_device(y.device)"),
    ),
    Library(
        "warp",
        "warp",
        "import warp as wp\nwp.init()",
        "{0}.ptr",
        {"cpu": "x = wp.array(a, device='cpu', copy=False)"},
        views="wraps",
        takes="wp.from_dlpack(x)",
        reads="wp.clone(y).numpy().tolist()",  # compiling a kernel would take seconds for each cell
        again=("y.contiguous()", "y.to('cpu')"),
        dtype="{0}.dtype.__name__",
        keeps_read_only=False,
    ),
    Library(
        "onnxruntime",
        "onnxruntime",
        _ONNXRUNTIME,
        "{0}.data_ptr()",
        {"cpu": "x = ort.OrtValue.ortvalue_from_numpy(a)"},
        takes="ort.OrtValue.from_dlpack(x)",
        reads="ort_values(y)",
        again=("ort_identity(y) if y.element_type() < 23 else y",),  # newer types have no kernel
        dtype="ort_dtype({0})",
        shape="{0}.shape()",
        keeps_read_only=False,
    ),
    Library(
        "paddle",
        "paddle",
        _PADDLE,
        "{0}.data_ptr()",
        {"cpu": "x = paddle.to_tensor(a, place='cpu')"},
        views="paddle",
        takes="paddle.from_dlpack(x)",
        reads="paddle_values(y)",
        again=("y.clone() if has_kernels(y) else y", "y.cpu()"),
        dtype="{0}.dtype.name.lower()",
        keeps_read_only=False,
    ),
)
LIBRARIES = {library.name: library for library in _ALL}


@cache
def _distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def version(library: Library) -> str | None:
    """The installed version, or None. Nothing is imported."""
    package = library.module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        return None
    try:
        return importlib.metadata.version(library.name)
    except importlib.metadata.PackageNotFoundError:
        names = _distributions().get(package)
        return importlib.metadata.version(names[0]) if names else "unknown"
