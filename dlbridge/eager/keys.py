"""How an index, such as `[1:, rows]`, is passed to an op."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

ARRAY = "array"
"""Marks the position of an index array in a key. The arrays themselves are operands of the op, so
that tapes, traces and devices see them."""

Key = tuple[Any, ...]


def axes(index: Key, ndim: int) -> Iterator[tuple[int, Any]]:
    """Each part of a joined key, after the first axis that it applies to."""

    def width(part: Any) -> int:
        if part is None or part is ... or type(part) is bool:
            return 0
        return part.ndim if str(getattr(part, "dtype", "")).endswith("bool") else 1

    axis = 0
    for part in index:
        yield axis, part
        axis += ndim - sum(map(width, index)) if part is ... else width(part)


def join(key: Key, arrays: Sequence[Any]) -> Key:
    """The key with its arrays put back."""
    rest = iter(arrays)
    return tuple(next(rest) if isinstance(part, str) else part for part in key) if arrays else key
