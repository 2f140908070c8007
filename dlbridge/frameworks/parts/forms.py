"""Composite arrays in no framework's terms. Their parts are still the source's own arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from dlbridge.dtypes import DType
from dlbridge.errors import UnsupportedError
from dlbridge.frameworks.base import Composite, Region, Sharding

Stacking = Literal["apart", "by_axis", "by_entry"]
"""How coordinates are stored: as a vector for each axis, as one array of [axes, entries], or as
one of [entries, axes]."""


@dataclass(slots=True)
class Sparse(Composite):
    """Entries with the same coordinates add up. Axes of `values` after the first are dense."""

    kind: ClassVar[str] = "sparse"
    home: str | None
    format: str
    """One of "coo", "csr" and "csc"."""
    shape: tuple[int, ...]
    values: Any
    indices: tuple[Any, ...]
    """The coordinates, or else the offsets and the indices that they divide."""
    stacking: Stacking = "apart"
    is_sorted: bool = False
    is_unique: bool = False
    """A source's word for these two is taken only on a device, where checking means waiting."""
    is_padded: bool = False
    """Whether an index past the end marks an unused entry."""
    made_from: str | None = None
    """The source's own format, if the parts are a conversion of it."""


@dataclass(frozen=True)
class SparseForm:
    """The sparse arrays that one framework has."""

    title: str
    widths: Mapping[str, tuple[int, ...]]
    """For each of its formats, the bits that an index may have. Every framework has "coo"."""
    stacking: Stacking
    build: Callable[[Sparse, Any], Any]
    """Makes one from parts that fit, with no copy. It is given the source if that is its own."""
    wide_from_axes: int | None = None
    """With this many axes or more, indices have 64 bits."""
    has_dense_axes: bool = False
    only_matrices: bool = False
    dtypes: Collection[DType] | None = None
    wants_order: bool = False
    """Whether coordinates must be sorted and unique. Compressed indices always are."""
    takes_strides: bool = False
    """Whether coordinates may have any strides."""


@dataclass(slots=True)
class Rows(Composite):
    """A ragged array: row `i` of a chunk is `values[offsets[i] : offsets[i + 1]]`."""

    kind: ClassVar[str] = "ragged"
    home: str | None
    chunks: list[tuple[Any, Any]]
    """The values and the offsets of each."""
    is_loose: bool = False
    """Whether there may be values before the first row and after the last, as in a slice."""
    is_gathered: bool = False
    """Whether the values are a copy, since the source's rows lay apart."""


@dataclass(slots=True)
class Sharded(Composite):
    kind: ClassVar[str] = "sharded"
    home: str | None
    shape: tuple[int, ...]
    shards: list[tuple[Region, Any]]
    """Replicas have the same region."""
    gather: Callable[[], Any]
    """Has its own framework put it on one device."""
    sharding: Sharding


def refusal(what: str, way_out: str) -> UnsupportedError:
    return UnsupportedError(f"cannot exchange {what}. {way_out}.")
