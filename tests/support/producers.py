"""DLPack producers made by hand, which count the calls of their deleter."""

import ctypes as c

import numpy as np
from dlbridge.compat_matrix.conformance import abi

# The structs and the calls on capsules are those of `dlbridge check`.
DLTensor, Legacy, Versioned = abi.DLTensor, abi.Legacy, abi.Versioned
Deleter, SetError = abi.Deleter, abi.SetError
READ_ONLY, IS_COPIED, PADDED = abi.READ_ONLY, abi.IS_COPIED, abi.PADDED
new_capsule, rename_capsule = abi.new_capsule, abi.rename_capsule
capsule_name, capsule_pointer = abi.capsule_name, abi.capsule_pointer
_dying_name = abi.python_api("PyCapsule_GetName", c.c_char_p, c.c_void_p)


class Table(c.Structure):
    """The C exchange table, with functions that a test can call or supply."""

    _fields_ = (
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("older", c.c_void_p),
        ("allocate", c.CFUNCTYPE(c.c_int, c.POINTER(DLTensor), c.c_void_p, c.c_void_p, SetError)),
        ("export", c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p)),
        ("take", c.PYFUNCTYPE(c.c_int, c.c_void_p, c.POINTER(c.py_object))),
        ("lend", c.PYFUNCTYPE(c.c_int, c.py_object, c.POINTER(DLTensor))),
        ("stream", c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, c.c_void_p)),
    )


_forever = []  # a struct or a callback may be used after its test has ended


def look_into(capsule):
    """The struct in a capsule, which must be kept alive."""
    name = capsule_name(capsule)
    kind = Versioned if b"versioned" in name else Legacy
    return kind.from_address(capsule_pointer(capsule, name))


def _array(values):
    return None if values is None else (c.c_int64 * len(values))(*values)


class Producer:
    """float32[2, 3] holding 0 to 5, unless the keywords say otherwise."""

    def __init__(
        self,
        shape=(2, 3),
        *,
        strides=None,
        dtype=(2, 32, 1),
        device=(1, 0),
        version=(1, 0),
        flags=0,
        name=None,
        memory=None,
        destructor=True,
        **fields,
    ):
        self.memory = np.arange(64, dtype=np.float32) if memory is None else memory
        self.device, self.version, self.flags = device, version, flags
        self.name = name or (b"dltensor_versioned" if version else b"dltensor")
        self.destructor = destructor
        self.exports = self.deleted = 0
        self.streams = []
        self.tensor = DLTensor(
            self.memory.ctypes.data,
            *device,
            len(shape or ()),
            *dtype,
            _array(shape),
            _array(strides),
        )
        for field, value in fields.items():
            setattr(self.tensor, field, value)

    def _delete(self, _):
        self.deleted += 1

    def _destroy(self, capsule):
        if not _dying_name(capsule).startswith(b"used_"):
            self._delete(None)

    def capsule(self):
        deleter, destructor = Deleter(self._delete), Deleter(self._destroy)
        if self.version:
            managed = Versioned(*self.version, None, deleter, self.flags, self.tensor)
        else:
            managed = Legacy(self.tensor, None, deleter)
        _forever.append((self, managed, destructor))
        self.exports += 1
        address = c.cast(destructor, c.c_void_p) if self.destructor else None
        return new_capsule(c.addressof(managed), self.name, address)

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return self.capsule()

    def __dlpack_device__(self):
        return self.device
