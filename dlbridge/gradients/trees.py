"""Taking nested arguments apart into their arrays and a structure, and putting them back.

A structure is nested tuples. It holds every value that is no array, and can be a cache key
whenever those can. torch.compile traces this file, so it keeps to plain Python.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from dlbridge.gradients.imports import is_imported

Structure = tuple[Any, ...]
"""`LEAF`, or a kind of node, what is needed to rebuild it, and its children."""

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


def flatten(x: Any, is_leaf: Callable[[Any], object], leaves: list[Any]) -> Structure:
    """The structure of `x`. Its leaves are appended to `leaves`."""
    kind = type(x)
    detail: Any
    if kind is tuple or kind is list:
        node, detail, children = "sequence", kind, x
    elif kind is dict:
        node, detail, children = "mapping", (kind, tuple(x)), x.values()
    elif is_leaf(x):
        leaves.append(x)
        return LEAF
    else:
        node, detail, children = _take_apart(x)
    return node, detail, tuple([flatten(child, is_leaf, leaves) for child in children])


def _take_apart(x: Any) -> tuple[str, Any, Any]:
    kind = type(x)
    if kind in _PLAIN or isinstance(x, (type, Enum)):
        return "static", (x, kind), ()  # the type tells 1 from True
    if kind in _SIGNED_ZEROS:
        return "static", (x, kind, x == 0 and str(x)), ()  # and this tells 0.0 from -0.0
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return "namedtuple", kind, x
    if isinstance(x, (tuple, list, deque)):
        return "sequence", kind, x
    if isinstance(x, Mapping):
        return "mapping", (kind, tuple(x)), x.values()
    if dataclasses.is_dataclass(x):
        fields = [field.name for field in dataclasses.fields(x) if hasattr(x, field.name)]
        names = (*fields, *[name for name in getattr(x, "__dict__", ()) if name not in fields])
        return "dataclass", (kind, names), [getattr(x, name) for name in names]
    if is_imported("jax"):  # classes that were registered as pytrees
        import jax

        children, treedef = jax.tree_util.tree_flatten(x, lambda node: node is not x)
        if treedef.node_data() is not None:
            return "pytree", treedef, children
    return "static", (x, kind), ()


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    node, detail, children = structure
    if node == "leaf":
        return next(leaves)
    if node == "static":
        return detail[0]
    values = [_build(child, leaves) for child in children]
    if node == "sequence":
        return detail(values)
    if node == "namedtuple":
        return detail._make(values)
    if node == "pytree":
        return detail.unflatten(values)
    kind, names = detail
    items = dict(zip(names, values, strict=True))
    if node == "mapping":
        return items if kind is dict else _mapping(kind, items)
    result = object.__new__(kind)  # its constructor might check or convert the values
    for name, value in items.items():
        object.__setattr__(result, name, value)
    return result


def _mapping(kind: type, items: dict[Any, Any]) -> Any:
    try:
        return kind(items)
    except TypeError:  # such as defaultdict, whose first argument is something else
        return items


def paths(structure: Structure, prefix: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys, field names and positions that lead to each leaf, in the leaves' order."""
    node, detail, children = structure
    if node == "leaf":
        yield prefix
    steps = range(len(children))
    if node in ("mapping", "dataclass"):
        steps = detail[1]
    elif node == "namedtuple":
        steps = detail._fields
    for step, child in zip(steps, children, strict=True):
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
    node, detail, children = structure
    if node == "static":
        return [] if detail[0] is None else [detail]
    return [value for child in children for value in statics(child)]
