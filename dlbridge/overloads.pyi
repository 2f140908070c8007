"""The types of `to`. An array becomes the target's array, and a container stays `Any`.

A framework that is missing or has no types counts as `Any`, and causes no error.
"""

# mypy: disable-error-code="import-not-found, import-untyped, overload-overlap, unused-ignore"
# pyright: reportMissingImports=false, reportMissingModuleSource=false, reportOverlappingOverload=false

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, TypedDict, TypeVar, overload

import cupy
import jax
import mlx.core as mx
import numpy as np
import pyarrow as pa
import tensorflow as tf
import torch
from typing_extensions import Unpack

from dlbridge._capsule import Tensor

class _Exports(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...

class _IsShaped(Protocol):
    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...

class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]

class _Table(Protocol):
    @property
    def columns(self) -> Any: ...

class _Pytree(Protocol):
    def tree_flatten(self) -> Any: ...

class _Sparse(Protocol):
    @property
    def nnz(self) -> Any: ...

_NoPlainArray: TypeAlias = (
    Mapping[Any, Any] | Sequence[Any] | _Dataclass | _Table | _Pytree | _Sparse
)
_Example = TypeVar("_Example", bound=_Exports | _IsShaped)

class _Keywords(TypedDict, total=False):
    copy: bool | None
    device: object
    dtype: object
    contiguous: bool
    writable: bool | None
    stream: Any

@overload
def to(x: _NoPlainArray, target: Any, **keywords: Unpack[_Keywords]) -> Any: ...
@overload
def to(
    x: object, target: Literal["torch", "pytorch", "pt"], **keywords: Unpack[_Keywords]
) -> torch.Tensor: ...
@overload
def to(
    x: object, target: Literal["numpy", "np"], **keywords: Unpack[_Keywords]
) -> np.ndarray[Any, Any]: ...
@overload
def to(
    x: object, target: Literal["jax", "jnp", "jax.numpy"], **keywords: Unpack[_Keywords]
) -> jax.Array: ...
@overload
def to(
    x: object, target: Literal["tensorflow", "tf"], **keywords: Unpack[_Keywords]
) -> tf.Tensor: ...
@overload
def to(x: object, target: Literal["cupy", "cp"], **keywords: Unpack[_Keywords]) -> cupy.ndarray: ...
@overload
def to(
    x: object, target: Literal["mlx", "mx", "mlx.core"], **keywords: Unpack[_Keywords]
) -> mx.array: ...
@overload
def to(
    x: object, target: Literal["pyarrow", "arrow", "pa"], **keywords: Unpack[_Keywords]
) -> pa.Array: ...
@overload
def to(x: object, target: Literal["dlbridge", "dl"], **keywords: Unpack[_Keywords]) -> Tensor: ...
@overload
def to(
    x: object, target: np.ndarray[Any, Any], **keywords: Unpack[_Keywords]
) -> np.ndarray[Any, Any]: ...
@overload
def to(x: object, target: type[_Example], **keywords: Unpack[_Keywords]) -> _Example: ...
@overload
def to(x: object, target: _Example, **keywords: Unpack[_Keywords]) -> _Example: ...
@overload
def to(x: object, target: Any, **keywords: Unpack[_Keywords]) -> Any: ...
