"""Each framework's own way to make an array, read its values and find its address. None of it goes
through dlbridge, so it can judge dlbridge."""

import importlib

import numpy as np

import dlbridge as dl
from tests.support import aligned
from tests.support.layouts import ALL, FLOAT8, STANDARD, numpy_dtype


class NumPy:
    dtypes = ALL

    def make(self, view):
        return view

    def values(self, x):
        assert isinstance(x, np.ndarray)
        return x

    def address(self, x):
        return self.values(x).ctypes.data

    def takes(self, view):
        """Whether it can use the memory of this writable view as it is."""
        return True


class Dlbridge(NumPy):
    def make(self, view):
        return dl.asarray(view)

    def values(self, x):
        assert isinstance(x, dl.Tensor)
        return np.asarray(x)

    def address(self, x):
        return x.data_ptr


def _forwards(view):
    return all(stride >= 0 or n == 1 for stride, n in zip(view.strides, view.shape, strict=True))


class Torch(NumPy):
    dtypes = (*STANDARD, "bfloat16", *FLOAT8[3:])

    def make(self, view):
        import torch

        view = view if self.takes(view) and min(view.strides, default=0) >= 0 else aligned(view)
        if view.dtype.name in STANDARD:
            return torch.from_numpy(view)
        return torch.from_numpy(view.view(f"i{view.itemsize}")).view(
            getattr(torch, view.dtype.name)
        )

    def values(self, x):
        import torch

        name = str(x.dtype).removeprefix("torch.")
        bits = x if name in STANDARD else x.view(getattr(torch, f"int{8 * x.element_size()}"))
        return bits.numpy().view(numpy_dtype(name))

    def takes(self, view):
        return _forwards(view) and view.ctypes.data % view.itemsize == 0


class Jax(NumPy):
    dtypes = (*STANDARD, "bfloat16", *FLOAT8, "int4", "uint4", "int2", "uint2", "float4_e2m1fn")

    def make(self, view):
        import jax

        if view.dtype.name in STANDARD and view.size and self.takes(view):
            return jax.numpy.from_dlpack(view)  # keeps a permuted layout
        return jax.device_put(view.copy())

    def values(self, x):
        import jax

        assert isinstance(x, jax.Array)
        return np.asarray(x)

    def address(self, x):
        return x.unsafe_buffer_pointer()

    def takes(self, view):
        order = sorted(range(view.ndim), key=lambda axis: -view.strides[axis])
        keeps_layouts = importlib.import_module("jax").__version_info__ >= (0, 11, 2)
        if not (view.flags.c_contiguous or keeps_layouts):
            return False
        whole_bytes = view.dtype.name in (*STANDARD, "bfloat16", *FLOAT8)
        return (
            whole_bytes and view.transpose(order).flags.c_contiguous and view.ctypes.data % 64 == 0
        )


class TensorFlow(NumPy):
    dtypes = (
        *STANDARD,
        "bfloat16",
        *FLOAT8[2:7],
        "int4",
        "uint4",
        "int2",
        "uint2",
        "float4_e2m1fn",
    )

    def make(self, view):
        import tensorflow as tf

        return tf.constant(view.copy())

    def values(self, x):
        return x._numpy() if x.ndim else aligned(x._numpy())  # which gives a scalar as a copy

    def takes(self, view):
        shared = view.dtype.name in (*STANDARD, "bfloat16")
        return shared and view.flags.c_contiguous and view.ctypes.data % 64 == 0

    def address(self, x):
        import tensorflow as tf

        from tests.support.producers import look_into

        if x.dtype.name not in (*STANDARD, "bfloat16"):
            return super().address(x)
        capsule = tf.experimental.dlpack.to_dlpack(x)
        return look_into(capsule).tensor.data


class Mlx(NumPy):
    dtypes = (*STANDARD[:-1], "bfloat16")

    def make(self, view):
        import mlx.core as mx

        if view.dtype.name == "bfloat16":
            return mx.array(view.copy().view(np.uint16)).view(mx.bfloat16)
        element = mx.bool_ if view.dtype == bool else getattr(mx, view.dtype.name)
        if view.ndim < 2:
            return mx.array(view.copy(), dtype=element)
        return mx.array(view.T[::-1].copy(), dtype=element)[::-1].T  # a strided view of its own

    def values(self, x):
        import mlx.core as mx

        if x.dtype == mx.bfloat16:
            return np.asarray(x.view(mx.uint16)).view(numpy_dtype("bfloat16"))
        return np.asarray(x)

    def takes(self, view):
        return False


class Arrow(NumPy):
    dtypes = STANDARD[:-2]

    def make(self, view):
        import pyarrow as pa

        flat = pa.array(np.concatenate([np.ones(3, view.dtype), view.ravel()]))[3:]
        if view.ndim == 0:
            return flat[0]
        for axis in range(view.ndim - 1, 0, -1):
            kind, rows = pa.list_(flat.type, view.shape[axis]), int(np.prod(view.shape[:axis]))
            flat = pa.Array.from_buffers(kind, rows, [None], children=[flat])
        return flat

    def _flat(self, x):
        import pyarrow as pa

        if isinstance(x, pa.Scalar):
            return pa.repeat(x, 1), []
        shape = [len(x)]
        if isinstance(x, pa.FixedShapeTensorArray):
            return x.storage.flatten(), shape + x.type.shape
        while isinstance(x, pa.FixedSizeListArray):
            shape.append(x.type.list_size)
            x = x.flatten()
        return x, shape

    def values(self, x):
        flat, shape = self._flat(x)
        flat.validate(full=True)
        return flat.to_numpy(zero_copy_only=False).reshape(shape)

    def takes(self, view):
        natural = view.ctypes.data % view.itemsize == 0
        return view.ndim > 0 and view.dtype != bool and view.flags.c_contiguous and natural


PEERS = {
    "numpy": NumPy(),
    "dlbridge": Dlbridge(),
    "torch": Torch(),
    "jax": Jax(),
    "tensorflow": TensorFlow(),
    "mlx": Mlx(),
    "pyarrow": Arrow(),
}
