"""The values among a function's results that are no arrays. Nothing converts or differentiates
them, and a trace takes them for constants."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dlbridge import tree as trees
from dlbridge.bridge import auditing
from dlbridge.errors import a_type
from dlbridge.gradients.errors import OutputError
from dlbridge.gradients.systems import array_framework
from dlbridge.tree import Structure
from dlbridge.tree.inspection import attributes_of, is_model_cache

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
    return is_model_cache(kind) or kind.__module__ == "dlbridge.gradients.composites"


def _values(structure: Structure) -> Iterator[Any]:
    """Those that could have been computed from data."""
    tag, detail, children = structure
    if tag == "static" and detail[0] is not None and not callable(detail[0]):
        yield detail[0]
    elif not (tag in ("dataclass", "object") and _holds_settings(detail[0])):
        for child in children:
            yield from _values(child)


def check_trial(title: str, results: Structure) -> None:
    """After a run on made-up arguments. Each real call is held against its results, but a compiler
    leaves out a call whose arrays nobody uses."""
    values = list(_values(results))
    for value in filter(_is_table, values):
        raise OutputError(
            f"{title} returned {a_type(value)}, which a trace cannot follow. Return an array, as "
            "from .to_numpy(), or a dict of arrays."
        )
    if values:
        auditing.warn(
            f"{title} returned {values[0]!r} when it was tried on made-up arguments, and this "
            "trace takes that for a constant. If it depends on the data, return it as an array. "
            "If not, state it with dl.wrap(..., outputs=)."
        )
