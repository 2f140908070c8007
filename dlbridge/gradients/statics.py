"""The values among a function's results that are no arrays. Nothing converts or differentiates
them, and a trace would take them for constants."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from dlbridge import tree as trees
from dlbridge.errors import a_type
from dlbridge.gradients.arrays import array_framework
from dlbridge.gradients.errors import NumbersInResults, OutputError
from dlbridge.tree import Structure
from dlbridge.tree.inspection import attributes_of, is_model_cache

_NUMBERS = bool, int, float, complex
_WAYS_TO_NUMBERS = ("__array__", "__arrow_c_array__", "__arrow_c_stream__")


def differ(one: Structure, other: Structure) -> bool:
    try:
        return one != other
    except (TypeError, ValueError):  # a pandas or polars object has no truth value
        return True


def _is_table(value: Any) -> bool:
    """Or a column, or an array of a library that is no framework."""
    return any(hasattr(type(value), name) for name in _WAYS_TO_NUMBERS)


def _holds_arrays(value: Any, depth: int = 3) -> bool:
    """Whether an object has arrays among its attributes, or among those of the objects there."""
    inner: list[Any] = []
    attributes = getattr(value, "__dict__", {}) if _is_table(value) else attributes_of(value)
    trees.flatten(dict(attributes), trees.is_opaque, inner)
    return any(
        array_framework(x) or (depth > 1 and not callable(x) and _holds_arrays(x, depth - 1))
        for x in inner
    )


def refuse_hidden_arrays(title: str, results: Structure) -> None:
    for value, *_ in trees.statics(results):
        if _holds_arrays(value):
            raise OutputError(
                f"{title} returned {a_type(value)}, which holds arrays and is no container that "
                "can be rebuilt. Return a dict, a tuple or a dataclass."
            )


def _holds_settings(kind: type) -> bool:
    """Beside their arrays, a model's cache and the parts of a sparse array have only a format."""
    return is_model_cache(kind) or kind.__module__ == "dlbridge.gradients.sparse"


def _is_computed(structure: Structure) -> bool:
    """Whether it is a value that could have been computed from data."""
    tag, detail, _ = structure
    return tag == "static" and detail[0] is not None and not callable(detail[0])


def _parts(structure: Structure) -> tuple[Structure, ...]:
    tag, detail, children = structure
    return () if tag in ("dataclass", "object") and _holds_settings(detail[0]) else children


def _values(structure: Structure) -> Iterator[Any]:
    if _is_computed(structure):
        yield structure[1][0]
    for child in _parts(structure):
        yield from _values(child)


def with_numbers_as_arrays(
    structure: Structure, arrays: Iterator[Any], convert: Callable[[Any], Any], leaves: list[Any]
) -> Structure:
    """Its leaves, old and new, are appended to `leaves`."""
    if _is_computed(structure) and type(structure[1][0]) in _NUMBERS:
        leaves.append(convert(structure[1][0]))
        return trees.LEAF
    if children := _parts(structure):
        made = [with_numbers_as_arrays(child, arrays, convert, leaves) for child in children]
        return *structure[:2], tuple(made)
    leaves += [next(arrays) for _ in trees.paths(structure)]
    return structure


def check_trial(title: str, results: Structure) -> None:
    """Nothing that came from made-up values may reach the program."""
    values = sorted(_values(results), key=lambda x: type(x) in _NUMBERS)
    if values and _is_table(values[0]):
        raise OutputError(
            f"{title} returned {a_type(values[0])}, which a trace cannot follow. Return an array, "
            "as from .to_numpy(), or a dict of arrays."
        )
    if values:
        raise (NumbersInResults if type(values[0]) in _NUMBERS else OutputError)(
            f"{title} returned {values[0]!r} when it was tried on made-up arguments, and a trace "
            "would take that for a constant. If it depends on the data, return it as an array. If "
            "not, state it with dl.wrap(..., outputs=)."
        )
