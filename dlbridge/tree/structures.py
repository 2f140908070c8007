"""Nested arguments as their leaves and a structure, and back.

A structure is nested tuples. It holds every value that is no leaf, and can be a cache key whenever
those can. torch.compile traces this file, so it keeps to plain Python.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from dlbridge._capsule import Tensor
from dlbridge.errors import ArgumentError
from dlbridge.tree.builders import put_together
from dlbridge.tree.nodes import steps, take_apart

Structure = tuple[Any, ...]
"""`LEAF`, or a node's tag, what is needed to rebuild it, and the structures of its children."""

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


def flatten(x: Any, is_leaf: Callable[[Any], object] | None, leaves: list[Any]) -> Structure:
    """The structure of `x`, whose leaves are appended to `leaves`. With no `is_leaf`, all that is
    no container is a leaf."""
    kind = type(x)
    detail: Any
    if kind is tuple or kind is list:
        tag, detail, children = "sequence", kind, x
    elif kind is dict:
        tag, detail, children = "mapping", (kind, tuple(x)), x.values()
    elif kind is Tensor if is_leaf is None else is_leaf(x):
        leaves.append(x)
        return LEAF
    elif (node := take_apart(x)) is not None:
        tag, detail, children = node
    elif is_leaf is None:
        leaves.append(x)
        return LEAF
    elif kind in _SIGNED_ZEROS:
        return "static", (x, kind, x == 0 and str(x)), ()  # this tells 0.0 from -0.0
    else:
        return "static", (x, kind), ()  # and the type tells 1 from True
    return tag, detail, tuple([flatten(child, is_leaf, leaves) for child in children])


def split(tree: Any) -> tuple[list[Any], Structure]:
    """All that is no container, and the structure around it."""
    leaves: list[Any] = []
    try:
        return leaves, flatten(tree, None, leaves)
    except RecursionError:
        raise ArgumentError("the container holds itself, or is nested too deeply.") from None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    tag, detail, children = structure
    if tag == "leaf":
        return next(leaves)
    if tag == "static":
        return detail[0]
    return put_together(tag, detail, [_build(child, leaves) for child in children])


def paths(structure: Structure, prefix: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys, field names and positions that lead to each leaf, in the leaves' order."""
    tag, detail, children = structure
    if tag == "leaf":
        yield prefix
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
    if (node := take_apart(tree)) is None or len(node[2]) != len(children):
        return None
    if not (tag == "mapping" and detail[0] is dict):
        return list(node[2])
    is_alike = isinstance(tree, dict) and tree.keys() == set(detail[1])
    return [tree[key] for key in detail[1]] if is_alike else None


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
