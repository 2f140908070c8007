"""A module of which we know only that it has a `from_dlpack`.

It is shown a few tiny arrays, to learn what it shares. Misaligned elements are never tried, nor
negative strides unless it is known to survive them: they abort some libraries. What it makes of
real arrays is checked.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor
from dlbridge.devices import CPU
from dlbridge.errors import ExchangeError, UnsupportedError
from dlbridge.frameworks.base import Consumer, Framework, passes
from dlbridge.frameworks.dlbridge import FRAMEWORK as OURS
from dlbridge.tensors import summary

_read = Consumer(OURS.core).read
_SURVIVE_NEGATIVE_STRIDES = ("array_api_strict", "tvm_ffi")


def _sample(strides: tuple[int, int], offset: int = 0, traits: int = 0) -> Tensor:
    key = dtypes.BY_NAME["float32"]._key
    memory = _capsule.empty((32,), key)
    _capsule.as_ndarray(memory)[:] = 0
    return _capsule.describe(
        memory.data_ptr + offset, (2, 3), strides, key, (CPU, 0), traits, memory
    )


def _checked(module: ModuleType) -> Callable[[Tensor], Any]:
    def from_dlpack(tensor: Tensor) -> Any:
        sent = summary(tensor.dtype, tensor.shape)
        try:
            result = module.from_dlpack(tensor)
        except Exception as error:
            raise ExchangeError(
                f"{module.__name__}.from_dlpack refused {sent} on {tensor.device}: {error}"
            ) from error
        try:
            back = _read(result)
        except ExchangeError:  # it cannot export this, so there is nothing to compare
            return result
        if (back.dtype, back.shape) != (tensor.dtype, tensor.shape):
            raise UnsupportedError(
                f"{module.__name__}.from_dlpack turned {sent} into "
                f"{summary(back.dtype, back.shape)}. Ask for a dtype that it has with dtype=."
            )
        if (back._traits ^ tensor._traits) & _capsule.TRAIT_PACKED:
            raise UnsupportedError(
                f"{module.__name__}.from_dlpack lost track of whether the elements of {sent} are "
                "packed or padded. Ask for a type of whole bytes with dtype=."
            )
        return result

    return from_dlpack


def probe(module: ModuleType) -> Framework:
    def shares(sample: Tensor) -> bool:
        def same() -> bool:
            back = _read(module.from_dlpack(sample))
            return (back.data_ptr, back.strides) == (sample.data_ptr, sample.strides)

        return passes(same)

    plain = _sample((3, 1))
    copies = passes(lambda: _read(module.from_dlpack(plain)).data_ptr != plain.data_ptr)
    protected = _sample((3, 1), traits=_capsule.TRAIT_PROTECTED)
    honours = passes(lambda: _read(module.from_dlpack(protected)).readonly)
    strided = shares(_sample((8, 2))) and shares(_sample((0, 1)))
    layout = "non_negative" if strided else "dense" if shares(_sample((1, 2))) else "row_major"
    if strided and module.__name__ in _SURVIVE_NEGATIVE_STRIDES and shares(_sample((-3, 1), 64)):
        layout = "any"
    return Framework(
        name=module.__name__,
        title=module.__name__,
        array_types=(),
        from_dlpack=_checked(module),
        layout=layout,
        alignment=None if shares(_sample((3, 1), offset=4)) else 64,
        read_only="honoured" if honours else "ignored",
        devices=None,
        packing=_capsule.PACKING_EITHER,
        copied_dtypes=None if copies else (),
    )
