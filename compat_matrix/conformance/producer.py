"""The rules for `__dlpack__` and `__dlpack_device__`."""

from __future__ import annotations

import gc
import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import in_words
from . import abi
from .abi import Export
from .factories import dtype_name
from .rules import (
    DTYPES,
    HEADER,
    LAYOUTS,
    METHOD,
    SPEC,
    Broken,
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
_OPENCL = (4, 0)
_LEAK_BYTES, _LEAK_ROUNDS = 2**20, 48


def _capsule(x: Any, **keywords: Any) -> Any:
    """Asks as the standard tells consumers to."""
    try:
        return x.__dlpack__(max_version=(1, 0), **keywords)
    except TypeError:
        return x.__dlpack__(**keywords)


def export(x: Any, **keywords: Any) -> Export:
    return Export(_capsule(x, **keywords))


def _optional(x: Any, **keywords: Any) -> Export:
    """An export that may be refused."""
    try:
        for keyword in keywords:
            _takes(x, keyword)
        return export(x, **keywords)
    except (BufferError, TypeError, NotImplementedError) as error:
        raise Declined(f"refused: {in_words(error)}") from None


def _takes(x: Any, keyword: str) -> None:
    """The rule `keywords` reports one that is not understood."""
    try:
        x.__dlpack__(**{keyword: None})
    except TypeError:
        raise NotRun(f"__dlpack__ has no argument {keyword}") from None


def _versioned(x: Any) -> Export:
    exported = export(x)
    if not exported.versioned:
        raise Declined("it gives only legacy capsules")
    return exported


@RULES.add("must", SPEC, "An array has both __dlpack__ and __dlpack_device__.")
def _methods(factory: Subject) -> None:
    x = factory(sample())
    with needed_by_other_rules():
        for name in ("__dlpack__", "__dlpack_device__"):
            require(callable(getattr(x, name, None)), f"{type(x).__name__} has no {name}")


@RULES.add("must", SPEC, "A capsule is named dltensor, or dltensor_versioned for that struct.")
def _capsule_name(factory: Subject) -> None:
    with needed_by_other_rules():
        export(factory(sample()))


@RULES.add("must", SPEC, "A capsule is consumed once, so each call gives a new one.")
def _fresh_capsule(factory: Subject) -> None:
    x = factory(sample())
    require(_capsule(x) is not _capsule(x), "two calls gave the same capsule")


@RULES.add("must", SPEC, "__dlpack_device__ gives the capsule's (type, id).")
def _device(factory: Subject) -> None:
    x = factory(sample())
    said, actual = x.__dlpack_device__(), export(x).device
    require(isinstance(said, tuple) and len(said) == 2, f"it gave {said!r}, which is no pair")
    numbers = tuple(getattr(number, "value", number) for number in said)
    require(numbers == actual, f"it gave {numbers}, and the capsule says {actual}")


@RULES.add("must", HEADER, "The struct describes the array's dtype and values.")
def _values(factory: Subject) -> None:
    def attempt(array: Any) -> tuple[str, Export]:
        x = factory(array)
        return dtype_name(x), export(x)

    with needed_by_other_rules():
        require_values("float32", sample(), export(factory(sample())).values())
    for name, sent, (stated, exported) in each(DTYPES, attempt):
        arrived = exported.values()
        dtype = stated if stated in DTYPES else name  # the factory may have narrowed it
        require(arrived.dtype == dtype, f"an array of {dtype} is exported as {arrived.dtype}")
        require_values(name, sent, arrived)


@RULES.add("must", HEADER, "Shape, strides in elements and byte_offset lead to each element.")
def _strides(factory: Subject) -> None:
    for name, sent, exported in each(LAYOUTS, lambda array: export(factory(array))):
        require_values(name, sent, exported.values())


@RULES.add("must", HEADER, "From version 1.2 on, strides is not NULL unless ndim is 0.")
def _strides_present(factory: Subject) -> None:
    exported = _versioned(factory(sample()))
    minor = exported.managed.minor
    require(minor < 2 or exported.tensor.strides, f"strides is NULL in version 1.{minor}")


@RULES.add("must", HEADER, "Data is in the machine's byte order, or is not exported.")
def _byte_order(factory: Subject) -> None:
    swapped = sample().astype(np.dtype("float32").newbyteorder())
    x = factory(swapped)
    try:
        exported = export(x)
    except Exception:
        return
    require_values("swapped bytes", swapped, exported.values())


@RULES.add("should", METHOD, "Data that DLPack cannot describe is refused with BufferError.")
def _buffer_error(factory: Subject) -> None:
    field = np.zeros(3, [("a", "i1"), ("b", "f4")])["b"]
    arrays = [np.zeros(3, np.dtype("f4").newbyteorder()), field, np.zeros(3, "M8[s]")]
    made, refused = [], False
    for array in arrays:
        with suppress(Exception):
            made.append(factory(array))
    for x in made:
        try:
            _capsule(x)
        except BufferError:
            refused = True
    if not refused:
        raise NotRun("the factory makes no array that DLPack cannot describe")


@RULES.add("should", METHOD, "Since 2023.12 it takes stream, max_version, dl_device and copy.")
def _keywords(factory: Subject) -> None:
    x = factory(sample())
    with suppress(BufferError):
        x.__dlpack__(stream=None, max_version=None, dl_device=None, copy=None)


@RULES.add("must", METHOD, "A consumer of version 0 gets a legacy capsule, or BufferError.")
def _legacy(factory: Subject) -> None:
    x = factory(sample())
    for keywords in ({}, {"max_version": (0, 8)}):
        with suppress(BufferError, TypeError):
            exported = Export(x.__dlpack__(**keywords))
            require(not exported.versioned, f"__dlpack__(**{keywords}) gave a versioned capsule")
            require_values("legacy capsule", sample(), exported.values())


@RULES.add("should", METHOD, "A consumer of version 1.0 or later gets a versioned capsule.")
def _max_version(factory: Subject) -> None:
    x = factory(sample())
    _takes(x, "max_version")
    for version in ((1, 0), (1, 99), (2, 0)):
        exported = Export(x.__dlpack__(max_version=version))
        require(exported.versioned, f"max_version={version} gave a legacy capsule")


@RULES.add("must", HEADER, "The struct states the major version of its layout, which is 1.")
def _version(factory: Subject) -> None:
    exported = _versioned(factory(sample()))
    require(exported.managed.major == 1, f"it states version {exported.managed.major}")


@RULES.add("must", METHOD, "With copy=None, memory is reused if that is possible.")
def _copy_none(factory: Subject) -> None:
    x = factory(sample())
    first, second = export(x), export(x)
    if first.address != second.address:
        _optional(x, copy=False)  # which it may refuse, if it cannot share
        raise Broken("two exports of one array lie at different addresses")


@RULES.add("must", METHOD, "With copy=False, it never copies.")
def _copy_false(factory: Subject) -> None:
    x = factory(sample())
    first, second = _optional(x, copy=False), _optional(x, copy=False)
    require(first.address == second.address, "two exports of one array lie at different addresses")


@RULES.add("must", METHOD, "With copy=True, it always copies.")
def _copy_true(factory: Subject) -> None:
    x = factory(sample("transposed").copy())
    copied = _optional(x, copy=True)
    require(copied.address != export(x).address, "the export shares the array's memory")
    require_values("the copy", sample("transposed"), copied.values())


@RULES.add("must", METHOD, "A copy has the flag IS_COPIED.")
def _copied_flag(factory: Subject) -> None:
    x = factory(sample())
    _versioned(x)
    require(_optional(x, copy=True).flags & abi.IS_COPIED, "copy=True left the flag unset")


@RULES.add("must", HEADER, "Shared memory has no IS_COPIED, and no undefined flag is set.")
def _flags(factory: Subject) -> None:
    x = factory(sample())
    first, second = _versioned(x), export(x)
    require(not first.flags & ~abi.KNOWN_FLAGS, f"the flags are {first.flags:#b}")
    shared = first.address == second.address
    require(not (shared and first.flags & abi.IS_COPIED), "shared memory is flagged as a copy")


@RULES.add("should", HEADER, "Read-only memory has the flag READ_ONLY.")
def _read_only_flag(factory: Subject) -> None:
    array = sample("read-only")
    exported = _optional(factory(array))
    if exported.address != array.ctypes.data:
        raise NotRun("the factory copies a read-only array")
    require(exported.flags & abi.READ_ONLY, "a read-only NumPy array came out as writable")


@RULES.add("must", METHOD, "dl_device gives a capsule on that device: its own, or the CPU.")
def _dl_device(factory: Subject) -> None:
    x = factory(sample())
    for device in dict.fromkeys([export(x).device, (abi.CPU, 0)]):
        exported = _optional(x, dl_device=device)
        require(
            exported.device == device, f"dl_device={device} gave a capsule on {exported.device}"
        )
        require_values(f"dl_device={device}", sample(), exported.values())


@RULES.add("must", METHOD, "A dl_device that it cannot serve raises BufferError.")
def _other_device(factory: Subject) -> None:
    x = factory(sample())
    _optional(x, dl_device=None)
    with suppress(BufferError):
        device = export(x, dl_device=_OPENCL).device
        require(device == _OPENCL, f"dl_device={_OPENCL} gave a capsule on {device}")


@RULES.add("should", METHOD, "On the CPU, stream can only be None. On CUDA, it cannot be 0.")
def _stream(factory: Subject) -> None:
    x = factory(sample())
    kind = _optional(x, stream=None).device[0]
    if kind not in (abi.CPU, abi.CUDA):
        raise NotRun(f"there is no check for device type {kind}")
    stream = 1 if kind == abi.CPU else 0
    try:
        _capsule(x, stream=stream)
    except Exception:
        return
    raise Broken(f"stream={stream} was accepted")


@RULES.add("must", SPEC, "Memory stays valid until the consumer calls the deleter.")
def _lifetime(factory: Subject) -> None:
    array = sample("lifetime")
    owner, address = weakref.ref(array.base), array.ctypes.data
    exported = export(factory(array))
    del array
    gc.collect()
    require(exported.address != address or owner() is not None, "it was freed with the array")
    litter = [factory(np.zeros_like(sample("lifetime"))) for _ in range(32)]
    require_values("after the array was dropped", sample("lifetime"), exported.values())
    del litter


@RULES.add("must", SPEC, "The destructor of a capsule that was consumed leaves the tensor alone.")
def _used_capsule(factory: Subject) -> None:
    exported, calls = export(factory(sample())), []
    deleter = abi.address_of(exported.managed.deleter)
    exported.managed.deleter = abi.Deleter(lambda _: calls.append(1))
    managed = exported.consume()
    managed.deleter = abi.Deleter(deleter)
    require(not calls, "it called the deleter, which the consumer will call again")
    abi.delete(managed)


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def _held(factory: Subject, use: Callable[[Any], object]) -> tuple[int, int]:
    """After many arrays were used and dropped: how many objects live, and how memory grew."""
    before, watched = _resident_bytes(), []
    for _ in range(_LEAK_ROUNDS):
        array = np.ones(_LEAK_BYTES // 4, np.float32)
        x = factory(array)
        watched.append(weakref.ref(array))
        with suppress(TypeError):
            watched.append(weakref.ref(x))
        use(x)
    del array, x
    gc.collect()
    return sum(ref() is not None for ref in watched), _resident_bytes() - before


def require_no_leak(factory: Subject, use: Callable[[Any], object]) -> None:
    """Compares with arrays that were never exported, since libraries keep caches."""
    usual_objects, usual_bytes = _held(factory, lambda x: None)
    objects, grown = _held(factory, use)
    kept = objects - usual_objects
    require(kept < _LEAK_ROUNDS // 2, f"{_LEAK_ROUNDS} exports left {kept} objects alive")
    if grown - max(usual_bytes, 0) > _LEAK_ROUNDS * _LEAK_BYTES // 2:
        again = _held(factory, use)[1]  # an allocator grows once, and a leak every time
        require(
            again < _LEAK_ROUNDS * _LEAK_BYTES // 2,
            f"{_LEAK_ROUNDS} exports of 1 MiB left {again >> 20} MiB in use",
        )


@RULES.add("must", SPEC, "The destructor of a capsule that nobody consumed calls the deleter.")
def _unused_capsule(factory: Subject) -> None:
    require_no_leak(factory, export)


@RULES.add("must", HEADER, "The deleter releases what the export held.")
def _deleter(factory: Subject) -> None:
    if not export(factory(sample())).managed.deleter:
        raise Declined("the deleter is NULL")
    require_no_leak(factory, lambda x: abi.delete(export(x).consume()))


@RULES.add("must", SPEC, "The deleter can be called from any thread, without the GIL.")
def _deleter_without_gil(factory: Subject) -> None:
    managed = export(factory(sample())).consume()
    thread = threading.Thread(target=abi.delete, args=(managed, False))
    thread.start()
    thread.join()
