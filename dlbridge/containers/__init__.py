"""What counts as a container, and how one is taken apart and put together again.

Every walk over nested arguments uses these rules: the crossing loop in C, and `trees.py`. No
constructor, `__copy__` or `__setitem__` of the user's runs, since they may check or convert the
values, or change the source. (`_by_copying` is the exception.) torch.compile traces this package,
so it keeps to plain Python.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dlbridge import _capsule
from dlbridge.containers.inspection import (
    ARRAY_PROTOCOLS,
    BUILT_IN_CONTAINERS,
    NEVER_ARRAYS,
    Node,
    has_array_protocol,
    is_array_like,
)
from dlbridge.containers.putting_together import put_together
from dlbridge.containers.taking_apart import take_apart
from dlbridge.errors import BridgeError, ExchangeError, blamed

__all__ = [
    "ARRAY_PROTOCOLS",
    "BUILT_IN_CONTAINERS",
    "NEVER_ARRAYS",
    "Columns",
    "Node",
    "has_array_protocol",
    "is_array_like",
    "map_leaves",
    "put_together",
    "step_text",
    "steps",
    "take_apart",
]


class Columns(dict[Any, Any]):
    """What the function of `map_leaves` returns for a table, so that its columns are walked."""


map_leaves = _capsule.map_leaves
"""Rebuilds a tree around `function(leaf, path)`. What occurs twice is visited once."""


def steps(tag: str, detail: Any, count: int) -> Sequence[Any]:
    """The key, field name or position of each child."""
    if tag in ("mapping", "dataclass", "tensordict", "copy"):
        keys: Sequence[Any] = detail[1]
        return keys
    if tag == "object":
        return (*detail[2], *detail[3])
    return detail._fields if tag == "namedtuple" else range(count)


def step_text(node: Node, index: int) -> str:
    """One step of a path as users write it: `['image']`, `[0]` or `.label`."""
    tag, detail, children = node
    step = steps(tag, detail, len(children))[index]
    is_attribute = tag in ("dataclass", "namedtuple")
    if tag == "object":
        is_field = detail[1] in ("attributes", "tuple") and isinstance(step, str)
        is_attribute = is_field or index >= len(detail[2])
    return f".{step}" if is_attribute else f"[{step!r}]"


def _take_apart_or_refuse(x: Any) -> Node | None:
    try:
        return take_apart(x)
    except Exception as error:
        raise blamed(x, error, "Pass its arrays in a dict") from error


def _put_together_or_refuse(tag: str, detail: Any, values: list[Any]) -> Any:
    try:
        return put_together(tag, detail, values)
    except Exception as error:
        raise ExchangeError(
            f"cannot rebuild a container around the converted arrays: {type(error).__name__}: "
            f"{error}. Pass its arrays in a dict."
        ) from error


def _place_error(error: BaseException, path: str) -> None:
    if isinstance(error, BridgeError) and error.args:
        error.args = (f"at {path}: {error.args[0]}", *error.args[1:])


_capsule.install(
    Columns=Columns,
    take_apart=_take_apart_or_refuse,
    put_together=_put_together_or_refuse,
    step_text=step_text,
    place_error=_place_error,
)
