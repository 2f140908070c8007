"""`from_pointer`, printing, and the spellings of dtypes and devices."""

import ml_dtypes
import numpy as np
import pytest

import dlbridge as dl
from tests.support import run_python

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
tf = pytest.importorskip("tensorflow")
mx = pytest.importorskip("mlx.core")
pa = pytest.importorskip("pyarrow")


def test_from_pointer(no_leaks):
    a = np.arange(6, dtype=np.int32)
    t = dl.from_pointer(
        a.ctypes.data + 8, [3, 2], np.int32, strides=(-1, 3), readonly=True, owner=a
    )
    assert (t.shape, t.strides, t.nbytes, t.readonly) == ((3, 2), (-1, 3), 24, True)
    del a
    assert np.asarray(t).tolist() == [[2, 5], [1, 4], [0, 3]]


@pytest.mark.parametrize(
    ("address", "shape", "keywords", "message"),
    [
        (0, (1,), {}, "null"),
        (-8, (1,), {}, "no address"),
        ("0x10", (1,), {}, "integer"),
        (64, (-1,), {}, "negative"),
        (64, (2**70,), {}, "overflows"),
        (64, (1.5,), {}, "integers"),
        (64, (1,) * 65, {}, "65 dimensions"),
        (64, (1,), {"strides": (1, 1)}, "differ in length"),
        (64, (1,), {"device": "cuda:x"}, "unknown device"),
    ],
)
def test_from_pointer_refuses(address, shape, keywords, message, no_leaks):
    with pytest.raises(dl.BridgeError, match=message):
        dl.from_pointer(address, shape, "float32", **keywords)


def test_a_tensor_is_not_built_directly():
    with pytest.raises(TypeError, match=r"dl\.asarray"):
        dl.Tensor([1, 2])


def test_an_allocation_that_fails(no_leaks):
    with pytest.raises(MemoryError, match="cannot allocate"):
        dl.asarray(np.broadcast_to(np.zeros(1), (2**50,)), copy=True)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        (
            "float32",
            ["Float32", "f4", "torch.float32", "fp32", np.float32, np.dtype("f4"), torch.float],
        ),
        ("float32", [tf.float32, jax.numpy.float32, mx.float32, pa.float32()]),
        ("bfloat16", ["bf16", ml_dtypes.bfloat16, torch.bfloat16, tf.bfloat16, jax.numpy.bfloat16]),
        ("bool", [bool, np.bool_, torch.bool, tf.bool, mx.bool_, pa.bool_()]),
        ("int64", [int, np.longlong, torch.long]),
        ("float64", [float, "double", pa.float64()]),
    ],
)
def test_dtypes_as_people_type_them(name, spellings):
    for spelling in spellings:
        dtype = dl.asarray([1], dtype=spelling).dtype
        assert str(dtype) == name and dtype == spelling and dtype != "int8"
        assert np.dtype(dtype).name == name


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        (
            "cpu",
            [
                "CPU",
                "cpu:0",
                "/device:CPU:0",
                (1, 0),
                torch.device("cpu"),
                jax.devices("cpu")[0],
                mx.cpu,
            ],
        ),
        ("cuda:0", ["cuda", "CUDA:0", "gpu", "/GPU:0", torch.device("cuda")]),
        ("cuda:1", [torch.device("cuda", 1), (2, 1)]),
        ("metal:0", ["mps"]),
    ],
)
def test_devices_as_people_type_them(name, spellings):
    for spelling in spellings:
        device = dl.from_pointer(0, 0, "int8", device=spelling).device
        assert str(device) == name and device == spelling and device != "rocm"


def test_repr():
    assert repr(dl.asarray(b"ab")) == "Tensor([97, 98], dtype=uint8, readonly=True)"
    assert "..." in repr(dl.asarray(np.zeros(10_000))) and "shape=(0, 2)" in repr(
        dl.asarray(np.zeros((0, 2)))
    )


def test_ml_dtypes_is_imported_only_when_one_of_its_types_is_needed():
    printed = run_python("""
        import sys
        t = dl.asarray(np.ones(2), dtype="bfloat16")
        print(dl.to(dl.to(t, "dlbridge", dtype="f4"), "numpy"), "ml_dtypes" in sys.modules)
        print(dl.to(t, "numpy").dtype, "ml_dtypes" in sys.modules)
    """)
    assert printed.splitlines() == ["[1. 1.] False", "bfloat16 True"]
    code = "import ml_dtypes; print(dl.asarray(np.ones(1, ml_dtypes.int4)).dtype)"
    assert run_python(code) == "int4"
