"""Taking containers apart into their leaves, and putting them together around others."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from dlbridge._capsule import Tensor
from dlbridge.bridge.containers import children_of, rebuild
from dlbridge.errors import ArgumentError

_SIMPLE = (bool, int, float, str)


class _Other:
    """A container of any other type, emptied. Two are equal if only their children differ."""

    def __init__(self, x: Any, steps: tuple[str, ...]) -> None:
        self.shell = rebuild(x, [None] * len(steps))
        # A dataclass may have attributes that are no fields. The shell keeps those alive.
        rest = getattr(self.shell, "__dict__", {}) if dataclasses.is_dataclass(x) else {}
        extras = [(name, repr(v) if type(v) in _SIMPLE else id(v)) for name, v in rest.items()]
        self.key = type(x), steps, *extras

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Other) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


Structure = tuple[Any, Any, tuple[Any, ...]] | None
"""None for a leaf; else the kind of container, a dict's keys, and the children. It is hashable."""


def _flatten(x: Any, leaves: list[Any]) -> Structure:
    kind = type(x)
    if kind is Tensor:
        leaves.append(x)
        return None
    if kind is tuple or kind is list:
        return kind, None, tuple([_flatten(child, leaves) for child in x])
    if kind is dict:
        return kind, tuple(x), tuple([_flatten(child, leaves) for child in x.values()])
    children = None if isinstance(x, Tensor) else children_of(x)
    if children is None:
        leaves.append(x)
        return None
    is_bare = isinstance(x, tuple) and not hasattr(x, "_fields")  # torch.Size cannot be emptied
    other = kind if is_bare else _Other(x, tuple(step for step, _ in children))
    return other, None, tuple([_flatten(child, leaves) for _, child in children])


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    try:
        return leaves, _flatten(tree, leaves)
    except RecursionError:
        raise ArgumentError("the container holds itself, or is nested too deeply.") from None


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    values = [_build(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, values, strict=True))
    return rebuild(kind.shell, values) if isinstance(kind, _Other) else kind(values)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    """The leaves of `tree` in the order of `structure`. None stands for a whole branch of them."""
    if structure is None:
        return [tree]
    _, keys, children = structure
    values: list[Any] | None
    if tree is None:
        values = [None] * len(children)
    elif keys is not None:
        same = isinstance(tree, dict) and tree.keys() == set(keys)
        values = [tree[key] for key in keys] if same else None
    else:
        found = children_of(tree)
        values = None if found is None else [child for _, child in found]
    if values is None or len(values) != len(children):
        expected = unflatten(structure, iter(lambda: ..., None))
        raise ArgumentError(f"{what} must be nested like {expected}.".replace("Ellipsis", "..."))
    pairs = zip(children, values, strict=True)
    return [leaf for child, value in pairs for leaf in leaves_like(child, value, what)]
