"""What a Tensor offers to others."""

import ctypes as c

import numpy as np
import pytest

import dlbridge as dl
from tests.support import read_only
from tests.support.producers import (
    IS_COPIED,
    READ_ONLY,
    DLTensor,
    Producer,
    SetError,
    Table,
    Versioned,
    capsule_name,
    capsule_pointer,
    look_into,
    new_capsule,
    rename_capsule,
)

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.mark.parametrize(
    ("max_version", "name"),
    [
        (None, b"dltensor"),
        ((0, 8), b"dltensor"),
        ((1, 0), b"dltensor_versioned"),
        ((2, 0), b"dltensor_versioned"),
    ],
)
def test_max_version(max_version, name):
    a = np.zeros((2, 3)).T
    capsule = dl.asarray(a).__dlpack__(max_version=max_version)
    out = look_into(capsule).tensor
    assert capsule_name(capsule) == name
    assert (out.data, out.shape[:2], out.strides[:2]) == (a.ctypes.data, [3, 2], [1, 3])


def test_copy_and_the_flags():
    t = dl.asarray(read_only(np.zeros(3)))
    for copy, flags in ((None, READ_ONLY), (False, READ_ONLY), (True, IS_COPIED)):
        capsule = t.__dlpack__(max_version=(1, 0), copy=copy, dl_device=(1, 0))
        assert look_into(capsule).flags == flags
        assert (look_into(capsule).tensor.data == t.data_ptr) == (not copy)
    with pytest.raises(BufferError, match="read-only"):
        t.__dlpack__()
    assert capsule_name(t.__dlpack__(copy=True)) == b"dltensor"


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"stream": 1}, ValueError),
        ({"max_version": 1}, TypeError),
        ({"copy": 1}, TypeError),
        ({"dl_device": "cpu"}, TypeError),
        ({"dl_device": (4, 0)}, BufferError),
        ({"dl_device": (4, 0), "copy": False}, BufferError),
    ],
)
def test_bad_keywords(keywords, error):
    with pytest.raises(error) as caught:
        dl.asarray([1]).__dlpack__(**keywords)
    assert isinstance(caught.value, dl.BridgeError)


def test_the_frameworks_own_calls_share():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    t = dl.asarray([1, 2], dtype="int32")
    assert np.from_dlpack(t).ctypes.data == np.asarray(t).ctypes.data == t.data_ptr
    assert torch.from_dlpack(t).data_ptr() == t.data_ptr
    assert jnp.from_dlpack(t).shape == (2,)
    assert not np.shares_memory(np.array(t), np.asarray(t))
    assert np.asarray(t, dtype=float).tolist() == [1, 2]


def test_there_is_no_buffer_and_no_cuda_interface_on_the_cpu():
    t = dl.asarray([1, 2])
    assert not hasattr(t, "__cuda_array_interface__")
    with pytest.raises(TypeError):
        memoryview(t)


def test_the_guard_runs_before_every_export():
    def guard(tensor, purpose):
        if purpose == "export":
            raise dl.BridgeError("not now")

    t = dl.asarray([1.0])
    t._guard = guard
    exports = (
        t.__dlpack__,
        t.__array__,
        lambda: dl.to(t, "numpy"),
        lambda: dl.to([t], "numpy"),
        lambda: TABLE.export(t, c.pointer(c.c_void_p())),
    )
    for export in exports:
        with pytest.raises(dl.BridgeError, match="not now"):
            export()
    assert t.data_ptr


TABLE = Table.from_address(
    capsule_pointer(dl.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
)


class TestExchangeTable:
    def test_it_allocates_without_the_gil(self):
        out, errors = c.POINTER(Versioned)(), []
        set_error = SetError(lambda _, kind, message: errors.append(kind))
        assert TABLE.allocate(Producer().tensor, c.byref(out), None, set_error) == 0
        assert out.contents.tensor.data % 64 == 0 and out.contents.tensor.strides[:2] == [3, 1]
        out.contents.deleter(out)
        for bad in (Producer((-1,)), Producer(device=(4, 0))):
            assert TABLE.allocate(bad.tensor, c.byref(out), None, set_error) == -1
        assert errors == [b"ValueError", b"BufferError"]

    def test_it_takes_a_struct_even_if_it_refuses_it(self):
        producer = Producer((-1,))
        capsule = producer.capsule()
        with pytest.raises(dl.BridgeError, match="negative"):
            TABLE.take(c.addressof(look_into(capsule)), c.py_object())
        rename_capsule(capsule, b"used_dltensor_versioned")
        assert producer.deleted == 1

    def test_it_lends_only_what_needs_no_flag(self):
        t, out = dl.asarray(np.zeros((2, 3))), DLTensor()
        assert TABLE.lend(t, out) == 0 and (out.data, out.shape[:2]) == (t.data_ptr, [2, 3])
        with pytest.raises(BufferError, match="read-only"):
            TABLE.lend(dl.asarray(b"a"), out)

    def test_tvm_ffi_uses_it_both_ways(self):
        tvm_ffi = pytest.importorskip("tvm_ffi")
        t = dl.asarray([1.0, 2.0])
        back = tvm_ffi.get_global_func("testing.echo")(t)
        assert isinstance(back, dl.Tensor) and back is not t and back.data_ptr == t.data_ptr

    def test_another_librarys_table_is_preferred_and_an_unknown_one_passed_over(self):
        def producer_with(major):
            @type(TABLE.export)
            def export(producer, out):
                capsule = producer.capsule()
                c.c_void_p.from_address(out).value = c.addressof(look_into(capsule))
                return rename_capsule(capsule, b"used_dltensor_versioned")

            table = Table(
                major, 0, None, TABLE.allocate, export, TABLE.take, TABLE.lend, TABLE.stream
            )
            api = new_capsule(c.addressof(table), b"dlpack_exchange_api", None)
            return type("Tabled", (Producer,), {"__dlpack_c_exchange_api__": api, "keep": table})()

        for major, protocol_calls in ((1, 0), (2, 1)):
            producer = producer_with(major)
            assert dl.from_dlpack(producer).shape == (2, 3)
            assert (len(producer.streams), producer.deleted) == (protocol_calls, 1)
