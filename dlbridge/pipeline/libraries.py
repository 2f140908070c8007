"""Sources that belong to another library and are more than an array or a table in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

from dlbridge.errors import ArgumentError, ArgumentTypeError, UnsupportedError, a_type
from dlbridge.pipeline.errors import check_columns, needed
from dlbridge.pipeline.sources import Layout, Source, sliced, whole_batches

Columns = Collection[Any] | None
_FEW_ROWS = 1024
"""How many to read at once from a dataset whose rows may be whole images."""


def stream(source: Any) -> Iterator[Any]:
    """The blocks of anything with `__arrow_c_stream__`."""
    pa = needed("pyarrow", "reading Arrow data")
    try:
        # PyArrow's own reader is used as it is: through the C interface, memory becomes read-only.
        own = isinstance(source, pa.RecordBatchReader)
        reader = source if own else pa.RecordBatchReader.from_stream(source)
    except pa.ArrowException:  # perhaps a stream of one column
        try:
            reader = [pa.chunked_array(source)]
        except pa.ArrowException as error:
            raise UnsupportedError(
                f"PyArrow cannot read {a_type(source)}: {error}. Cast its columns to types that "
                "Arrow has."
            ) from error
    yield from reader


def _standard_tensors(column: Any) -> Any:
    """Ray has tensor types of its own, which are lists with a shape."""
    kind = column.type
    if not getattr(kind, "extension_name", "").startswith("ray.data.arrow_tensor"):
        return column
    pa = needed("pyarrow", "reading Arrow data")
    standard = pa.fixed_shape_tensor(kind.storage_type.value_type, kind.shape)
    rows = (chunk.storage.cast(standard.storage_type) for chunk in column.chunks)
    return pa.chunked_array(map(standard.wrap_array, rows), standard)


def _ray(dataset: Any, columns: Columns, size: int | None) -> Source | None:
    def blocks() -> Iterator[Any]:
        chosen = dataset
        if columns is not None and hasattr(dataset, "select_columns"):
            check_columns("columns=", columns, dataset.columns() or ())
            chosen = dataset.select_columns(list(columns))
        for table in filter(len, chosen.iter_batches(batch_size=None, batch_format="pyarrow")):
            yield dict(zip(table.column_names, map(_standard_tensors, table.columns), strict=True))

    # Ray promises no order, so to a Loader it is as good as a stream.
    return Source(blocks, once=True) if hasattr(dataset, "iter_batches") else None


def _rows_in(fragment: Any) -> int:
    """`count_rows` of one row group can give those of its whole file."""
    if hasattr(fragment, "row_groups"):
        return sum(group.num_rows for group in fragment.row_groups)
    return int(fragment.count_rows())


def _scanned(scanner: Any) -> Iterator[Any]:
    """Only a second pass shows whether a scanner allows one."""
    try:
        yield from scanner.to_batches()
    except needed("pyarrow", "reading Arrow data").ArrowInvalid as error:
        if "already scanned" not in str(error):
            raise
        raise ArgumentError(
            "this scanner was made from batches, so it can be read only once, and it has been. "
            "Pass a table or a dataset. For a single pass, give a new one to dl.pipeline.batches."
        ) from error


def _pyarrow(source: Any, columns: Columns, size: int | None) -> Source | None:
    if hasattr(source, "scan_batches"):
        return Source(lambda: _scanned(source))
    if not hasattr(source, "get_fragments"):
        return None
    check_columns("columns=", columns or (), dict.fromkeys(source.schema.names))
    options = {"columns": columns and list(columns), "batch_readahead": 1, "fragment_readahead": 1}

    def layout() -> Layout:
        groups = [
            group
            for file in source.get_fragments()
            for group in (file.split_by_row_group() if hasattr(file, "row_groups") else [file])
        ]
        return Layout(
            list(map(_rows_in, groups)),
            lambda group, *_: groups[group].to_batches(
                source.schema, batch_size=whole_batches(_FEW_ROWS, size), **options
            ),
        )

    try:
        source.get_fragments()
    except ValueError:  # it is filtered, and only a scan can tell which rows are left
        return Source(lambda: source.to_batches(**options))
    return Source(lambda: source.to_batches(**options), layout=layout)


def _delta(table: Any, columns: Columns, size: int | None) -> Source | None:
    is_table = hasattr(table, "to_pyarrow_dataset")
    return _pyarrow(table.to_pyarrow_dataset(), columns, size) if is_table else None


def _lance(dataset: Any, columns: Columns, size: int | None) -> Source | None:
    if not hasattr(dataset, "get_fragments"):
        return Source(dataset.to_batches) if hasattr(dataset, "to_batches") else None
    check_columns("columns=", columns or (), dict.fromkeys(dataset.schema.names))

    def read(start: int, stop: int) -> Any:
        return dataset.to_table(columns and list(columns), offset=start, limit=stop - start)

    return sliced(dataset.count_rows(), read, whole_batches(4 * _FEW_ROWS, size))


def _polars(frame: Any, columns: Columns, size: int | None) -> Source | None:
    if not hasattr(frame, "collect_schema"):
        return None
    check_columns("columns=", columns or (), frame.collect_schema())
    if not hasattr(frame, "collect_batches"):
        return Source(lambda: [frame], lambda: len(frame), in_memory=True)
    if columns is not None:
        frame = frame.drop([name for name in frame.collect_schema() if name not in columns])
    return Source(frame.collect_batches)


def _duckdb(result: Any, columns: Columns, size: int | None) -> Source | None:
    if not hasattr(result, "cursor"):  # a relation, which runs its query again for each pass
        return None
    if result.description is None:
        raise ArgumentError("this DuckDB connection has no result. Pass connection.sql(query).")
    fetch = getattr(result, "to_arrow_reader", None) or result.fetch_record_batch
    return Source(lambda: fetch(8 * _FEW_ROWS), once=True)


def _hugging_face(dataset: Any, columns: Columns, size: int | None) -> Source | None:
    """Iterating over one of these gives single rows."""
    if isinstance(dataset, dict):
        raise ArgumentTypeError(
            f"{a_type(dataset)} holds several datasets. Pass one of its splits: "
            f"{', '.join(map(repr, dataset))}."
        )
    step = whole_batches(_FEW_ROWS, size)
    if hasattr(dataset, "iter") and not hasattr(dataset, "num_rows"):
        return Source(lambda: dataset.with_format("arrow").iter(step))
    if not hasattr(dataset, "num_rows"):  # one column of a dataset
        has_rows = hasattr(dataset, "__len__")
        if not has_rows:
            raise ArgumentTypeError(f"{a_type(dataset)} gives single rows. Pass its dataset.")
        from dlbridge.pipeline.arrow import from_objects

        return sliced(len(dataset), lambda start, stop: from_objects(dataset[start:stop]), step)
    form = dataset.format
    if form["type"] == "custom":  # `with_transform`, which makes batches of its own
        return sliced(len(dataset), lambda start, stop: _transformed(dataset[start:stop]), step)
    shown = dataset.column_names if form["output_all_columns"] else form["columns"]
    check_columns("columns=", columns or (), dict.fromkeys(dataset.column_names))
    # It sees `shuffle` and `select`, which leave the table under the dataset as it was.
    tables = dataset.select_columns(list(columns or shown)).with_format("arrow")
    return sliced(len(dataset), lambda start, stop: _few_chunks(tables[start:stop]), step)


def _few_chunks(table: Any) -> Any:
    """After `shuffle`, each row comes as a chunk of its own."""
    return table.combine_chunks() if table.column(0).num_chunks > 2 else table


def _transformed(batch: dict[str, Any]) -> dict[str, Any]:
    """A transform gives lists of rows, which must not be taken for lists of columns."""
    from dlbridge.pipeline.arrow import from_objects

    return {
        name: from_objects(x) if type(x) is list and x and hasattr(x[0], "__dlpack__") else x
        for name, x in batch.items()
    }


OPENERS: dict[str, Callable[[Any, Columns, int | None], Source | None]] = {
    "ray": _ray,
    "pyarrow": _pyarrow,
    "deltalake": _delta,
    "lance": _lance,
    "polars": _polars,
    "duckdb": _duckdb,
    "_duckdb": _duckdb,
    "datasets": _hugging_face,
}
"""By the package of the source's type. None leaves it to the general rules."""
