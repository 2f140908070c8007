"""Extents that differ between the components of a parallel tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dlbridge.eager.errors import like
from dlbridge.eager.specs import Extent


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: Ragged, other: Any) -> Any:
        if not isinstance(other, int | float | Ragged):
            return NotImplemented
        pairs = ((mine, pick(other, i)) for i, mine in enumerate(self.values))
        return merge(function(b, a) if reflected else function(a, b) for a, b in pairs)

    return method


class Ragged(Extent):
    """A number for each component. In a shape, a slice or an operand, each one gets its own."""

    __slots__ = ()

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ragged) and self.values == other.values

    def __hash__(self) -> int:
        return hash(self.values)

    def __repr__(self) -> str:
        return "|".join(map(str, self.values))

    def __index__(self) -> int:
        raise like(TypeError(), f"the extent {self} differs between components. Unpack them first.")


def merge(values: Iterable[Any]) -> Any:
    """One number if all are equal."""
    each = tuple(values)
    return each[0] if len(set(each)) == 1 else Ragged(each)


def merge_shapes(shapes: Sequence[tuple[int, ...]]) -> tuple[Any, ...]:
    return tuple(map(merge, zip(*shapes, strict=True)))


def pick(x: Any, component: int) -> Any:
    """An argument as one component sees it."""
    if isinstance(x, Ragged):
        return x.values[component]
    if type(x) is tuple:
        return tuple(pick(item, component) for item in x)
    if type(x) is dict:
        return {key: pick(item, component) for key, item in x.items()}
    if type(x) is slice:
        return slice(*pick((x.start, x.stop, x.step), component))
    return x
