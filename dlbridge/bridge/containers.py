"""Walking nested dicts, lists, tuples, named tuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from dlbridge.errors import ArgumentError, BridgeError

_ARRAY_PROTOCOLS = ("__dlpack__", "__array_interface__", "__cuda_array_interface__")


class Columns(dict[Any, Any]):
    """What a leaf function returns for a leaf that turns out to be a table."""


def children_of(x: Any) -> Iterable[tuple[str, Any]] | None:
    """Each child with its step in a path, or None for a leaf."""
    if type(x) not in (dict, list, tuple) and (
        isinstance(x, type) or any(hasattr(type(x), name) for name in _ARRAY_PROTOCOLS)
    ):
        return None
    if isinstance(x, Mapping):
        return [(f"[{key!r}]", value) for key, value in x.items()]
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return [(f".{name}", value) for name, value in zip(x._fields, x, strict=True)]
    if isinstance(x, list | tuple | deque):
        return [(f"[{index}]", value) for index, value in enumerate(x)]
    if dataclasses.is_dataclass(x):
        return [(f".{name}", getattr(x, name)) for name in _field_names(x)]
    return None


def _field_names(x: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(x) if hasattr(x, field.name)]


def rebuild(x: Any, values: list[Any]) -> Any:
    """A container like `x`. Copying keeps what else it has, such as a state_dict's metadata, and
    runs no constructor, which might check or convert the values."""
    if isinstance(x, tuple):
        return _rebuild_tuple(x, values)
    if type(x) is list:
        return values
    if isinstance(x, Mapping) and (type(x) in (dict, Columns) or not _copies_deeply_enough(x)):
        return dict(zip(x, values, strict=True))
    result = copy.copy(x)
    if isinstance(x, Mapping | list | deque):
        keys = list(x) if isinstance(x, Mapping) else range(len(x))
        for key, value in zip(keys, values, strict=True):
            result[key] = value
    else:
        for name, value in zip(_field_names(x), values, strict=True):
            object.__setattr__(result, name, value)
    return result


def _rebuild_tuple(x: tuple[Any, ...], values: list[Any]) -> Any:
    try:
        result = tuple.__new__(type(x), values)
    except TypeError:  # a type written in C, such as what torch.max returns
        return type(x)(values)
    if hasattr(x, "__dict__"):
        vars(result).update(vars(x))
    return result


def _copies_deeply_enough(x: Mapping[Any, Any]) -> bool:
    """Whether setting an item of a shallow copy leaves the original alone."""
    return isinstance(x, MutableMapping) and (isinstance(x, dict) or hasattr(x, "__copy__"))


class _Walker:
    def __init__(self, function: Callable[[Any, str], Any]) -> None:
        self.function = function
        self.done: dict[int, tuple[Any, Any]] = {}  # holds each object too, so no id is reused
        self.entered: set[int] = set()

    def visit(self, x: Any, path: str) -> Any:
        if id(x) in self.done:
            return self.done[id(x)][1]
        if id(x) in self.entered:
            raise ArgumentError(
                f"the container holds itself, at {path}. Pass the arrays without the cycle."
            )
        children = children_of(x)
        if children is None:
            result = _apply(self.function, x, path)
            result = self.visit(result, path) if isinstance(result, Columns) else result
        else:
            self.entered.add(id(x))
            values = [self.visit(child, path + step) for step, child in children]
            self.entered.remove(id(x))
            result = rebuild(x, values)
        self.done[id(x)] = x, result
        return result


def map_leaves(function: Callable[[Any, str], Any], tree: Any) -> Any:
    """Rebuilds `tree` around `function(leaf, path)`. What occurs twice is visited once."""
    try:
        return _Walker(function).visit(tree, "")
    except RecursionError:
        raise ArgumentError("the container is nested too deeply. Flatten it first.") from None


def _apply(function: Callable[[Any, str], Any], leaf: Any, path: str) -> Any:
    try:
        return function(leaf, path)
    except BridgeError as error:
        if path and error.args:
            error.args = (f"at {path}: {error.args[0]}", *error.args[1:])
        raise
