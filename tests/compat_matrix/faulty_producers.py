"""For each rule, a producer that breaks it. Each is a factory, under the rule's name."""

import ctypes as c
import os
import types

import numpy as np
from dlbridge.compat_matrix.conformance import abi

import dlbridge as dl

KEPT = []


class Sound:
    """NumPy's export, with places to tamper."""

    def __init__(self, array):
        self.array = array

    def ask(self, keywords):
        return keywords

    def tamper(self, export, keywords):
        pass

    def __dlpack__(self, **keywords):
        export = abi.Export(self.array.__dlpack__(**self.ask(dict(keywords))))
        self.tamper(export, keywords)
        return export.capsule

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def asking(change):
    return type("Asking", (Sound,), {"ask": lambda self, asked: asked | change(asked)})


def tampering(change):
    return type("Tampering", (Sound,), {"tamper": lambda self, export, asked: change(export)})


def setting(**fields):
    def change(export):
        for name, value in fields.items():
            setattr(export.tensor if hasattr(export.tensor, name) else export.managed, name, value)

    return tampering(change)


def methods(array):
    return types.SimpleNamespace(__dlpack__=array.__dlpack__)


capsule_name = tampering(lambda export: abi.rename_capsule(export.capsule, b"tensor"))
device = setting(device_id=1)
values = setting(code=abi.CODES["u"])
strides = setting(strides=None)
strides_present = setting(strides=None, minor=2)
version = setting(major=0)
copied_flag = read_only_flag = setting(flags=0)
flags = setting(flags=abi.IS_COPIED)
legacy = asking(lambda asked: {"max_version": (1, 0)})
max_version = asking(lambda asked: {"max_version": None})
copy_none = asking(lambda asked: {"copy": asked.get("copy") is not False})
copy_false = asking(lambda asked: {"copy": True})
copy_true = asking(lambda asked: {"copy": None})
other_device = asking(lambda asked: {"dl_device": None})
stream = asking(lambda asked: {"stream": None})
unused_capsule = tampering(lambda export: KEPT.append(export.capsule))
deleter = setting(deleter=c.cast(c.pythonapi.Py_IsInitialized, abi.Deleter))
deleter_without_gil = setting(deleter=c.cast(c.pythonapi.PyThreadState_Get, abi.Deleter))


class fresh_capsule(Sound):
    def __dlpack__(self, **keywords):
        return vars(self).setdefault("capsule", self.array.__dlpack__(**keywords))


def byte_order(array):
    return Sound(array.view(array.dtype.newbyteorder("=")))


class buffer_error(Sound):
    def ask(self, keywords):
        if not self.array.dtype.isnative:
            raise RuntimeError("swapped")
        return keywords


class keywords(Sound):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class dl_device(Sound):
    def tamper(self, export, keywords):
        export.tensor.device_id = int("dl_device" in keywords)


class lifetime(Sound):
    def __dlpack__(self, **keywords):
        unowned = dl.from_pointer(self.array.ctypes.data, self.array.shape, self.array.dtype)
        return unowned.__dlpack__(**keywords)


@abi.Deleter
def _always_delete(capsule):
    name = c.PYFUNCTYPE(c.c_char_p, c.c_void_p)(("PyCapsule_GetName", c.pythonapi))(capsule)
    get = c.PYFUNCTYPE(c.c_void_p, c.c_void_p, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))
    abi.delete(abi.Versioned.from_address(get(capsule, name)))


class used_capsule(Sound):
    def __dlpack__(self, **keywords):
        managed = abi.Export(self.array.__dlpack__(**keywords)).consume()
        return abi.new_capsule(c.addressof(managed), abi.VERSIONED, abi.address_of(_always_delete))


def aborting_factory(array):
    return os.abort() if min(array.strides, default=0) < 0 else array


def leak_outside_python(array):
    """It holds no Python object of the caller's, so only the memory in use shows it."""

    class Leaking(Sound):
        def tamper(self, export, keywords):
            KEPT.append(self.array)

    return Leaking(array.copy())


def _give(array, out):
    out[0] = c.addressof(abi.Export(array.__dlpack__(max_version=(1, 0))).consume())
    return 0


def with_table(name=abi.TABLE, **functions):
    """`functions` are all that the table has, and are callbacks with the GIL."""
    table = abi.Table(major=1, minor=2, **{k: abi.address_of(f) for k, f in functions.items()})
    KEPT.append((table, functions, name))
    capsule = abi.new_capsule(c.addressof(table), name, None)
    return type("WithTable", (Sound,), {"__dlpack_c_exchange_api__": capsule})


_Out = c.POINTER(c.c_void_p)
_Export = c.CFUNCTYPE(c.c_int, c.py_object, _Out)


@c.CFUNCTYPE(c.c_int, c.py_object, c.POINTER(abi.DLTensor))
def _transposed_view(x, out):
    KEPT.append(abi.describe(x.array.T))
    out[0] = KEPT[-1]
    return 0


@c.CFUNCTYPE(c.c_int, c.c_void_p, _Out)
def _import_as_list(managed, out):
    KEPT.extend([[]] * 2)
    out[0] = id(KEPT[-1])
    return 0


table = with_table(b"exchange")
table_functions = with_table()
table_export = with_table(
    managed_tensor_from_py_object_no_sync=_Export(lambda x, out: _give(x.array.T, out))
)
table_view = with_table(dltensor_from_py_object_no_sync=_transposed_view)
table_import = with_table(
    managed_tensor_from_py_object_no_sync=_Export(lambda x, out: _give(x.array, out)),
    managed_tensor_to_py_object_no_sync=_import_as_list,
)
table_allocator = with_table(
    managed_tensor_allocator=c.CFUNCTYPE(c.c_int, c.c_void_p, _Out, c.c_void_p, c.c_void_p)(
        lambda prototype, out, context, set_error: _give(np.zeros(3, np.float32), out)
    )
)
table_stream = with_table(
    current_work_stream=c.CFUNCTYPE(c.c_int, c.c_int, c.c_int, _Out)(lambda kind, index, out: -1)
)
