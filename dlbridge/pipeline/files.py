"""Parquet and Arrow files, read a little at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from dlbridge.errors import BridgeError
from dlbridge.pipeline.errors import MissingFileError, SourceError, check_columns

_FORMATS = {b"PAR1": "parquet", b"ARRO": "file", b"\xff\xff\xff\xff": "stream"}
_READ_BYTES = 2**18
_ROWS = 8192
"""How many rows of Parquet are decoded at once if no batch size is given."""
_BATCHES_AT_ONCE = 16


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except BridgeError:
        raise
    except (OSError, pa.ArrowException) as error:
        raise SourceError(f"cannot read {path}: {error}") from error


def _format(path: Path) -> str:
    with _reading(path), path.open("rb") as file:
        start = file.read(4)
    if start not in _FORMATS:
        raise SourceError(
            f"{path} is neither a Parquet nor an Arrow file. For CSV or JSON, pass a "
            "pyarrow.dataset. In a folder, files whose names start with '.' or '_' are left out."
        )
    return _FORMATS[start]


def _root(name: str) -> Path:
    root = Path(name).expanduser()
    if name and root.exists():
        return root
    advice = " For a URL or a list of files, pass a pyarrow.dataset." * (
        "://" in name or "*" in name
    )
    raise MissingFileError(f"there is no file or folder {name!r}.{advice}")


def _list(root: Path) -> list[Path]:
    if not root.is_dir():
        return [root]

    def fail(error: OSError) -> None:
        raise SourceError(f"cannot read {error.filename}: {error.strerror}.")

    found = []
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if name[0] not in "._"]
        found += [Path(folder, name) for name in names if name[0] not in "._"]
    if not found:
        raise MissingFileError(f"the folder {root} holds no files.")
    return sorted(found)


def _partitions(root: Path, paths: list[Path]) -> list[dict[str, Any]]:
    """For each file, the columns that its folders' names hold, as in `year=2024/`."""
    if not root.is_dir() or not any("=" in str(path.relative_to(root).parent) for path in paths):
        return [{}] * len(paths)
    import pyarrow.dataset as ds

    form = "parquet" if _format(paths[0]) == "parquet" else "arrow"
    with _reading(root):
        names = [str(path) for path in paths]
        dataset = ds.dataset(names, format=form, partitioning="hive", partition_base_dir=str(root))
        keys = [
            ds.get_partition_keys(part.partition_expression) for part in dataset.get_fragments()
        ]
    fields = dataset.partitioning.schema
    return [{f.name: pa.scalar(found.get(f.name), f.type) for f in fields} for found in keys]


class Files:
    """A file, or those under a folder in the order of their names."""

    def __init__(self, name: str, columns: Sequence[str] | None) -> None:
        root = _root(name)
        self.paths, self.columns = _list(root), columns
        self.constants = _partitions(root, self.paths)
        self.formats = [_format(path) for path in self.paths]

    def rows(self) -> int | None:
        if set(self.formats) != {"parquet"}:
            return None
        import pyarrow.parquet as pq

        total = 0
        for path in self.paths:
            with _reading(path):
                total += pq.read_metadata(path).num_rows
        return total

    def _stored(self, path: Path, names: list[str], constants: dict[str, Any]) -> list[str]:
        """The wanted columns that are in the file itself."""
        if self.columns is None:
            return names
        check_columns(f"for {path}, columns=", self.columns, [*names, *constants])
        return [name for name in names if name in self.columns]

    def _parquet(self, path: Path, constants: dict[str, Any], rows: int) -> Iterator[Any]:
        import pyarrow.parquet as pq

        # By default, all that was read is kept until the file is closed.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=_READ_BYTES) as file:
            stored = self._stored(path, file.schema_arrow.names, constants)
            yield from file.iter_batches(rows, columns=None if self.columns is None else stored)

    def _arrow(self, path: Path, constants: dict[str, Any], form: str) -> Iterator[Any]:
        open_reader = pa.ipc.open_file if form == "file" else pa.ipc.open_stream
        with pa.memory_map(str(path)) as file:  # the mapping lasts as long as its views
            names = open_reader(file).schema.names
            wanted = [names.index(name) for name in self._stored(path, names, constants)]
            file.seek(0)
            fields = None if self.columns is None else wanted
            reader = open_reader(file, options=pa.ipc.IpcReadOptions(included_fields=fields))
            if form == "file":
                reader = map(reader.get_batch, range(reader.num_record_batches))
            for batch in reader:
                batch.validate()
                yield batch

    def tables(self, batch_size: int | None) -> Iterator[Any]:
        done = 0
        for path, form, constants in zip(self.paths, self.formats, self.constants, strict=True):
            # Decoded a batch at a time, each has aligned memory of its own. After a file that ends
            # within a batch, each would straddle two such pieces.
            rows = (batch_size or _ROWS) * (_BATCHES_AT_ONCE if done % (batch_size or 1) else 1)
            with _reading(path):
                for table in (
                    self._parquet(path, constants, rows)
                    if form == "parquet"
                    else self._arrow(path, constants, form)
                ):
                    done += table.num_rows
                    for name in [name for name in constants if name not in table.column_names]:
                        table = table.append_column(name, pa.repeat(constants[name], len(table)))
                    yield table
