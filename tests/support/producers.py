"""DLPack producers made by hand, which count the calls of their deleter."""

import ctypes as c

import numpy as np


class DLTensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


Deleter = c.CFUNCTYPE(None, c.c_void_p)


class Legacy(c.Structure):
    _fields_ = (("tensor", DLTensor), ("context", c.c_void_p), ("deleter", Deleter))


class Versioned(c.Structure):
    _fields_ = (
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", DLTensor),
    )


SetError = c.CFUNCTYPE(None, c.c_void_p, c.c_char_p, c.c_char_p)


class Table(c.Structure):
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


READ_ONLY, IS_COPIED, PADDED = 1, 2, 4


def _api(name, result, *arguments):
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


new_capsule = _api("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
capsule_name = _api("PyCapsule_GetName", c.c_char_p, c.py_object)
capsule_pointer = _api("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
rename_capsule = _api("PyCapsule_SetName", c.c_int, c.py_object, c.c_char_p)
_dying_name = _api("PyCapsule_GetName", c.c_char_p, c.c_void_p)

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
