"""A make-believe GPU array library on the stand-in driver, with a current stream of its own."""

import ctypes as c

import numpy as np

import dlbridge as dl
from tests.support.producers import Producer, Table, look_into, new_capsule, rename_capsule

SIZE = 24


class Library:
    """Its arrays are uint8[24]. `way` is how they are exported."""

    def __init__(self, gpu, name, way="dlpack"):
        self.gpu, self.stream = gpu, gpu.stream()
        self.array_type = {"dlpack": _by_dlpack, "table": _by_table, "interface": _by_interface}[
            way
        ](self)
        dl.register_framework(
            name, lambda tensor: tensor, devices=["cuda"], current_stream=lambda *_: self.stream
        )

    def full(self, value, kind="device"):
        """An array whose kernel is queued and has not run."""
        address = self.gpu.allocate(SIZE, kind)
        self.gpu.fill(address, value, SIZE, self.stream)
        device = {"device": 2, "pinned": 3, "managed": 13}[kind], 0
        return self.array_type((SIZE,), dtype=(1, 8, 1), device=device, data=address)

    def sees(self, tensor):
        """The distinct values that a kernel on the current stream reads."""
        return np.unique(self.gpu.read(tensor.data_ptr, tensor.nbytes, self.stream)).tolist()


def _by_dlpack(library):
    class Array(Producer):
        def __dlpack__(self, *, stream=None, max_version=None):
            if stream not in (-1, library.stream):
                library.gpu.order(stream or 1, library.stream)
            return super().__dlpack__(stream=stream)

    return Array


def _by_table(library):
    table = Table(1, 3)

    def export(array, out):
        capsule = array.capsule()
        c.c_void_p.from_address(out).value = c.addressof(look_into(capsule))
        return rename_capsule(capsule, b"used_dltensor_versioned")

    def current_stream(device_type, device_id, out):
        c.c_void_p.from_address(out).value = library.stream
        return 0

    table.export, table.stream = type(table.export)(export), type(table.stream)(current_stream)
    table.take = type(table.take)(lambda *_: -1)

    class Array(Producer):
        __dlpack_c_exchange_api__ = new_capsule(c.addressof(table), b"dlpack_exchange_api", None)
        keep = table

        def __dlpack__(self, **keywords):
            raise AssertionError("the table should have been used")

    return Array


def _by_interface(library):
    class Array:
        def __init__(self, shape, *, data, **_):
            self.__cuda_array_interface__ = {
                "version": 3,
                "shape": shape,
                "typestr": "|u1",
                "data": (data, False),
                "stream": library.stream,
            }

    return Array
