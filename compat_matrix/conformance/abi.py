"""DLPack's structs in ctypes, so that capsules are read and made with no library in between."""

from __future__ import annotations

import ctypes as c
from typing import Any

import numpy as np

import dlbridge as dl

CPU, CUDA, HOST_DEVICES = 1, 2, (1, 3, 11)
READ_ONLY, IS_COPIED, PADDED = 1, 2, 4
KNOWN_FLAGS = READ_ONLY | IS_COPIED | PADDED
LEGACY, VERSIONED, TABLE = b"dltensor", b"dltensor_versioned", b"dlpack_exchange_api"
# A capsule keeps the pointer to its name, so these must live as long as the process.
USED = {name: b"used_" + name for name in (LEGACY, VERSIONED)}
CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
Deleter = c.CFUNCTYPE(None, c.c_void_p)
SetError = c.CFUNCTYPE(None, c.c_void_p, c.c_char_p, c.c_char_p)
_Sizes = c.POINTER(c.c_int64)


class DLTensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", _Sizes),
        ("strides", _Sizes),
        ("byte_offset", c.c_uint64),
    )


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


class Table(c.Structure):
    _fields_ = (
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("prev_api", c.c_void_p),
        ("managed_tensor_allocator", c.c_void_p),
        ("managed_tensor_from_py_object_no_sync", c.c_void_p),
        ("managed_tensor_to_py_object_no_sync", c.c_void_p),
        ("dltensor_from_py_object_no_sync", c.c_void_p),
        ("current_work_stream", c.c_void_p),
    )


def python_api(name: str, result: Any, *arguments: Any) -> Any:
    """A prototype of our own: other libraries set the argument types on `ctypes.pythonapi`."""
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


capsule_name = python_api("PyCapsule_GetName", c.c_char_p, c.py_object)
capsule_pointer = python_api("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
new_capsule = python_api("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
rename_capsule = python_api("PyCapsule_SetName", c.c_int, c.py_object, c.c_char_p)
capsule_destructor = python_api("PyCapsule_GetDestructor", c.c_void_p, c.py_object)
decref = python_api("Py_DecRef", None, c.py_object)


def is_capsule(x: object) -> bool:
    return type(x).__name__ == "PyCapsule"


def address_of(function: Any) -> int:
    return c.cast(function, c.c_void_p).value or 0


def first_element(tensor: DLTensor) -> int:
    return int((tensor.data or 0) + tensor.byte_offset)


def describe(array: Any) -> DLTensor:
    """The struct for a NumPy array. It holds its own shape and strides, but not the array."""
    sizes = c.c_int64 * array.ndim
    strides = sizes(*(stride // array.itemsize for stride in array.strides))
    dtype = CODES[array.dtype.kind], 8 * array.itemsize, 1
    return DLTensor(array.ctypes.data, CPU, 0, array.ndim, *dtype, sizes(*array.shape), strides, 0)


def read(tensor: DLTensor) -> Any:
    """A NumPy copy of what a struct describes."""
    kinds = {code: kind for kind, code in CODES.items()}
    if tensor.code not in kinds or tensor.lanes != 1 or tensor.bits % 8:
        raise ValueError(
            f"its dtype is code {tensor.code}, {tensor.bits} bits, {tensor.lanes} lanes"
        )
    dtype = np.dtype(f"{kinds[tensor.code]}{tensor.bits // 8}")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = [tensor.strides[axis] for axis in range(tensor.ndim)] if tensor.strides else None
    if 0 in shape:
        return np.zeros(shape, dtype)
    address, device = first_element(tensor), (tensor.device_type, tensor.device_id)
    if tensor.device_type not in HOST_DEVICES:
        there = dl.from_pointer(address, shape, dtype, strides=strides, device=device)
        return dl.to(there, "numpy", copy=True)
    first = np.frombuffer(memoryview((c.c_char * dtype.itemsize).from_address(address)), dtype)
    steps = (
        np.empty(shape, dtype).strides if strides is None else np.multiply(strides, dtype.itemsize)
    )
    return np.lib.stride_tricks.as_strided(first, shape, tuple(steps)).copy()


def delete(managed: Legacy | Versioned, holding_gil: bool = True) -> None:
    if managed.deleter:
        prototype = c.PYFUNCTYPE(None, c.c_void_p) if holding_gil else Deleter
        prototype(address_of(managed.deleter))(c.addressof(managed))


class Export:
    """A capsule that a producer gave, opened. The capsule is dropped along with this object."""

    def __init__(self, capsule: object) -> None:
        if not is_capsule(capsule):
            raise ValueError(f"__dlpack__ returned a {type(capsule).__name__}, not a capsule")
        self.capsule, self.name = capsule, capsule_name(capsule)
        if self.name not in USED:
            raise ValueError(f"the capsule is named {self.name and self.name.decode()!r}")
        self.versioned = self.name == VERSIONED
        struct = Versioned if self.versioned else Legacy
        self.managed: Any = struct.from_address(capsule_pointer(capsule, self.name))
        self.tensor: DLTensor = self.managed.tensor
        self.flags: int = self.managed.flags if self.versioned else 0
        self.address = first_element(self.tensor)
        self.device = self.tensor.device_type, self.tensor.device_id

    def values(self) -> Any:
        return read(self.tensor)

    def consume(self) -> Any:
        """Takes the tensor as a consumer does, and drops the capsule. `delete` the result."""
        rename_capsule(self.capsule, USED[self.name])
        self.capsule = None
        return self.managed
