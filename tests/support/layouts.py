"""Hypothesis strategies for arrays of any layout."""

import math

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from tests.support import aligned

STANDARD = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
FLOAT8 = [
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
]
SUB_BYTE = ["int4", "uint4", "int2", "uint2", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]
ALL = [*STANDARD, "bfloat16", *FLOAT8, *SUB_BYTE]
SMALL_EXTENTS = st.integers(0, 5)


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def values(shape, name):
    """Small positive numbers that do not repeat in step with any short axis."""
    numbers = np.random.default_rng(0).integers(0, 100, math.prod(shape)).reshape(shape)
    if name.startswith("complex"):
        return np.asarray(numbers + 1j * (numbers % 7), name)
    small = name in FLOAT8 or name in SUB_BYTE or name == "bool"
    return np.asarray(numbers % 2 + ("float" in name) if small else numbers).astype(
        numpy_dtype(name)
    )


@st.composite
def views(draw, name, *, extents=SMALL_EXTENTS, max_dims=4, misaligned=True):
    """A writable-or-broadcast view: stepped, reversed, permuted, offset, 0-d or empty."""
    shape = draw(st.lists(extents, max_size=max_dims))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1, -2, 3])) for _ in shape]
    item = numpy_dtype(name).itemsize
    offset = draw(st.sampled_from([0, 0, 0, item, *([1] if misaligned else [])]))
    whole = [
        n * abs(step) + draw(st.sampled_from([0, 0, 1]))
        for n, step in zip(shape, steps, strict=True)
    ]
    array = aligned(values(whole, name), offset=offset)
    array = array[(*(slice(None, None, step) for step in steps), ...)]
    array = array[(*(slice(n) for n in shape), ...)]
    if shape and draw(st.integers(0, 5)) == 0:
        strides = list(array.strides)
        strides[draw(st.integers(0, len(shape) - 1))] = 0
        array = np.ndarray(array.shape, array.dtype, *_memory_of(array), strides)
    return array.transpose(draw(st.permutations(range(len(shape)))))


def _memory_of(array):
    base = array.base
    return base, array.ctypes.data - base.ctypes.data if array.size else 0
