"""Nested arguments as their leaves and a structure, and back.

A structure is nested tuples. It holds every value that is no leaf, and can be a cache key whenever
those can. torch.compile traces this file, so it keeps to plain Python.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from dlbridge._capsule import Tensor
from dlbridge.errors import ArgumentError
from dlbridge.tree.builders import put_together
from dlbridge.tree.inspection import is_array_like
from dlbridge.tree.nodes import steps, take_apart
from dlbridge.tree.search import Search, Test

Structure = tuple[Any, ...]
"""`LEAF`, or a node's tag, what is needed to rebuild it, and the structures of its children. If
attributes lead back to their containers, the root is "linked": the tree, and then each "link",
in which a container that came before is "built", with its number."""

LEAF: Structure = ("leaf", None, ())
_PLAIN = (type(None), bool, int, str, bytes)
_SIGNED_ZEROS = (float, complex)


def is_opaque(x: Any) -> bool:
    """Whether it is neither a plain value, nor a container that is known without asking JAX."""
    return not (
        type(x) in (*_PLAIN, *_SIGNED_ZEROS)
        or isinstance(x, (type, Enum, tuple, list, deque, Mapping))
        or dataclasses.is_dataclass(x)
    )


class _Flattening:
    """With no `is_leaf`, all that is no container is a leaf."""

    def __init__(self, is_leaf: Test | None, leaves: list[Any], search: Search) -> None:
        self.is_leaf, self.leaves, self.search = is_leaf, leaves, search
        self.containers: list[Any] = []
        """In the order in which `unflatten` finishes them."""
        self.places: dict[int, list[int]] = {}
        """Theirs in that list, once there are links to follow."""

    def visit(self, x: Any) -> Structure:
        kind, is_leaf = type(x), self.is_leaf
        detail: Any
        if self.places and id(x) in self.places:
            return "built", self.places[id(x)][0], ()
        if kind is tuple or kind is list:
            tag, detail, children = "sequence", kind, x
        elif kind is dict:
            items = x.copy()  # which another thread cannot change
            tag, detail, children = "mapping", (kind, tuple(items)), items.values()
        elif kind is Tensor if is_leaf is None else is_leaf(x):
            self.leaves.append(x)
            return LEAF
        elif (node := take_apart(x, self.search)) is not None:
            tag, detail, children = node
        elif is_leaf is None:
            self.leaves.append(x)
            return LEAF
        elif kind in _SIGNED_ZEROS:
            return "static", (x, kind, x == 0 and str(x)), ()  # this tells 0.0 from -0.0
        else:
            return "static", (x, kind), ()  # and the type tells 1 from True
        structure = tag, detail, tuple([self.visit(child) for child in children])
        if self.places:
            self.places[id(x)] = [len(self.containers)]
        self.containers.append(x)
        return structure

    def run(self, root: Any) -> Structure:
        structure = self.visit(root)
        if not self.search.links:
            return structure
        for place, container in enumerate(self.containers):
            self.places.setdefault(id(container), []).append(place)
        links, met = [], Counter[tuple[int, str]]()
        for _, name, (owner, value) in self.search.links:  # to which `visit` may add
            place = self.places[id(owner)][met[id(owner), name]]  # it may occur several times
            met[id(owner), name] += 1
            links.append(("link", name, (("built", place, ()), self.visit(value))))
        return "linked", None, (structure, *links)


def flatten(x: Any, is_leaf: Test, leaves: list[Any]) -> Structure:
    """The structure of `x`, whose leaves are appended to `leaves`. A record is a static value, so
    that a wrapped function gets the very object."""
    search = Search(lambda each: is_array_like(each) or is_leaf(each), "never")
    return _run(_Flattening(is_leaf, leaves, search), x)


def split(tree: Any, search: Search | None = None) -> tuple[list[Any], Structure]:
    """All that is no container, and the structure around it."""
    if type(tree) is Tensor:
        return [tree], LEAF
    leaves: list[Any] = []
    return leaves, _run(_Flattening(None, leaves, search or Search(is_array_like)), tree)


def _run(flattening: _Flattening, x: Any) -> Structure:
    try:
        return flattening.run(x)
    except RecursionError:
        raise ArgumentError("the container holds itself, or is nested too deeply.") from None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves), [])


def _build(structure: Structure, leaves: Iterator[Any], built: list[Any]) -> Any:
    tag, detail, children = structure
    if tag == "leaf":
        return next(leaves)
    if tag == "static":
        return detail[0]
    if tag == "built":
        return built[detail]
    values = [_build(child, leaves, built) for child in children]
    if tag == "linked":
        return values[0]
    result = put_together(tag, detail, values)
    if tag != "link":
        built.append(result)
    return result


def paths(structure: Structure, prefix: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys, field names and positions that lead to each leaf, in the leaves' order."""
    tag, detail, children = structure
    if tag == "leaf":
        yield prefix
    elif tag == "linked":
        yield from paths(children[0], prefix)
        for number, (_, name, (_, value)) in enumerate(children[1:]):
            yield from paths(value, (*prefix, name, number))
    else:
        for step, child in zip(steps(tag, detail, len(children)), children, strict=True):
            yield from paths(child, (*prefix, step))


def arrange(structure: Structure, like: Structure) -> list[int] | None:
    """Where each leaf of `like` is in `structure`, whatever the order of their keys.

    None if they differ in their leaves or in a static value.
    """
    places = {path: index for index, path in enumerate(paths(structure))}
    order = [places.get(path, -1) for path in paths(like)]
    alike = sorted(order) == list(range(len(places))) and statics(structure) == statics(like)
    return order if alike else None


def statics(structure: Structure) -> list[Any]:
    tag, detail, children = structure
    if tag == "static":
        return [] if detail[0] is None else [detail]
    return [value for child in children for value in statics(child)]


def _children_like(structure: Structure, tree: Any) -> list[Any] | None:
    tag, detail, children = structure
    if tree is None:
        return [None] * len(children)
    if tag == "linked":
        has_own_leaves = any(True for link in children[1:] for _ in paths(link))
        return None if has_own_leaves else [tree, *[None] * (len(children) - 1)]
    node = take_apart(tree, Search(is_array_like, "always"))
    if node is None or len(node[2]) != len(children):
        return None
    own, given = steps(tag, detail, len(children)), steps(node[0], node[1], len(children))
    if set(own) == set(given):  # perhaps in another order
        by_step = dict(zip(given, node[2], strict=True))
        if len(by_step) == len(children):
            return [by_step[step] for step in own]
    return None if tag == "mapping" and detail[0] is dict else list(node[2])


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    """The leaves of `tree` in the order of `structure`. None stands for a whole branch of them."""
    if structure == LEAF:
        return [tree]
    values = _children_like(structure, tree)
    if values is None:
        expected = unflatten(structure, iter(lambda: ..., None))
        raise ArgumentError(f"{what} must be nested like {expected}.".replace("Ellipsis", "..."))
    pairs = zip(structure[2], values, strict=True)
    return [leaf for child, value in pairs for leaf in leaves_like(child, value, what)]
