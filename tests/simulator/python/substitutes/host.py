"""Running Python in a stream's order, on the simulated device's memory."""

import ctypes
import gc
import itertools
import os
import traceback
from collections.abc import Callable

_driver = ctypes.CDLL("libcuda.so.1")
_driver.stand_in_bytes_at.restype = ctypes.c_void_p
_runtime = ctypes.CDLL("libcudart.so.13")

_numbers = itertools.count(1)
_queued: dict[int, tuple[Callable[[], None], bool]] = {}


def bytes_at(address: int, size: int) -> "ctypes.Array[ctypes.c_char]":
    found = _driver.stand_in_bytes_at(ctypes.c_void_p(address), ctypes.c_size_t(size))
    if not found:
        raise MemoryError(f"a kernel uses {size} bytes at {address:#x}, which are not allocated")
    return (ctypes.c_char * size).from_address(found)


def _run(number: int) -> None:
    function, in_graph = _queued[number]
    if not in_graph:
        del _queued[number]
    collecting = gc.isenabled()
    gc.disable()  # a collection could free device memory, and a host function must not call CUDA
    try:
        function()
    except BaseException:  # like a kernel's fault, this ends the use of the device
        traceback.print_exc()
        os.abort()
    if collecting:
        gc.enable()


_callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(_run)


def queue(stream: int, function: Callable[[], None]) -> None:
    """Has the current device's stream call `function` when its turn comes."""
    number, handle, capturing = next(_numbers), ctypes.c_void_p(stream), ctypes.c_int()
    _runtime.cudaStreamIsCapturing(handle, ctypes.byref(capturing))
    _queued[number] = function, bool(capturing)
    if error := _runtime.cudaLaunchHostFunc(handle, _callback, ctypes.c_size_t(number)):
        _runtime.cudaGetLastError()
        raise RuntimeError(f"CUDA error {error}: the kernel could not be launched")
