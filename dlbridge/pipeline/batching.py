"""`batches`: blocks of any size in, batches of one size out."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Mapping
from typing import Any

from dlbridge.bridge.decisions import Request, make_request
from dlbridge.errors import ArgumentError, ArgumentTypeError
from dlbridge.pipeline.assembly import Assembly, cut, delivered, is_view
from dlbridge.pipeline.errors import count
from dlbridge.pipeline.iterating import prefetched, with_progress
from dlbridge.pipeline.opening import open_source
from dlbridge.pipeline.recipes import Recipe


def request_for(to: Any, copy: bool | None, device: object, writable: bool | None) -> Request:
    if isinstance(to, int):
        raise ArgumentTypeError(f"the second argument is the target. Write batch_size={to}.")
    return make_request(to, copy, device, None, False, writable, None)


def batch_count(rows: int, size: int, drop_last: bool) -> int:
    return (rows + (0 if drop_last else size - 1)) // size


def batches(
    source: Any,
    to: Any = "numpy",
    *,
    batch_size: int | None = None,
    columns: Iterable[Any] | None = None,
    drop_last: bool = False,
    fill_null: Any = None,
    passthrough: Iterable[Any] = (),
    stack: Mapping[Any, Iterable[Any]] | None = None,
    pad: Mapping[Any, Any] | None = None,
    categories: Mapping[Any, Iterable[Any]] | None = None,
    ragged: Iterable[Any] = (),
    dtype: Any = None,
    device: object = None,
    copy: bool | None = None,
    writable: bool | None = None,
    prefetch: int = 2,
    progress: bool = False,
) -> Generator[Any]:
    """Read a source once, in its order, as batches of the target's arrays. A table gives dicts.

    To shuffle, shard or resume, use `Loader`.

    source: Parquet or Arrow files (a path, folder, glob or list), a table or dataset of most
        libraries, an array, a dict of arrays, or an iterable of batches.
    batch_size: rows in each batch but the last. None keeps the pieces that the source comes in.
    fill_null, dtype: one value for all columns, or a dict by column.
    passthrough: columns that are not numbers. They are cut like the rest, and not converted.
    stack: `{"x": ["a", "b"]}` gives one matrix `x` in the place of these columns.
    pad: `{"tokens": 0}` pads lists to the batch's longest, and adds a boolean `tokens_mask`.
    ragged: `["tokens"]` gives these lists as the target's ragged type, with no padding.
    categories: `{"city": ["Lima", "Oslo"]}` gives each value's position in the list.
    device, copy, writable: as for `dl.to`. Pass `copy=True` if an iterable refills its arrays.
    prefetch: how many batches a thread prepares ahead. With 0 there is no thread.

    >>> data = {"x": np.arange(10).reshape(5, 2), "y": np.arange(5)}
    >>> for batch in dl.pipeline.batches(data, to="torch", batch_size=3):
    ...     print(batch["x"].shape, batch["y"])
    torch.Size([3, 2]) tensor([0, 1, 2])
    torch.Size([2, 2]) tensor([3, 4])
    """
    request = request_for(to, copy, device, writable)
    size = None if batch_size is None else count("batch_size", batch_size, 1)
    depth = count("prefetch", prefetch, 0)
    if drop_last and size is None:
        raise ArgumentError("drop_last=True needs a batch_size.")
    recipe = Recipe.of(columns, passthrough, fill_null, dtype, stack, pad, categories, ragged)
    opened = open_source(source, recipe, size, refilled=copy is True)
    assembly = Assembly(opened, recipe)
    if size is None:
        parts = assembly.as_they_come()
    else:
        encoded = assembly.encoded((assembly.read(block) for block in opened.blocks()), size)
        parts = cut(encoded, itertools.repeat(size), not drop_last, opened.refilled)
    packed = assembly.packed(parts, request)
    result = delivered(prefetched(packed, depth, is_view if opened.in_memory else None))
    if not progress:
        return result
    rows = opened.rows() if size else None
    return with_progress(result, rows and size and batch_count(rows, size, drop_last))
