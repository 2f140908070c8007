"""For each rule, an importer that breaks it, under the rule's name."""

import ctypes
import os
import weakref
from functools import partial

import numpy as np
from dlbridge.compat_matrix.conformance import abi

DTYPES = {code: kind for kind, code in abi.CODES.items()}


def _ask(x, fault):
    if fault == "max_version":
        return x.__dlpack__()
    try:
        return x.__dlpack__(max_version=(1, 0), stream=1 if fault == "stream" else None)
    except TypeError:
        if fault == "legacy":
            raise
        return x.__dlpack__()


def _vet(export, fault):
    tensor = export.tensor
    if export.versioned and export.managed.major != 1 and fault != "major_version":
        raise BufferError("version")
    if export.versioned and export.managed.minor and fault == "minor_version":
        raise BufferError("version")
    if export.flags & abi.READ_ONLY and fault == "read_only":
        raise BufferError("read-only")
    if tensor.code not in DTYPES or (tensor.lanes != 1 and fault != "unknown_dtype"):
        raise BufferError("dtype")
    if tensor.device_type != abi.CPU and fault != "unknown_device":
        raise BufferError("device")


class Memory:
    def __init__(self, tensor, fault):
        shape = [tensor.shape[axis] for axis in range(tensor.ndim)]
        size, strides = tensor.bits // 8, None
        if tensor.strides and fault != "strides":
            strides = tuple(tensor.strides[axis] * size for axis in range(tensor.ndim))
        elif not tensor.strides and fault == "null_strides":
            strides = np.empty(shape, f"V{size}", order="F").strides
        if not tensor.shape and fault == "null_pointers":
            shape = [1]
        address = (tensor.data or 64) + (0 if fault == "byte_offset" else tensor.byte_offset)
        kind = "u" if fault == "values" and tensor.code == 0 else DTYPES[tensor.code]
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tuple(shape),
            "strides": strides,
            "typestr": np.dtype(f"{kind}{size}").str,
        }


def sound(x, fault=None):
    capsule = _ask(x, fault)
    if fault == "used_capsule":
        abi.rename_capsule(capsule, abi.VERSIONED)
    export = abi.Export(capsule)
    if fault == "refusal_releases":
        abi.rename_capsule(capsule, abi.USED[export.name])
    _vet(export, fault)
    memory = Memory(export.tensor, fault)
    managed = export.managed if fault == "rename" else export.consume()
    if fault == "lifetime":
        abi.delete(managed)
    elif fault == "null_deleter":
        weakref.finalize(memory, ctypes.CFUNCTYPE(None)(abi.address_of(managed.deleter)))
    elif fault not in ("deleter", "rename"):
        weakref.finalize(memory, abi.delete, managed)
    array = np.asarray(memory)
    if fault == "dtype" and array.dtype == np.float64:
        return array.astype(np.float32)
    return array.copy() if fault == "zero_copy" else array


def twice(x):
    array = sound(x)
    weakref.finalize(array, abi.delete, x._structs[-1])
    return array


def aborting(x):
    return os.abort() if x.array.strides[:1] < (0,) and x.array.ndim else sound(x)


def __getattr__(fault):
    if fault.startswith("__"):
        raise AttributeError(fault)
    return partial(sound, fault=fault)
