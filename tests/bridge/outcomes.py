"""What `to` and `explain` make of a grid of sources, targets and keywords.

`outcomes_0_1.json` is what this file printed under release 0.1.
"""

import array
import collections
import dataclasses
import json
import types
import warnings
import zlib

import jax.numpy as jnp
import ml_dtypes
import mlx.core as mx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import tensorflow as tf
import torch

import dlbridge as dl
from tests.support import aligned, read_only


def matrix(dtype="float32", offset=0):
    return aligned(np.arange(12).reshape(3, 4), dtype, offset)


def tensor(dtype="float32"):
    return torch.from_numpy(matrix(dtype)).clone()


def column(dtype="float32"):
    return pa.array(matrix(dtype).ravel())


class Exporter:
    def __init__(self):
        self.array = matrix()
        self.__dlpack_device__ = self.array.__dlpack_device__

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)


def described():
    a = matrix()
    return types.SimpleNamespace(__array_interface__=a.__array_interface__, owner=a)


Pair = collections.namedtuple("Pair", "x label")
Batch = dataclasses.make_dataclass("Batch", ["x", "label"], frozen=True)

SOURCES = {
    **{f"numpy {d}": lambda d=d: matrix(d) for d in ("f4", "f8", "i8", "u1", "?", "c8", ">i4")},
    "numpy bfloat16": lambda: matrix(ml_dtypes.bfloat16),
    "numpy float8": lambda: matrix(ml_dtypes.float8_e4m3fn),
    "numpy too large": lambda: aligned([2**40]),
    "numpy transposed": lambda: matrix().T,
    "numpy reversed": lambda: matrix()[::-1],
    "numpy stepped": lambda: matrix()[:, ::2],
    "numpy broadcast": lambda: np.broadcast_to(matrix()[0], (2, 4)),
    "numpy misaligned": lambda: matrix(offset=4),
    "numpy read-only": lambda: read_only(matrix()),
    "numpy empty": lambda: matrix()[:0],
    "numpy 0-d": lambda: aligned(3, "f4"),
    "numpy field": lambda: aligned(np.ones(3, "f4,u1"))["f0"],
    "numpy masked": lambda: np.ma.array(matrix()),
    "numpy text": lambda: np.array(["a"]),
    "torch": tensor,
    "torch int64": lambda: tensor("int64"),
    "torch bfloat16": lambda: tensor().bfloat16(),
    "torch transposed": lambda: tensor().T,
    "torch conjugated": lambda: tensor("c8").conj(),
    "torch negated": lambda: tensor("c8").conj().imag,
    "torch with grad": lambda: tensor().requires_grad_(),
    "torch parameter": lambda: torch.nn.Parameter(tensor(), requires_grad=False),
    "torch subclass": lambda: tensor().as_subclass(type("Own", (torch.Tensor,), {})),
    "torch meta": lambda: torch.empty(3, device="meta"),
    "jax": lambda: jnp.array(matrix()) + 0,
    "tensorflow": lambda: tf.constant(matrix()),
    "tensorflow variable": lambda: tf.Variable(matrix()),
    "tensorflow text": lambda: tf.constant("a"),
    "Tensor": lambda: dl.asarray(matrix()),
    "Tensor read-only": lambda: dl.asarray(read_only(matrix())),
    "arrow": column,
    "arrow booleans": lambda: column("?"),
    "arrow chunks": lambda: pa.chunked_array([column(), column()]),
    "arrow nulls": lambda: pa.array([1, None]),
    "arrow lists": lambda: pa.FixedSizeListArray.from_arrays(column(), 4),
    "arrow uneven lists": lambda: pa.array([[1], [2, 3]]),
    "arrow table": lambda: pa.table({"a": column(), "b": column("i4")}),
    "pandas series": lambda: pd.Series(matrix().ravel(), copy=False),
    "polars series": lambda: pl.from_arrow(column()),
    "memoryview": lambda: memoryview(matrix()),
    "capsule": lambda: matrix().__dlpack__(),
    "exporter": Exporter,
    "array interface": described,
    "dict": lambda: {"a": matrix(), "b": [tensor(), "text", None], "c": (matrix()[::-1], 1)},
    "ordered dict": lambda: collections.OrderedDict(a=matrix()),
    "named tuple": lambda: Pair(matrix(), 1),
    "dataclass": lambda: Batch(matrix(), 1),
    "deque": lambda: collections.deque([matrix()], 3),
    "mapping proxy": lambda: types.MappingProxyType({"a": matrix()}),
    "numbers": lambda: [1, 2],
    "text": lambda: "torch",
    "object": object,
}
UNALIGNED = {  # by chance, so whether JAX and TensorFlow can share them is not recorded
    "numpy scalar": lambda: np.float32(3),
    "mlx": lambda: mx.array(matrix()),
    "pandas frame": lambda: pd.DataFrame({"a": matrix().ravel()}),
    "bytearray": lambda: bytearray(3),
    "array.array": lambda: array.array("f", [1, 2]),
}
TARGETS = {
    **{
        name: name for name in ("numpy", "torch", "jax", "tensorflow", "mlx", "pyarrow", "dlbridge")
    },
    "a module": torch,
    "an ndarray": np.zeros(1),
    "a torch tensor": torch.zeros(1),
}
KEYWORDS = [
    {},
    {"copy": True},
    {"copy": False},
    {"dtype": "float32"},
    {"dtype": "int16"},
    {"device": "cpu"},
    {"device": "cuda"},
    {"contiguous": True},
    {"writable": True},
    {"writable": False},
    {"copy": False, "writable": False},
    {"stream": 1},
]
NEWER_ERRORS = ["RaggedListsError", "TextError"]  # each derives from what release 0.1 raised


def sketch(x):
    """The types of a result, and the dtype, shape, layout and values of each array."""
    if isinstance(x, dict):
        return f"{type(x).__name__}({', '.join(f'{k}={sketch(v)}' for k, v in x.items())})"
    if isinstance(x, list | tuple | collections.deque | Batch):
        items = vars(x).values() if isinstance(x, Batch) else x
        return f"{type(x).__name__}({', '.join(map(sketch, items))})"
    try:
        t = dl.from_dlpack(x.detach() if torch.is_tensor(x) else x)
    except dl.BridgeError:
        return type(x).__name__
    values = zlib.crc32(dl.to(t, "numpy").astype("c16").tobytes()) % 1000
    notes = " read-only" * t.readonly + " with grad" * getattr(x, "requires_grad", False)
    return f"{type(x).__name__} {t.dtype}{list(t.shape)} {t.strides} #{values}{notes}"


def attempt(call):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", dl.PrecisionWarning)
        try:
            return call() + " warns" * any(w.category is dl.PrecisionWarning for w in warned)
        except dl.BridgeError as error:
            kind = next(k for k in type(error).__mro__ if k.__name__ not in NEWER_ERRORS)
            return " ".join([kind.__name__, *getattr(error, "reasons", ())])


def outcome(make, target, keywords):
    def cross():
        x = make()
        y = dl.to(x, target, **keywords)
        return "itself" if y is x else sketch(y)

    def plan():
        found = dl.explain(make(), target, **keywords)
        return "shares" if found.shares else f"copies {found.nbytes} {' '.join(found.reasons)}"

    return f"{attempt(cross)}; {attempt(plan)}"


def grid():
    """For each source and target, the outcome with each set of keywords."""
    return {
        f"{source} to {name}": [outcome(make, target, keywords) for keywords in KEYWORDS]
        for source, make in (SOURCES | UNALIGNED).items()
        for name, target in TARGETS.items()
        if not (source in UNALIGNED and name in ("jax", "tensorflow"))
    }


if __name__ == "__main__":
    numbers = collections.defaultdict(lambda: len(numbers))
    cells = {key: " ".join(str(numbers[o]) for o in row) for key, row in grid().items()}
    print(json.dumps({"outcomes": list(numbers), "cells": cells}, indent=0))
