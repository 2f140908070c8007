"""Parquet and Arrow files as one table, read a little at a time."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from dlbridge.errors import BridgeError, CastError
from dlbridge.pipeline.errors import SourceError, check_columns
from dlbridge.pipeline.paths import Found, find
from dlbridge.pipeline.recipes import Recipe
from dlbridge.pipeline.sources import STEP_BYTES, Layout, Source, whole_batches

_READ_BYTES = 2**18
_COLUMN_BYTES = 2**15
"""Each decoded piece costs some time for each column, so wide tables are read in larger ones."""
_MOST_ROWS = 2**16
"""A file's own account of its size is far too low for strings that repeat."""
_OPEN_COLUMNS = 512
"""Each column of each open row group holds a page and a dictionary."""
_KEPT_FOOTERS = 16
_SAMPLE_BYTES = 2**16
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except BridgeError:
        raise
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise SourceError(f"cannot read {path}: {error}") from error


def _open(path: Path, mapped: bool = False) -> Any:
    """By bytes, which also works for a name that is not UTF-8. A mapping outlasts its file."""
    return (pa.memory_map if mapped else pa.OSFile)(os.fsencode(path))


def _footer(path: Path, *version: int) -> Any:
    with _open(path) as file:
        return pq.read_metadata(file)


def _ipc(file: Any, form: str, fields: list[int] | None = None) -> Any:
    file.seek(0)
    options = pa.ipc.IpcReadOptions(included_fields=fields)
    return (pa.ipc.open_file if form == "file" else pa.ipc.open_stream)(file, options=options)


def _folder_keys(file: Found) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in file.path.relative_to(file.root).parent.parts)
    keys = ([unquote(word, errors="strict") for word in pair] for pair in pairs if pair[1:])
    return {name: None if value == _NULL_KEY else value for name, value in keys}


def _as_integers(text: Any, kinds: tuple[str, ...]) -> Any:
    """Unless that would make one value of two, as of `zip=01234` and `zip=1234`."""
    for kind in kinds:
        with suppress(pa.ArrowInvalid):
            integers = text.cast(kind)
            return integers if len(integers.unique()) == len(text.unique()) else text
    return text


def _partitions(files: list[Found], labels: Collection[str]) -> list[dict[str, Any]]:
    """For each file, the columns that its folders' names hold, as in `year=2024/`. PyArrow's own
    reader refuses files that store those columns too, as polars writes them.

    Integers past 32 bits are strings to PyArrow, and stay so in the `labels`, which may be strings.
    """
    columns = {}
    with _reading(files[0].root):
        keys = list(map(_folder_keys, files))
        for name in dict.fromkeys(name for found in keys for name in found):
            text = pa.array([found.get(name) for found in keys], pa.string())
            columns[name] = _as_integers(text, ("int32",) if name in labels else ("int32", "int64"))
    return [{name: column[i] for name, column in columns.items()} for i in range(len(files))]


def _widest(name: str, types: dict[Any, Path]) -> Any:
    """The type that holds a column's values from all files."""
    if len(types) == 1:
        return next(iter(types))
    from dlbridge.pipeline.arrow import plain_type

    plain = (plain_type(k.value_type if pa.types.is_dictionary(k) else k) for k in types)
    schemas = [pa.schema({name: kind}) for kind in sorted(plain, key=str)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        found = " and ".join(f"{kind} in {path}" for kind, path in types.items())
        raise CastError(
            f"column {name!r} is {found}, and no type holds both. Write the files with one type, "
            "or leave it out with columns=."
        ) from None


def _decoded_bytes(chunk: Any) -> int:
    return int(
        _WIDTHS.get(chunk.physical_type, 0) * chunk.num_values or chunk.total_uncompressed_size
    )


class Files:
    def __init__(self, source: Any, recipe: Recipe, batch_size: int | None) -> None:
        self.files = find(source)
        self._batch_size, columns = batch_size, recipe.columns
        self._copies = bool(recipe.stack)
        """Whether batches will be copies anyway, so need not be decoded one at a time."""
        self._constants = _partitions(self.files, {*recipe.passthrough, *recipe.categories})
        self._groups: dict[int, list[int]] = {}
        """The rows in each row group, for the Parquet files."""
        self._bytes = 0
        self._footer = lru_cache(_KEPT_FOOTERS)(_footer)
        """Each lists all row groups of its file, so is not read again for every one."""
        wanted = None if columns is None else set(columns)
        schemas: dict[bytes, tuple[Any, Path]] = {}
        for number, file in enumerate(self.files):
            schema = self._inspect(number, wanted).remove_metadata()
            schemas.setdefault(schema.serialize().to_pybytes(), (schema, file.path))
        self.schema = self._reconciled(list(schemas.values()), columns)

    def _inspect(self, number: int, wanted: set[str] | None) -> Any:
        path, form, _ = self.files[number]
        with _reading(path), _open(path, form != "parquet") as file:
            if form != "parquet":
                return _ipc(file, form).schema
            parquet = pq.ParquetFile(file)
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            self._groups[number] = [group.num_rows for group in groups]
            # One group of each file is sample enough.
            sample = max(groups, key=lambda group: group.num_rows, default=None)
            if sample is not None and sample.num_rows:
                chunks = map(sample.column, range(sample.num_columns))
                size = sum(
                    _decoded_bytes(chunk)
                    for chunk in chunks
                    if wanted is None
                    or not wanted.isdisjoint(
                        (chunk.path_in_schema, chunk.path_in_schema.partition(".")[0])
                    )
                )
                self._bytes += size * parquet.metadata.num_rows // sample.num_rows
            return parquet.schema_arrow

    def _reconciled(self, schemas: list[tuple[Any, Path]], columns: Collection[str] | None) -> Any:
        """One schema for all files. Neither its order nor its types depend on the files' order."""
        types: dict[str, dict[Any, Path]] = {}
        for schema, path in sorted(schemas, key=lambda pair: (-len(pair[0]), pair[0].names)):
            names = [name for name in schema.names if columns is None or name in columns]
            if len(set(names)) != len(names):
                raise SourceError(f"{path} has two columns of one name: {names}. Rename one.")
            for field in schema:
                types.setdefault(field.name, {}).setdefault(field.type, path)
        for name, value in self._constants[0].items():
            types.setdefault(name, {value.type: self.files[0].root})
        check_columns("columns=", columns or (), types)
        return pa.schema({name: _widest(name, types[name]) for name in columns or types})

    @cached_property
    def _row_bytes(self) -> int | None:
        rows = self.rows()
        return max(1, self._bytes // rows) if rows else None

    def rows(self) -> int | None:
        all_parquet = len(self._groups) == len(self.files)
        return sum(map(sum, self._groups.values())) if all_parquet else None

    def _step(self, in_step: bool) -> int:
        """How many rows to decode at once. JAX and TensorFlow share a batch that starts on 64
        bytes, as it does if it is decoded alone, or after a multiple of 64 rows."""
        size = self._batch_size
        if size and size % 64 and in_step and not self._copies:
            return size
        wanted = max(STEP_BYTES, _COLUMN_BYTES * len(self.schema))
        return whole_batches(min(wanted // (self._row_bytes or 1024), _MOST_ROWS), size)

    def _conformed(self, batch: Any, number: int) -> Any:
        if batch.schema.equals(self.schema):
            return batch
        stored, columns = dict(zip(batch.schema.names, batch.columns, strict=True)), []
        for field in self.schema:
            column = stored.get(field.name)
            if column is None:
                value = self._constants[number].get(field.name)
                rows = batch.num_rows
                column = pa.nulls(rows, field.type) if value is None else pa.repeat(value, rows)
            try:
                columns.append(column if column.type == field.type else column.cast(field.type))
            except pa.ArrowException as error:
                raise CastError(
                    f"column {field.name!r} of {self.files[number].path} cannot become "
                    f"{field.type}, as the other files need: {error}. Write them with one type."
                ) from None
        return pa.RecordBatch.from_arrays(columns, names=self.schema.names)

    def _read(self, number: int, groups: list[int] | None, step: int) -> Iterator[Any]:
        path, form, _ = self.files[number]
        wanted = set(self.schema.names)
        with _reading(path), _open(path, form != "parquet") as file:
            if form == "parquet":
                # By default, all that was read is kept until the file is closed.
                options = {"pre_buffer": False, "buffer_size": _READ_BYTES}
                status = os.fstat(file.fileno())
                footer = self._footer(path, status.st_ino, status.st_size, status.st_mtime_ns)
                parquet = pq.ParquetFile(file, metadata=footer, **options)
                names = parquet.schema_arrow.names
                chosen = None if wanted.issuperset(names) else [n for n in names if n in wanted]
                batches = parquet.iter_batches(step, groups, chosen)
            else:
                names = _ipc(file, form).schema.names
                batches = _ipc(file, form, [i for i, n in enumerate(names) if n in wanted] or [0])
                if form == "file":
                    batches = map(batches.get_batch, groups or range(batches.num_record_batches))
            for batch in batches:
                if form != "parquet":
                    batch.validate()
                yield self._conformed(batch, number)

    def _blocks(self) -> Iterator[Any]:
        done = 0
        for number in range(len(self.files)):
            # After a file that ends within a batch, each batch would lie across two small pieces.
            for batch in self._read(number, None, self._step(not done % (self._batch_size or 1))):
                done += batch.num_rows
                yield batch

    def _sizes(self, number: int) -> list[int]:
        path, form, _ = self.files[number]
        if form == "parquet":
            return self._groups[number]
        with _reading(path), _open(path, mapped=True) as file:
            reader = _ipc(file, form, [0])
            if form == "stream":
                return [sum(batch.num_rows for batch in reader)]
            return [reader.get_batch(n).num_rows for n in range(reader.num_record_batches)]

    def _identity(self) -> bytes:
        """Both ends of each file, which hold its schema and statistics. Names do not count, so that
        a folder can be moved."""
        digest = hashlib.blake2b()
        for (path, *_), constants in zip(self.files, self._constants, strict=True):
            with _reading(path), _open(path) as file:
                length = min(file.size(), _SAMPLE_BYTES)
                digest.update(file.read_at(length, 0) + file.read_at(length, file.size() - length))
            digest.update(repr([(name, v.as_py()) for name, v in constants.items()]).encode())
        return digest.digest()

    def _layout(self) -> Layout:
        groups = [
            (number, group, rows)
            for number in range(len(self.files))
            for group, rows in enumerate(self._sizes(number))
        ]
        step = self._step(in_step=False)
        return Layout(
            [rows for *_, rows in groups],
            lambda index, *_: self._read(groups[index][0], [groups[index][1]], step),
            row_bytes=self._row_bytes,
            identity=self._identity,
            strands=min(8, max(2, _OPEN_COLUMNS // len(self.schema))),
        )

    def source(self) -> Source:
        return Source(self._blocks, self.rows, self._layout, has_large_blocks=self.rows() is None)
