"""`batches`: blocks of any size in, batches of one size out."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlbridge.bridge.containers import children_of, rebuild
from dlbridge.bridge.decisions import Request, make_request
from dlbridge.bridge.reading import PLAIN_VALUES
from dlbridge.dtypes import parse_dtype
from dlbridge.errors import ArgumentError, ArgumentTypeError, NotAnArrayError, a_type
from dlbridge.pipeline.columns import PassedColumn, TensorColumn, read_here
from dlbridge.pipeline.delivery import Courier, Parcel, deliver
from dlbridge.pipeline.errors import check_columns, count
from dlbridge.pipeline.iterating import prefetched, with_progress
from dlbridge.pipeline.sources import Source, open_source

_Values = dict[Any, Any]
"""By the name of its column. A nested one is named "outer.inner", and a bare array None."""
_Build = Callable[[_Values], Any]
_Prepared = Generator[tuple[_Build, _Values]]
_SINGLE_VALUES = (*PLAIN_VALUES, numbers.Number, np.generic)


def _is_values(x: Any) -> bool:
    """Whether a list is one column of Python values, and no container of arrays."""
    kinds = set(map(type, x))
    if not all(issubclass(kind, (*_SINGLE_VALUES, list, tuple)) for kind in kinds):
        return False
    return not x or not isinstance(x[0], list | tuple) or _is_values(x[0])


def _fields(x: Any) -> dict[Any, Any] | None:
    """The columns of a table, or the fields of Arrow structs."""
    if hasattr(x, "column_names") or type(x).__name__ == "DataFrame":
        columns = read_here(x) if children_of(x) is None else None
        return columns if isinstance(columns, dict) else None
    is_arrow = type(x).__module__.startswith("pyarrow")
    if not (is_arrow and str(getattr(x, "type", "")).startswith("struct<")):
        return None
    names = [field.name for field in x.type]
    if len(set(names)) != len(names):
        raise ArgumentError(f"cannot make a dict of the fields {names}: rename the repeated.")
    return dict(zip(names, x.flatten(), strict=True))


@dataclass(frozen=True)
class _Options:
    request: Request
    courier: Courier
    columns: Sequence[Any] | None
    passthrough: Sequence[Any]
    fill_null: Any
    dtype: Any

    def _split(self, x: Any, name: Any, leaves: _Values) -> _Build:
        passed = name is not None and name in self.passthrough
        tree = x if passed else _fields(x) or x
        if name is None and self.columns is not None:
            if not isinstance(tree, Mapping):
                raise ArgumentError(f"columns= is for tables and dicts, not for {a_type(x)}.")
            check_columns("columns=", self.columns, tree)
            tree = {key: tree[key] for key in self.columns}
        is_column = passed or (name is not None and type(tree) is list and _is_values(tree))
        children = None if is_column else children_of(tree)
        if children is None:
            if name in leaves:
                raise ArgumentError(f"two columns have the name {name!r}. Rename one.")
            leaves[name] = x
            return lambda values: values[name]
        steps = [(step.strip("[]."), child) for step, child in children]
        builds = [
            self._split(child, key if name is None else f"{name}.{key}", leaves)
            for key, child in (tree.items() if isinstance(tree, Mapping) else steps)
        ]
        if type(tree) is dict:  # the usual case, and one that must not keep a block alive
            keyed = list(zip(tree, builds, strict=True))
            return lambda values: {key: build(values) for key, build in keyed}
        form = rebuild(tree, [None] * len(builds))
        return lambda values: rebuild(form, [build(values) for build in builds])

    def split(self, block: Any) -> tuple[_Build, _Values]:
        """A block's columns, and a function that puts others in their places."""
        leaves: _Values = {}
        build = self._split(block, None, leaves)
        check_columns("passthrough=", self.passthrough, leaves)
        for keyword, option in (("fill_null=", self.fill_null), ("dtype=", self.dtype)):
            check_columns(keyword, option if isinstance(option, Mapping) else (), leaves)
        for name, x in leaves.items() if self.courier.refilled else ():
            if name in self.passthrough or type(x) is list:  # no crossing will copy these
                leaves[name] = deepcopy(x)
        return build, leaves

    def column(self, name: Any) -> TensorColumn:
        fill, dtype = (
            option.get(name) if isinstance(option, Mapping) else option
            for option in (self.fill_null, self.dtype)
        )
        request = self.request._replace(dtype=None if dtype is None else parse_dtype(dtype))
        return TensorColumn(name, request, fill, self.courier)


def _no_array(block: Any) -> NotAnArrayError:
    return NotAnArrayError(
        f"batches() found no array in a batch, which was {a_type(block)}. Pass an iterable "
        "of arrays, or of containers of them."
    )


def _as_they_come(source: Source, options: _Options) -> _Prepared:
    for block in source.blocks:
        if getattr(block, "num_rows", None) == 0 and not source.ready_made:
            continue
        build, leaves = options.split(block)
        arrays = [
            name
            for name, x in leaves.items()
            if name not in options.passthrough and (not source.ready_made or _is_array(x))
        ]
        if not arrays and not options.passthrough:
            raise _no_array(block)
        yield build, leaves | {name: options.column(name).whole(leaves[name]) for name in arrays}


def _is_array(x: Any) -> bool:
    try:
        return read_here(x) is not None
    except BufferError:
        return True  # its column will say what is wrong with it


def _of_one_size(source: Source, options: _Options, size: int, drop_last: bool) -> _Prepared:
    columns: dict[Any, PassedColumn | TensorColumn] = {}
    rows = 0

    def take(rows: int) -> _Values:
        return {name: column.take(rows) for name, column in columns.items()}

    for block in source.blocks:
        build, leaves = options.split(block)
        columns = columns or {
            name: PassedColumn(name) if name in options.passthrough else options.column(name)
            for name in leaves
        }
        if not leaves:
            raise _no_array(block)
        if leaves.keys() != columns.keys():
            raise ArgumentError(
                f"a part of the source has the columns {list(leaves)}, where it began with "
                f"{list(columns)}. Choose some that all have, with columns=."
            )
        for name, column in columns.items():
            column.add(leaves[name])
        lengths = {name: column.rows - rows for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ArgumentError(f"the columns differ in length: {lengths}. Make them equal.")
        rows += next(iter(lengths.values()))
        while rows >= size:
            rows -= size
            yield build, take(size)
        for column in columns.values() if options.courier.refilled else ():
            if isinstance(column, TensorColumn):
                column.keep()
    if rows and not drop_last:
        yield build, take(rows)


def _is_view(batch: tuple[_Build, _Values]) -> bool:
    return all(type(v) is Parcel and v.copy is None and not v.earlier for v in batch[1].values())


def _delivered(prepared: _Prepared) -> Generator[Any]:
    with closing(prepared):
        for build, values in prepared:
            yield build({k: deliver(v) if type(v) is Parcel else v for k, v in values.items()})


def _names(keyword: str, names: Any) -> list[Any]:
    if not isinstance(names, Iterable):
        raise ArgumentTypeError(f"{keyword} must be a list of names, not {names!r}.")
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def batches(
    source: Any,
    to: Any = "numpy",
    *,
    batch_size: int | None = None,
    columns: Iterable[Any] | None = None,
    drop_last: bool = False,
    fill_null: Any = None,
    passthrough: Iterable[Any] = (),
    dtype: Any = None,
    device: object = None,
    copy: bool | None = None,
    writable: bool | None = None,
    prefetch: int = 2,
    progress: bool = False,
) -> Generator[Any]:
    """Stream a source as batches of the target's arrays. A table gives a dict of them.

    source: Arrow data of any library, a Parquet or Arrow file or a folder of them, a Ray dataset,
        an array, a dict of arrays, or an iterable of batches.
    batch_size: rows in each batch but the last. None keeps the pieces that the source comes in.
    fill_null, dtype: one value for all columns, or a dict by column.
    passthrough: columns that are no numbers. They are cut like the rest, and not converted.
    device, copy, writable: as for `dl.to`. Pass `copy=True` if an iterable refills its arrays.
    prefetch: how many batches a thread prepares ahead. With 0 there is no thread.

    >>> data = {"x": np.arange(10).reshape(5, 2), "y": np.arange(5)}
    >>> for batch in dl.pipeline.batches(data, to="torch", batch_size=3):
    ...     print(batch["x"].shape, batch["y"])
    torch.Size([3, 2]) tensor([0, 1, 2])
    torch.Size([2, 2]) tensor([3, 4])
    """
    if isinstance(to, int):
        raise ArgumentTypeError(f"the second argument is the target. Write batch_size={to}.")
    size = None if batch_size is None else count("batch_size", batch_size, 1)
    depth = count("prefetch", prefetch, 0)
    if drop_last and size is None:
        raise ArgumentError("drop_last=True needs a batch_size.")
    chosen = None if columns is None else _names("columns", columns)
    if chosen == []:
        raise ArgumentError("columns= is empty. Name some, or leave it out to get all.")
    request = make_request(to, copy, device, None, False, writable, None)
    passed, opened = _names("passthrough", passthrough), open_source(source, chosen, size)
    courier = Courier(request, refilled=opened.ready_made and copy is True)
    options = _Options(request, courier, chosen, passed, fill_null, dtype)
    prepared = (
        _of_one_size(opened, options, size, drop_last) if size else _as_they_come(opened, options)
    )
    result = _delivered(prefetched(prepared, depth, _is_view if opened.in_memory else None))
    if not progress:
        return result
    rows = opened.rows() if size else None
    total = (
        None if rows is None or size is None else (rows + (0 if drop_last else size - 1)) // size
    )
    return with_progress(result, total)
