"""CuPy compiles most of its kernels as it goes, and those run on the simulated GPU. What it takes
from cuBLAS, cuSOLVER, cuFFT and Thrust is replaced by NumPy's function of the same name, which
waits for the current stream."""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np


def _moved(move: Callable[[Any], Any], kinds: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_moved(move, kinds, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return move(value) if isinstance(value, kinds) else value


def _fetch(array: cupy.ndarray) -> Any:
    if array.device != cupy.cuda.Device():
        raise ValueError(f"the array is on {array.device}, which is not the current device")
    return array.get()


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    def substitute(*arguments: Any, out: cupy.ndarray | None = None, **keywords: Any) -> Any:
        value = function(*_moved(_fetch, cupy.ndarray, arguments), **keywords)
        result = _moved(cupy.asarray, np.ndarray | np.generic, value)
        if out is None:
            return result
        out[...] = result
        return out

    return substitute


def _sort_in_place(array: cupy.ndarray, *arguments: Any, **keywords: Any) -> None:
    array[...] = cupy.sort(array, *arguments, **keywords)


def _stable(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda array, axis=-1, kind=None: function(array, axis, kind="stable")


def install() -> None:
    for name in ("matmul", "dot", "tensordot", "lexsort"):
        setattr(cupy, name, _on_host(getattr(np, name)))
    cupy.sort, cupy.argsort = _on_host(_stable(np.sort)), _on_host(_stable(np.argsort))
    cupy.ndarray.__matmul__, cupy.ndarray.dot = cupy.matmul, cupy.dot
    cupy.ndarray.sort, cupy.ndarray.argsort = _sort_in_place, cupy.argsort
    for ours, theirs in ((cupy.linalg, np.linalg), (cupy.fft, np.fft)):
        for name in set(theirs.__all__) & set(dir(ours)):
            if not isinstance(getattr(theirs, name), type):
                setattr(ours, name, _on_host(getattr(theirs, name)))
