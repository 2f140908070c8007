"""CuPy compiles most of its kernels as it goes, and those run on the simulated GPU. What it takes
from cuBLAS, cuSOLVER, cuFFT and Thrust is replaced by NumPy's function of the same name, which
waits for the current stream."""

import inspect
from collections.abc import Callable
from typing import Any

import cupy
import cupyx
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


def _on_host(function: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Takes only the arguments that `original` takes, since NumPy's signatures are often wider."""

    def substitute(*arguments: Any, **keywords: Any) -> Any:
        if inspect.isfunction(original):
            inspect.signature(original).bind(*arguments, **keywords)
        out = keywords.pop("out", None)
        fetched = _moved(_fetch, cupy.ndarray, arguments)
        try:
            value = function(*fetched, **keywords)
        except np.linalg.LinAlgError:
            if cupyx.geterr()["linalg"] == "raise":
                raise
            value = np.full_like(fetched[-1], np.nan)  # by default, CuPy reads no status code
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


def _as_strict_as_cufft(transform: Callable[..., Any]) -> Callable[..., Any]:
    def checked(a: cupy.ndarray, *arguments: Any, **keywords: Any) -> Any:
        is_copied_by_cupy = a.base is not None or not a.flags.c_contiguous or a.dtype.kind != "f"
        if not is_copied_by_cupy and a.data.ptr % (2 * a.itemsize):
            raise RuntimeError("CUFFT_INVALID_VALUE")
        return transform(a, *arguments, **keywords)

    return checked


def install() -> None:
    for name in ("matmul", "dot", "tensordot", "lexsort"):
        setattr(cupy, name, _on_host(getattr(np, name), getattr(cupy, name)))
    for name in ("sort", "argsort"):
        setattr(cupy, name, _on_host(_stable(getattr(np, name)), getattr(cupy, name)))
    cupy.ndarray.__matmul__, cupy.ndarray.dot = cupy.matmul, cupy.dot
    cupy.ndarray.sort, cupy.ndarray.argsort = _sort_in_place, cupy.argsort
    for ours, theirs in ((cupy.linalg, np.linalg), (cupy.fft, np.fft)):
        for name in set(theirs.__all__) & set(dir(ours)):
            if not isinstance(getattr(theirs, name), type):
                setattr(ours, name, _on_host(getattr(theirs, name), getattr(ours, name)))
    for name in ("rfft", "rfftn", "ihfft"):
        setattr(cupy.fft, name, _as_strict_as_cufft(getattr(cupy.fft, name)))
