"""Capsules from others: every field, and every way to get one wrong."""

import gc

import ml_dtypes
import numpy as np
import pytest

import dlbridge as dl
from tests.support.producers import IS_COPIED, PADDED, READ_ONLY, Producer, capsule_name, look_into

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.mark.parametrize("version", [None, (1, 0), (1, 99)])
@pytest.mark.parametrize("raw", [False, True])
def test_the_deleter_runs_once_after_the_last_user(version, raw):
    producer = Producer(version=version, byte_offset=8)
    t = dl.from_dlpack(producer.capsule() if raw else producer)
    assert (t.shape, t.strides, t.data_ptr) == ((2, 3), (3, 1), producer.memory.ctypes.data + 8)
    a = dl.to(t, "numpy")
    del t
    assert producer.deleted == 0 and a[0].tolist() == [2, 3, 4]
    del a
    assert (producer.exports, producer.deleted) == (1, 1)


def test_a_producer_is_asked_once_even_if_a_copy_follows():
    producer = Producer(strides=(-3, 1), byte_offset=12)
    assert dl.to(producer, "numpy", contiguous=True).tolist() == [[3, 4, 5], [0, 1, 2]]
    assert (producer.exports, producer.deleted) == (1, 1)


def test_a_producer_from_before_max_version():
    class Old:
        def __dlpack__(self, stream=None):
            return np.arange(2).__dlpack__()

    assert dl.to(Old(), "numpy").tolist() == [0, 1]


BAD = {
    "major version": ({"version": (2, 0)}, r"version 2\.0"),
    "negative extent": ({"shape": (2, -3)}, "negative extent -3"),
    "overflowing shape": ({"shape": (2**40, 2**40)}, "overflows"),
    "overflowing empty shape": ({"shape": (0, 2**40, 2**40)}, "overflows"),
    "overflowing stride": ({"strides": (2**62, 1)}, "overflows"),
    "stride below address zero": ({"strides": (-(2**50), 1)}, "address space"),
    "wrapping offset": ({"byte_offset": 2**64 - 8}, "address space"),
    "65 dimensions": ({"shape": (1,) * 65}, "65 dimensions"),
    "negative rank": ({"ndim": -1}, "-1 dimensions"),
    "null shape": ({"shape": None, "ndim": 2}, "null shape"),
    "null data": ({"data": None}, "null"),
    "no bits": ({"dtype": (2, 0, 1)}, "0 bits"),
    "no lanes": ({"dtype": (2, 32, 0)}, "0 lanes"),
}


@pytest.mark.parametrize(("fields", "message"), BAD.values(), ids=BAD)
@pytest.mark.parametrize("destructor", [True, False])
def test_a_malformed_tensor_is_refused_and_still_deleted_once(fields, message, destructor):
    producer = Producer(**fields, destructor=destructor)
    with pytest.raises(BufferError, match=message) as caught:
        dl.from_dlpack(producer)
    assert isinstance(caught.value, dl.BridgeError)
    assert (producer.exports, producer.deleted) == (1, 1)


def test_a_misnamed_capsule():
    producer = Producer(name=b"tensor")
    with pytest.raises(dl.BridgeError, match="named 'tensor'"):
        dl.from_dlpack(producer)
    assert producer.deleted == 1


def test_a_used_capsule():
    producer = Producer()
    capsule = producer.capsule()
    t = dl.from_dlpack(capsule)
    with pytest.raises(ValueError, match="already used"):
        dl.from_dlpack(capsule)
    del t, capsule
    gc.collect(0)
    assert producer.deleted == 1


def test_a_capsule_is_not_used_up_by_a_plan_or_a_refusal():
    capsule = np.arange(3)[::-1].__dlpack__()
    assert dl.explain(capsule, "numpy", contiguous=True).reasons == ("layout",)
    with pytest.raises(dl.CopyRequiredError):
        dl.to(capsule, "numpy", contiguous=True, copy=False)
    assert capsule_name(capsule) == b"dltensor"
    assert dl.to(capsule, "numpy").tolist() == [2, 1, 0]


def test_a_producer_that_raises_or_returns_no_capsule():
    class Broken(Producer):
        def __dlpack__(self, **keywords):
            if isinstance(self.outcome, BaseException):
                raise self.outcome
            return self.outcome

    producer = Broken()
    producer.outcome = KeyError("the disk is gone")
    with pytest.raises(BufferError, match="Broken.*KeyError.*the disk is gone") as caught:
        dl.from_dlpack(producer)
    assert caught.value.__cause__ is producer.outcome
    producer.outcome = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        dl.from_dlpack(producer)
    producer.outcome = 3
    with pytest.raises(dl.BridgeError, match="returned the type int"):
        dl.from_dlpack(producer)


def test_the_edges_of_what_is_allowed():
    assert dl.to(Producer((1,) * 64), "numpy").ndim == 64
    assert dl.to(Producer((0, 3), data=None), "numpy").shape == (0, 3)
    assert dl.to(Producer(None), "numpy").shape == ()


def test_flags():
    assert dl.from_dlpack(Producer(flags=READ_ONLY)).readonly
    assert not dl.from_dlpack(Producer(flags=1 << 40)).readonly
    copier = Producer(flags=IS_COPIED)
    assert dl.from_dlpack(copier).data_ptr == copier.memory.ctypes.data  # no second copy
    with pytest.raises(dl.CopyRequiredError, match="only as a copy"):
        dl.from_dlpack(copier, copy=False)


@pytest.mark.parametrize(
    ("dtype", "name", "nbytes"),
    [
        ((3, 64, 1), "handle64", 48),
        ((2, 32, 4), "float32_x4", 96),
        ((17, 4, 2), "float4_e2m1fn_x2", 6),
        ((17, 4, 1), "float4_e2m1fn", 3),
        ((15, 6, 1), "float6_e2m3fn", 5),
        ((1, 1, 1), "uint1", 1),
        ((6, 1, 1), "bool1", 1),
        ((99, 24, 1), "code99_24", 18),
    ],
)
def test_any_dtype_is_carried_and_copied(dtype, name, nbytes):
    producer = Producer(dtype=dtype, memory=np.arange(101, 200, dtype=np.uint8))
    t = dl.from_dlpack(producer)
    assert (str(t.dtype), t.nbytes, t.data_ptr) == (name, nbytes, producer.memory.ctypes.data)
    capsule = t.__dlpack__(max_version=(1, 1), copy=True)
    out = look_into(capsule)
    assert (out.tensor.code, out.tensor.bits, out.tensor.lanes, out.flags) == (*dtype, IS_COPIED)
    copied = np.asarray(dl.from_pointer(out.tensor.data, nbytes, "uint8"))
    bits = 6 * dtype[1] * dtype[2]
    assert np.array_equal(
        *(np.unpackbits(x, count=bits, bitorder="little") for x in (copied, producer.memory))
    )


def test_sub_byte_elements_are_unpacked_for_numpy_and_shared_if_padded():
    memory = np.array([0x21, 0xF3, 0x87, 0, 0, 0], np.uint8)
    packed = Producer(dtype=(0, 4, 1), memory=memory)
    assert dl.explain(packed, "numpy").reasons == ("bit_packed",)
    assert dl.to(packed, "numpy").tolist() == [[1, 2, 3], [-1, 7, -8]]
    assert dl.to(packed, "numpy", dtype="f4").tolist() == [[1, 2, 3], [-1, 7, -8]]
    assert dl.shares_memory(
        dl.to(Producer(dtype=(0, 4, 1), memory=memory, flags=PADDED), "np"), memory
    )

    padded = dl.asarray(np.ones(2, ml_dtypes.int4))
    capsule = padded.__dlpack__(max_version=(1, 1))
    assert look_into(capsule).flags == PADDED
    with pytest.raises(BufferError, match="padded"):
        padded.__dlpack__()


@pytest.mark.parametrize(
    ("code", "name", "folds"),
    [
        (4, "opencl", False),
        (8, "metal", False),
        (10, "rocm", True),
        (14, "oneapi", True),
        (77, "device77", False),
    ],
)
def test_device_memory_passes_untouched(code, name, folds):
    producer = Producer(device=(code, 3), data=4096, byte_offset=16)  # a read would crash
    t = dl.from_dlpack(producer)
    assert (str(t.device), t.__dlpack_device__()) == (f"{name}:3", (code, 3))
    assert repr(t) == f"Tensor(float32[2, 3], device={name}:3)"
    capsule = t.__dlpack__(max_version=(1, 0))
    out = look_into(capsule).tensor
    assert (out.data, out.byte_offset) == ((4112, 0) if folds else (4096, 16))
    with pytest.raises(dl.BridgeError, match="from the host"):
        np.asarray(t)
    del t, capsule
    gc.collect(0)
    assert producer.deleted == producer.exports


def test_the_stream_reaches_the_producer_also_through_a_tensor():
    producer = Producer(device=(10, 0), data=4096)
    t = dl.to(producer, "dlbridge", stream=7)
    t.__dlpack__(stream=0)
    assert producer.streams == [7, 0]
    for stream in (1, 2, -2, "0"):
        with pytest.raises(dl.BridgeError, match="stream"):
            t.__dlpack__(stream=stream)


def test_cupys_wrapped_negative_stride_is_restored():
    producer = Producer((3,), strides=((2**64 - 4) // 4,), device=(10, 0), data=4096)
    assert dl.from_dlpack(producer).strides == (-1,)
