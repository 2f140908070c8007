"""Looking at an object: whether it is an array, and what attributes it has."""

from __future__ import annotations

import dataclasses
import warnings
from collections import UserDict, UserList, deque
from collections.abc import Collection, Iterable
from enum import Enum
from typing import Any

from dlbridge import _capsule

Node = tuple[str, Any, Collection[Any]]
"""A tag, what else is needed to rebuild the container, and its children. Stored modules hold tags
and details, so those that were released keep their meaning."""

NEVER_ARRAYS = (str, bytes, int, float, complex, type(None), type)
"""Whatever protocols they have. NumPy's scalars derive from some, and are told apart earlier."""
BUILT_IN_CONTAINERS = (dict, list, tuple, deque)
ARRAY_PROTOCOLS = ("__dlpack__", "__array_interface__", "__cuda_array_interface__")
_PLAIN = frozenset({str, bytes, bool, int, float, type(None)})
VALUES = (*NEVER_ARRAYS, Enum)
_SEARCH_DEPTH = 16


def has_array_protocol(kind: type) -> bool:
    return any(hasattr(kind, name) for name in ARRAY_PROTOCOLS)


def is_array_like(x: Any) -> bool:
    """Such an object is one array, even if it is also a dataclass or a sequence."""
    kind = type(x)
    return has_array_protocol(kind) or (
        hasattr(kind, "__array__") and hasattr(x, "shape") and hasattr(x, "dtype")
    )


class Kept:
    """What a container has besides its children. Those values need not be hashable."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, Kept) and self.values == other.values
        except (ValueError, RuntimeError):  # an array deep inside has no truth value
            return False

    def __hash__(self) -> int:
        return hash(tuple(self.values))


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(_is_constant(item) for item in value)
    return isinstance(value, VALUES)


def keep(values: dict[str, Any]) -> Kept | tuple[Any, ...] | None:
    """As pairs where they can be, since torch.compile takes only those for a constant."""
    if all(_is_constant(value) for value in values.values()):
        return tuple(values.items()) or None
    return Kept(values)


def _slot_names(kind: type) -> tuple[str, ...]:
    names = []
    for base in kind.__mro__:
        slots = base.__dict__.get("__slots__", ())
        for name in (slots,) if isinstance(slots, str) else slots:
            is_mangled = name.startswith("__") and not name.endswith("__")
            names.append(f"_{base.__name__.lstrip('_')}{name}" if is_mangled else name)
    return tuple([name for name in names if name not in ("__dict__", "__weakref__")])


def _hides_its_dict(kind: type) -> bool:
    """Behind a property that shows something else, as Munch does."""
    for base in kind.__mro__:
        if "__dict__" in base.__dict__:
            return type(base.__dict__["__dict__"]) is property and kind.__dictoffset__ != 0
    return False


_slot_names._dynamo_marked_constant = True  # type: ignore[attr-defined]  # as `is_imported` is
_hides_its_dict._dynamo_marked_constant = True  # type: ignore[attr-defined]


def instance_dict(x: Any) -> dict[str, Any]:
    return _capsule.instance_dict(x) if _hides_its_dict(type(x)) else getattr(x, "__dict__", {})


def attributes_of(x: Any) -> dict[str, Any]:
    found = dict(instance_dict(x))
    for name in _slot_names(type(x)):
        if hasattr(x, name):
            found[name] = getattr(x, name)
    return found


def stored_items(x: Any) -> Collection[Any]:
    """Those of a tuple, list or deque, which a subclass's `__iter__` may reorder or change."""
    base: Any = tuple if isinstance(x, tuple) else list if isinstance(x, list) else deque
    items: Collection[Any] = x if type(x).__iter__ is base.__iter__ else list(base.__iter__(x))
    return items


def _contents(x: Any) -> Iterable[Any]:
    """The items and attributes of the containers that can be read with no code of the user's."""
    kind = type(x)
    if issubclass(kind, dict):
        return [*dict.values(x), *attributes_of(x).values()]
    if issubclass(kind, BUILT_IN_CONTAINERS):
        is_exact = kind is list or kind is tuple
        return x if is_exact else [*stored_items(x), *attributes_of(x).values()]
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, (UserDict, UserList))
    return attributes_of(x).values() if is_record else ()


def holds_array(value: Any, owner: Any) -> bool:
    """False for what leads back to its owner, or goes on and on: a link to a parent, for one."""
    if type(value) in _PLAIN:
        return False
    found, level = False, [value]
    for _ in range(_SEARCH_DEPTH):
        below: list[Any] = []
        for each in level:
            if type(each) is dict:
                below.extend(each.values())
            elif each is owner:
                return False
            elif is_array_like(each):
                found = True
            else:
                below.extend(_contents(each))
        level = list({id(each): each for each in below if type(each) not in _PLAIN}.values())
        if not level:
            return found
    return False


def torch_nodes() -> Any:
    """PyTorch's pytree registry has no public name."""
    try:
        from torch.utils._pytree import SUPPORTED_NODES
    except ImportError:
        warnings.warn(
            "dlbridge cannot find this PyTorch's pytree registry, so the arrays inside classes "
            "that are registered there are left as they are. Upgrade dlbridge.",
            RuntimeWarning,
            stacklevel=1,
        )
        return {}
    return SUPPORTED_NODES
