"""What the keywords ask of each column, and the places of the columns in a block."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dlbridge.dtypes import parse_dtype
from dlbridge.errors import ArgumentError, ArgumentTypeError, BridgeError, a_type
from dlbridge.pipeline.delivery import naming
from dlbridge.pipeline.encoding import Numbers, Padded, Stacked, Unpadded, mask_name
from dlbridge.pipeline.errors import check_columns
from dlbridge.pipeline.passing import Passed
from dlbridge.pipeline.pieces import Values, library_of
from dlbridge.pipeline.reading import as_arrow, is_table, read_here, refuse_parts
from dlbridge.tree import NEVER_ARRAYS, put_together, steps, take_apart

Build = Callable[[Values], Any]
_SINGLE_VALUES = (*NEVER_ARRAYS, numbers.Number, np.generic)


def _is_values(x: Any) -> bool:
    """Whether a list is one column of Python values, and no container of arrays."""
    kinds = set(map(type, x))
    if any(kind.__module__ in ("datetime", "decimal") for kind in kinds):
        return True
    if not all(issubclass(kind, (*_SINGLE_VALUES, list, tuple)) for kind in kinds):
        return False
    return not x or not isinstance(x[0], list | tuple) or _is_values(x[0])


def _fields(x: Any) -> dict[Any, Any] | None:
    """The columns of a table, or the fields of Arrow structs or of NumPy records."""
    library = library_of(x)
    if isinstance(x, np.ndarray):
        return {name: x[name] for name in x.dtype.names} if x.dtype.names else None
    if library == "polars" and hasattr(x, "get_columns"):
        return {column.name: column for column in x.get_columns()}
    if is_table(x):
        columns = read_here(x) if take_apart(x) is None else None
        return columns if isinstance(columns, dict) else None
    if library != "pyarrow" or not hasattr(getattr(x, "type", None), "get_field_index"):
        return None
    names = [field.name for field in x.type]
    if len(set(names)) != len(names):
        raise ArgumentError(f"cannot make a dict of the fields {names}: rename the repeated.")
    return dict(zip(names, x.flatten(), strict=True))


def _names(keyword: str, names: Any) -> dict[Any, None]:
    """In a dict, so that each is kept once and found quickly."""
    try:
        return dict.fromkeys([names] if isinstance(names, str) else names)
    except TypeError:
        raise ArgumentTypeError(f"{keyword} must be a list of names, not {names!r}.") from None


def _by_column(keyword: str, option: Any, example: str) -> dict[Any, Any]:
    if option is not None and not isinstance(option, Mapping):
        raise ArgumentTypeError(f"{keyword} must be a dict such as {example}, not {option!r}.")
    return dict(option or {})


def _in_order(keyword: str, values: Any) -> list[Any]:
    if isinstance(values, str | set | frozenset | Mapping) or not isinstance(values, Iterable):
        raise ArgumentTypeError(
            f"{keyword} needs a list for each name, since the order matters, not {a_type(values)}."
        )
    for method in ("to_pylist", "tolist"):
        if hasattr(values, method):
            return list(getattr(values, method)())
    return list(values)


def _for(option: Any, name: Any) -> Any:
    return option.get(name) if isinstance(option, Mapping) else option


@dataclass(frozen=True)
class Recipe:
    columns: dict[Any, None] | None
    """The top-level columns to read, with the members of each stack."""
    passthrough: dict[Any, None]
    fill_null: Any
    dtype: Any
    stack: dict[Any, list[Any]]
    pad: dict[Any, Any]
    categories: dict[Any, list[Any]]
    ragged: dict[Any, None]

    @staticmethod
    def of(
        columns: Any,
        passthrough: Any,
        fill_null: Any,
        dtype: Any,
        stack: Any,
        pad: Any,
        categories: Any,
        ragged: Any,
    ) -> Recipe:
        """From the keywords, which it checks."""
        stack = _by_column("stack", stack, "{'x': ['age', 'income']}")
        stack = {name: _in_order("stack", members) for name, members in stack.items()}
        categories = _by_column("categories", categories, "{'city': ['Lima', 'Oslo']}")
        categories = {name: _in_order("categories", known) for name, known in categories.items()}
        pad = _by_column("pad", pad, "{'tokens': 0}")
        chosen = None if columns is None else _names("columns", columns)
        if chosen == {}:
            raise ArgumentError("columns= is empty. Name some, or leave it out to get all.")
        if chosen is not None:
            named = (*chosen, *stack)
            chosen = dict.fromkeys(member for name in named for member in stack.get(name, [name]))
        passed = _names("passthrough", passthrough)
        lists = _names("ragged", ragged)
        recipe = Recipe(chosen, passed, fill_null, dtype, stack, pad, categories, lists)
        recipe._check()
        return recipe

    def _check(self) -> None:
        for name, members in self.stack.items():
            if not members or len(set(members)) != len(members):
                raise ArgumentError(f"stack= needs some columns for {name!r}, with none repeated.")
        uses = {"stack=": self._stacks_of, "pad=": self.pad, "categories=": self.categories}
        uses["ragged="] = self.ragged
        clashes = [("passthrough=", self.passthrough, *use) for use in uses.items()]
        clashes += [("ragged=", self.ragged, other, uses[other]) for other in ("pad=", "stack=")]
        for first, some, second, others in (*clashes, ("pad=", self.pad, "stack=", uses["stack="])):
            for name in some.keys() & others.keys():
                raise ArgumentError(f"{first} and {second} both name {name!r}. Choose one.")

    @cached_property
    def _stacks_of(self) -> dict[Any, list[Any]]:
        found: dict[Any, list[Any]] = {}
        for name, members in self.stack.items():
            for member in members:
                found.setdefault(member, []).append(name)
        return found

    def is_encoded(self, name: Any) -> bool:
        """Whether a keyword says what its lists or its values become."""
        return name in self.pad or name in self.ragged or name in self.categories

    def is_stacked(self, name: Any) -> bool:
        return name in self._stacks_of

    @property
    def converts(self) -> bool:
        """Whether encoding a block may copy it."""
        asked = self.fill_null is not None or self.dtype is not None
        return bool(asked or self.stack or self.pad or self.categories or self.passthrough)

    def column(self, name: Any) -> Numbers | Passed:
        if name in self.passthrough:
            return Passed(name)
        fill, dtype = _for(self.fill_null, name), _for(self.dtype, name)
        for stack in self._stacks_of.get(name, ()):  # a member takes what its stack was given
            fill = _for(self.fill_null, stack) if fill is None else fill
            dtype = _for(self.dtype, stack) if dtype is None else dtype
        element = None if dtype is None else parse_dtype(dtype)
        arguments = name, element, fill, self.categories.get(name)
        if name in self.ragged:
            return Unpadded(*arguments)
        return Padded(self.pad[name], *arguments) if name in self.pad else Numbers(*arguments)

    def stacked(self, name: Any) -> Stacked:
        dtype = _for(self.dtype, name)
        return Stacked(name, None if dtype is None else parse_dtype(dtype))

    def split(self, block: Any) -> tuple[Build, Values]:
        """A block's columns, and a function that puts a batch's values in their places."""
        leaves: Values = {}
        build = self._split(block, None, leaves, {})
        for keyword, names in (
            ("passthrough=", self.passthrough),
            ("stack=", self._stacks_of),
            ("pad=", self.pad),
            ("ragged=", self.ragged),
            ("categories=", self.categories),
        ):
            check_columns(keyword, names, leaves)
        for keyword, option in (("fill_null=", self.fill_null), ("dtype=", self.dtype)):
            if isinstance(option, Mapping):
                check_columns(keyword, option, leaves | self.stack)
        for name in (*self.stack, *map(mask_name, self.pad)):
            if name in leaves and name not in self._stacks_of:
                raise ArgumentError(
                    f"stack= or pad= would make a second column {name!r}. Leave the first out "
                    "with columns=, or rename it."
                )
        return build, leaves

    def _tree(self, x: Any, name: Any) -> Any:
        try:
            if library_of(x) == "awkward" or (library_of(x) == "polars" and hasattr(x, "dtype")):
                x = as_arrow(x)
            tree = _fields(x) or x
        except BridgeError as error:
            raise naming(error, name) from error.__cause__
        if name is not None or self.columns is None:
            return tree
        if not isinstance(tree, Mapping):
            raise ArgumentError(f"columns= is for tables and dicts, not for {a_type(x)}.")
        check_columns("columns=", self.columns, tree)
        return {key: tree[key] for key in self.columns}

    def _split(self, x: Any, name: Any, leaves: Values, placed: dict[Any, None]) -> Build:
        """`placed` gathers the stacks that have their place."""
        refuse_parts(x, "a part of the source" if name is None else f"column {name!r}")
        is_column = name in self.passthrough or self.is_encoded(name)
        tree = x if is_column else self._tree(x, name)
        is_column = is_column or (name is not None and type(tree) is list and _is_values(tree))
        node = None if is_column else take_apart(tree)
        if node is None:
            if name in leaves:
                raise ArgumentError(f"two columns have the name {name!r}. Rename one.")
            leaves[name] = tree
            return _getter(name)
        tag, detail, children = node
        found = steps(tag, detail, len(children))
        keys = found if isinstance(tree, Mapping) else map(str, found)
        entries: list[tuple[Any, Build]] = []
        reshaped = False
        for key, child in zip(keys, children, strict=True):
            path = key if name is None else f"{name}.{key}"
            build = self._split(child, path, leaves, placed)
            stacks = self._stacks_of.get(path, ())
            entries += [(stack, _getter(stack)) for stack in stacks if stack not in placed]
            placed.update(dict.fromkeys(stacks))
            entries += [] if stacks else [(key, build)]
            entries += [(mask_name(key), _getter(mask_name(path)))] if path in self.pad else []
            reshaped = reshaped or bool(stacks) or path in self.pad
        if reshaped or type(tree) is dict:  # the usual case, which must not keep a block alive
            return lambda values: {key: build(values) for key, build in entries}
        return lambda values: put_together(tag, detail, [build(values) for _, build in entries])


def _getter(name: Any) -> Build:
    return lambda values: values[name]
