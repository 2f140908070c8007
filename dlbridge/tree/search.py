"""Which attributes of a container hold arrays, and which other objects hide some.

A walk has one `Search`, which looks into each object once, so that the walk takes linear time
however its containers refer to each other. It runs no code of the user's but a pytree's rules.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType, ModuleType
from typing import Any, Literal

from dlbridge.errors import UnsupportedError, a_type
from dlbridge.tree.inspection import (
    BUILT_IN_CONTAINERS,
    PLAIN,
    VALUES,
    Node,
    attributes_of,
    is_array_like,
    is_constant,
    is_model_cache,
    may_be_array,
    stored_items,
)
from dlbridge.tree.pytrees import registered
from dlbridge.tree.records import as_record

Test = Callable[[Any], object]
_NO_DATA: tuple[type, ...] = (
    *VALUES,
    ModuleType,
    functools.partial,
    logging.Logger,
    *weakref.ProxyTypes,
)
"""What these refer to is the program's, not the object's."""
Records = Literal["never", "with arrays", "always"]
_UNORDERED: Any = (set, frozenset, type({}.keys()), type({}.values()), type({}.items()))
"""They have members, and cannot be rebuilt around others."""
_FEW = 16


def _stored(x: Any, records: Records) -> Iterable[Any] | None:
    kind = type(x)
    if kind is list or kind is tuple:
        return x  # type: ignore[no-any-return]
    if kind is dict or kind is MappingProxyType:
        return list(x.values())
    if issubclass(kind, (*VALUES, *weakref.ProxyTypes)) or is_array_like(x):
        return None
    if issubclass(kind, BUILT_IN_CONTAINERS):
        items = list(dict.values(x) if issubclass(kind, dict) else stored_items(x))
        return None if hasattr(kind, "nnz") else [*items, *attributes_of(x).values()]
    if dataclasses.is_dataclass(kind) or is_model_cache(kind) or hasattr(kind, "to_tensordict"):
        return attributes_of(x).values()
    node = registered(x)
    if issubclass(kind, (Mapping, Sequence)):
        return [*attributes_of(x).values(), *(node[2] if node else ())]
    if node is None and records != "never" and (record := as_record(x)) is not None:
        return [*record.fields.values(), *record.attributes.values()]
    return node and node[2]


def _not_plain(values: Iterable[Any]) -> list[Any]:
    return [x for x in values if type(x) not in PLAIN]


def _own_attributes(x: Any) -> dict[str, Any]:
    """None of a function's, even if it is wrapped in an object, as by `jax.jit`."""
    if issubclass(type(x), _NO_DATA) or inspect.isroutine(x):
        return {}
    attributes = attributes_of(x)
    return {} if callable(x) and "__wrapped__" in attributes else attributes


@dataclasses.dataclass(slots=True, eq=False)
class _Visit:
    """That of a container. The first visit of a group that all lead to each other stands for it."""

    rest: Iterator[Any]
    place: int
    earliest: int
    """The first place, among the containers with no group yet, that it leads back to."""
    has_array: bool = False


class Search:
    """`is_array` is asked about what is no container.

    records: when those of `records.py` are containers.
    is_missed: whether an array must not be left inside an object that is no container. By default
        such objects are not looked into.
    """

    def __init__(
        self,
        is_array: Test = may_be_array,
        records: Records = "with arrays",
        is_missed: Test | None = None,
    ) -> None:
        self._is_array, self.records, self._is_missed = is_array, records, is_missed
        self.links: list[Node] | None = []
        """The attributes that lead back to their containers, such as to a parent, each as a node
        whose children are the container and the value. A walk takes them last, when it has rebuilt
        what they lead to. With None, they are left as they are."""
        self._groups: dict[int, _Visit] = {}
        self._harmless: set[int] = set()
        self._held: list[Any] = []
        """All that is known by its address, which must not be reused."""

    def finds(self, x: Any, owner: Any = None) -> bool:
        """Whether `x` is an array or leads to one."""
        if (found := self._at_a_glance(x)) is not None:
            return found
        if id(x) not in self._groups:
            if (contents := self._contents(x)) is None:
                return self._counts(x, owner)
            self._survey(x, contents, owner)
        return self._groups[id(x)].has_array

    def leads_back(self, attribute: Any, owner: Any) -> bool:
        """For an attribute in which `finds` has found an array."""
        if self._at_a_glance(attribute) is not None or id(attribute) not in self._groups:
            return False
        return self._groups[id(attribute)] is self._groups.get(id(owner))

    def _contents(self, x: Any) -> list[Any] | None:
        """A container's items and attributes, but for plain values. None for anything else."""
        stored = _stored(x, self.records)
        return None if stored is None else _not_plain(stored)

    def _at_a_glance(self, x: Any) -> bool | None:
        """The usual attributes, with no use of addresses, which torch.compile cannot trace."""
        few = x.values() if type(x) is dict else x if type(x) in (list, tuple) else (x,)
        if len(few) > _FEW:
            return None
        others = [each for each in list(few) if not is_constant(each)]
        return any(map(self._is_array, others)) if all(map(is_array_like, others)) else None

    def _counts(self, x: Any, owner: Any) -> bool:
        return bool(self._is_array(x)) or self._hiding_place(x, owner) is not None

    def _survey(self, start: Any, contents: list[Any], owner: Any) -> None:
        """Finds the group of each container that `start` leads to, by Tarjan's algorithm."""
        path: list[_Visit] = []
        places: dict[int, int] = {}

        def enter(x: Any, contents: list[Any]) -> None:
            self._held.append(x)
            places[id(x)] = place = len(places)
            path.append(_Visit(iter(contents), place, place))

        enter(start, contents)
        while path:
            visit = path[-1]
            for x in visit.rest:
                if id(x) in self._groups:
                    visit.has_array |= self._groups[id(x)].has_array
                elif id(x) in places:
                    visit.earliest = min(visit.earliest, places[id(x)])
                elif (inner := self._contents(x)) is not None:
                    enter(x, inner)
                    break
                else:
                    visit.has_array = visit.has_array or self._counts(x, owner)
            else:
                path.pop()
                while visit.earliest == visit.place < len(places):
                    self._groups[places.popitem()[0]] = visit
                if path:
                    path[-1].has_array |= visit.has_array
                    path[-1].earliest = min(path[-1].earliest, visit.earliest)

    def _hiding_place(self, x: Any, owner: Any) -> str | None:
        """Where an object that is no container has an array, other than by way of its owner."""
        if self._is_missed is None or id(x) in self._harmless:
            return None
        seen: dict[int, Any] = {}
        starts = {f"its attribute {name!r}": value for name, value in _own_attributes(x).items()}
        if isinstance(x, _UNORDERED):
            starts["one of its members"] = list(x)
        for place, start in starts.items():
            waiting = _not_plain([start])
            while waiting:
                each = waiting.pop()
                if each is x or each is owner or id(each) in seen or id(each) in self._harmless:
                    continue
                seen[id(each)] = each
                if (contents := self._contents(each)) is not None:
                    waiting += contents
                elif not self._is_array(each):
                    members = each if issubclass(type(each), _UNORDERED) else ()
                    waiting += _not_plain([*_own_attributes(each).values(), *members])
                elif self._is_missed(each):
                    return place
        self._harmless.update(seen, [id(x)])
        self._held += x, *seen.values()
        return None

    def refuse_if_hiding(self, x: Any) -> None:
        """For what is neither an array nor a container."""
        if place := self._hiding_place(x, None):
            way = "its state_dict()" if hasattr(type(x), "state_dict") else "its arrays in a dict"
            raise UnsupportedError(
                f"cannot convert {a_type(x)}: {place} holds an array, and it is no container that "
                f"can be rebuilt. Pass {way}, make its class a dataclass, or leave it out of the "
                "call."
            )
