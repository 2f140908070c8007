"""The rules for an importer, such as `from_dlpack`."""

from __future__ import annotations

import gc
import time
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import in_words
from . import abi
from .offers import LegacyOffer, Offer, SpentOffer
from .producer import export
from .rules import (
    DTYPES,
    HEADER,
    LAYOUTS,
    METHOD,
    SPEC,
    Declined,
    NotRun,
    Rules,
    Subject,
    each,
    needed_by_other_rules,
    require,
    require_values,
    sample,
)

RULES = Rules()
_PAUSES = (0.01, 0.1, 1.0, 0)
_EXTENSION_DEVICE = 12


def _read(y: Any) -> Any:
    """The consumer's array as NumPy's: through its `__dlpack__`, or else as NumPy converts it."""
    with suppress(Exception):
        return export(y).values()
    with suppress(Exception):
        if (array := np.array(y)).dtype != object:
            return array
    raise NotRun(f"the result, a {type(y).__name__}, cannot be read by DLPack or by NumPy")


def unusable(importer: Subject) -> str:
    """Why no rule can be tried on this importer, or nothing."""
    offer = Offer(sample())
    try:
        importer(offer)
    except Exception as error:
        return f"given a plain float32 array, it raised {in_words(error)}"
    return "" if offer.capsules else "it never called __dlpack__ on its argument"


def _optional(importer: Subject, offer: Offer) -> Any:
    try:
        return importer(offer)
    except Exception as error:
        raise Declined(f"refused: {in_words(error)}") from None


def _refusal(importer: Subject, offer: Offer) -> type[Exception] | None:
    try:
        importer(offer)
    except Exception as error:
        return type(error)
    return None


def _require_released(offer: Offer, situation: str = "") -> None:
    """Some libraries let go later, on a thread of their own or at a collection."""
    for pause in _PAUSES:
        if offer.releases >= len(offer.capsules):
            break
        gc.collect()
        time.sleep(pause)
    counts = f"{offer.releases} times for {len(offer.capsules)} capsule(s)"
    require(offer.releases == len(offer.capsules), f"the deleter ran {counts}{situation}")


def _only_versioned(importer: Subject) -> None:
    offer = Offer(sample())
    importer(offer)
    if not offer.gave_versioned:
        raise Declined("it asks only for legacy capsules")


@RULES.add("must", SPEC, "The new array has the producer's values.")
def _values(importer: Subject) -> None:
    with needed_by_other_rules():
        require_values("float32", sample(), _read(importer(Offer(sample()))))
    for name, sent, y in each(DTYPES, lambda array: importer(Offer(array))):
        require_values(name, sent, _read(y))


@RULES.add("should", SPEC, "The new array is a view of the producer's, so it has its dtype.")
def _dtype(importer: Subject) -> None:
    results = each(DTYPES, lambda array: importer(Offer(array)))
    dtypes = {name: _read(y).dtype for name, _, y in results}
    changed = [f"{name} became {dtype}" for name, dtype in dtypes.items() if dtype != name]
    require(not changed, ", ".join(changed))


@RULES.add("must", HEADER, "Shape and strides are followed, or the tensor is refused.")
def _strides(importer: Subject) -> None:
    for name, sent, y in each(LAYOUTS, lambda array: importer(Offer(array))):
        require_values(name, sent, _read(y))


@RULES.add("must", HEADER, "The first element lies byte_offset bytes after data.")
def _byte_offset(importer: Subject) -> None:
    whole = sample("lifetime")
    part = whole[64:70]
    offer, sent = Offer(part, data=whole.ctypes.data, byte_offset=256), part.copy()
    require_values("with an offset", sent, _read(_optional(importer, offer)))


@RULES.add("must", HEADER, "Before version 1.2, NULL strides mean row-major.")
def _null_strides(importer: Subject) -> None:
    y = _optional(importer, Offer(sample(), strides=None))
    require_values("with NULL strides", sample(), _read(y))


@RULES.add("must", HEADER, "With no axes, shape may be NULL. With no elements, data is NULL.")
def _null_pointers(importer: Subject) -> None:
    def attempt(array: Any) -> Any:
        fields = {"shape": None, "strides": None} if array.size else {"data": None}
        return importer(Offer(array, **fields))

    for name, sent, y in each(("0-d", "empty"), attempt):
        require_values(name, sent, _read(y))


@RULES.add("should", SPEC, "The import copies nothing, if that is possible.")
def _zero_copy(importer: Subject) -> None:
    array = sample()
    y = importer(Offer(array))
    if not hasattr(y, "__dlpack__"):
        raise NotRun("the result has no __dlpack__ by which to find its address")
    require(export(y).address == array.ctypes.data, "an aligned, row-major array was copied")


@RULES.add("should", METHOD, "The consumer asks for a versioned capsule with max_version.")
def _max_version(importer: Subject) -> None:
    offer = Offer(sample())
    importer(offer)
    require(offer.gave_versioned, f"it called __dlpack__ with {offer.requests}")


@RULES.add("should", METHOD, "After a TypeError, the consumer asks again without the new keywords.")
def _legacy(importer: Subject) -> None:
    require_values("a legacy capsule", sample(), _read(importer(LegacyOffer(sample()))))


@RULES.add("must", METHOD, "On the CPU, stream is None.")
def _stream(importer: Subject) -> None:
    offer = Offer(sample())
    importer(offer)
    for request in offer.requests:
        require(request.get("stream") is None, f"it passed stream={request.get('stream')!r}")


@RULES.add("must", SPEC, "The consumer renames the capsule to used_dltensor(_versioned).")
def _rename(importer: Subject) -> None:
    array = sample()
    offer = Offer(array)
    y = importer(offer)
    names = [abi.capsule_name(capsule) for capsule in offer.capsules]
    require(set(names) <= {*abi.USED, *abi.USED.values()}, f"it renamed the capsule to {names}")
    if set(names) <= set(abi.USED):  # right only if it made a copy, and left the capsule alone
        require(offer.unused == len(names), "it removed the destructor and left the name")
        require(not offer.deletions, "it called the deleter, which the capsule will call again")
        array[...] = 0
        require(_read(y).any(), "it shares the memory, which the capsule will free")


@RULES.add("must", SPEC, "A capsule is consumed once: one that was used is refused.")
def _used_capsule(importer: Subject) -> None:
    require(_refusal(importer, SpentOffer(sample())), "it imported a used capsule")


@RULES.add("must", SPEC, "The deleter is not called while the new array needs the memory.")
def _lifetime(importer: Subject) -> None:
    offer = Offer(sample())
    offer.spoils = True
    y = importer(offer)
    gc.collect()
    require_values("while the array is alive", sample(), _read(y))


@RULES.add("must", SPEC, "When the new array is gone, the deleter has been called exactly once.")
def _deleter(importer: Subject) -> None:
    offer = Offer(sample())
    importer(offer)
    _require_released(offer)
    twice = Offer(sample())
    both = [importer(twice), importer(twice)]
    del both
    _require_released(twice, " of the same memory")
    bare = Offer(sample(), context=None)
    importer(bare)
    _require_released(bare, " with a NULL manager_ctx")


@RULES.add("must", HEADER, "The deleter may be NULL.")
def _null_deleter(importer: Subject) -> None:
    y = _optional(importer, Offer(sample(), deleter=abi.Deleter()))
    require_values("with no deleter", sample(), _read(y))
    del y
    gc.collect()


@RULES.add("must", HEADER, "A tensor of another major version is refused.")
def _major_version(importer: Subject) -> None:
    _only_versioned(importer)
    require(_refusal(importer, Offer(sample(), major=2)), "it imported version 2.0")


@RULES.add("should", HEADER, "A later minor version has the same layout, and can be used.")
def _minor_version(importer: Subject) -> None:
    _only_versioned(importer)
    require_values("version 1.99", sample(), _read(importer(Offer(sample(), minor=99))))


@RULES.add("must", HEADER, "A tensor that is refused is still released exactly once.")
def _refusal_releases(importer: Subject) -> None:
    offers = Offer(sample(), major=2), Offer(sample(), code=99)
    refused = [offer for offer in offers if _refusal(importer, offer) and offer.capsules]
    if not refused:
        raise NotRun("it refused no capsule")
    for offer in refused:
        _require_released(offer)


@RULES.add("should", METHOD, "A read-only tensor is imported, even if the flag cannot be kept.")
def _read_only(importer: Subject) -> None:
    _only_versioned(importer)
    y = importer(Offer(sample(), flags=abi.READ_ONLY))
    require_values("read-only", sample(), _read(y))


@RULES.add("must", HEADER, "A dtype that the consumer does not know is not read as another.")
def _unknown_dtype(importer: Subject) -> None:
    for fields in ({"code": 99}, {"lanes": 2}):
        try:
            y = importer(Offer(sample("lifetime")[:8], **fields))
        except Exception:
            continue
        try:
            arrived = _read(y)
        except Exception:
            continue  # it carries the dtype without reading it
        has_lanes_as_axis = arrived.shape == (8, fields.get("lanes"))
        require(has_lanes_as_axis, f"a dtype with {fields} was read as {arrived.dtype}")


@RULES.add("should", SPEC, "A device that the consumer does not support raises BufferError.")
def _unknown_device(importer: Subject) -> None:
    with suppress(BufferError):
        # No deleter: ours is Python code, and would swallow an exception that is being raised.
        offer = Offer(sample(), device_type=_EXTENSION_DEVICE, deleter=abi.Deleter())
        y = importer(offer)
        if not hasattr(y, "__dlpack_device__"):
            raise NotRun("the result has no __dlpack_device__ by which to find its device")
        device = y.__dlpack_device__()
        require(device[0] == _EXTENSION_DEVICE, f"memory of an unknown device is now on {device}")
