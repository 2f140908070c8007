"""Capsules made for the purpose, by a producer that notes what is done with them."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from . import abi

_DO_NOTHING = abi.address_of(abi.capsule_name)
_offers: list[Offer] = []
"""A consumer may call a deleter at any later time, so no offer is ever freed."""


class Offer:
    """Exports a NumPy array. `fields` replace those of the struct, or of the tensor inside it.

    The capsules' destructor does nothing. It could not be Python code, since it may run while an
    exception is being raised. `releases` counts the calls of the deleter that it would make.
    """

    def __init__(self, array: Any, **fields: Any) -> None:
        self.array, self.fields = array, fields
        self.requests: list[dict[str, Any]] = []
        self.capsules: list[Any] = []
        self.deletions = 0
        self.spoils = False
        """Whether a release overwrites the memory, as its next owner would."""
        self._structs: list[Any] = []
        self._deleter = abi.Deleter(self._delete)
        _offers.append(self)

    def _delete(self, _: int) -> None:
        self.deletions += 1
        if self.spoils and self.releases >= len(self.capsules):
            root = self.array.base if isinstance(self.array.base, np.ndarray) else self.array
            root.view(np.uint8)[...] = 0xA5

    @property
    def unused(self) -> int:
        """How many capsules would still call the deleter."""
        named = [capsule for capsule in self.capsules if abi.capsule_name(capsule) in abi.USED]
        return sum(bool(abi.capsule_destructor(capsule)) for capsule in named)

    @property
    def releases(self) -> int:
        return self.deletions + self.unused

    def capsule(self, versioned: bool) -> Any:
        managed: Any = abi.Versioned(major=1, minor=0) if versioned else abi.Legacy()
        managed.tensor, managed.deleter = abi.describe(self.array), self._deleter
        managed.context = id(self)
        for field, value in self.fields.items():
            setattr(managed.tensor if hasattr(managed.tensor, field) else managed, field, value)
        self._structs.append(managed)
        name = abi.VERSIONED if versioned else abi.LEGACY
        self.capsules.append(abi.new_capsule(ctypes.addressof(managed), name, _DO_NOTHING))
        return self.capsules[-1]

    def __dlpack__(self, **keywords: Any) -> Any:
        self.requests.append(keywords)
        if keywords.get("copy") or tuple(keywords.get("dl_device") or self.device) != self.device:
            raise BufferError("this array cannot be copied")
        return self.capsule((keywords.get("max_version") or (0,))[0] >= 1)

    @property
    def device(self) -> tuple[int, int]:
        return self.fields.get("device_type", abi.CPU), 0

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    @property
    def gave_versioned(self) -> bool:
        return any(isinstance(managed, abi.Versioned) for managed in self._structs)


class LegacyOffer(Offer):
    """A producer from before DLPack 1.0."""

    def __dlpack__(self, stream: Any = None) -> Any:  # type: ignore[override]
        return self.capsule(versioned=False)


class SpentOffer(Offer):
    """Gives a capsule that has been consumed already."""

    def capsule(self, versioned: bool) -> Any:
        capsule = super().capsule(versioned)
        abi.rename_capsule(capsule, abi.USED[abi.capsule_name(capsule)])
        return capsule
